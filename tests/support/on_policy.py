"""Rollouts for True On-Policy mode, and a count of the log-probs that differ from the sampler's in any bit."""

import torch

from megatron_rl import Sample
from tests.support.models import VOCAB
from tests.support.workers import config

TEMPERATURE = 0.7  # not a power of two, so dividing by it rounds
GRADIENT_TOLERANCE = 1e-4


def exact_config(path, *, dtype="bfloat16", model=None, true_on_policy=True, **sections):
    """One step at this rate changes most weights, and leaves the model sound."""
    sections = {"optimizer": {"name": "sgd", "lr": 0.05}, "temperature": TEMPERATURE} | sections
    return config(path, model={"dtype": dtype, **(model or {})}, true_on_policy=true_on_policy, **sections)


def draw(engine, groups=8, each=8, tokens=16, vocab=VOCAB, **options):
    """Return 1,024 sampled tokens by default. Half of the prompts start alike, so the prefix tree has two levels."""
    generator = torch.Generator().manual_seed(0)
    lengths = [45, *(3 + 7 * at % 31 for at in range(groups))]
    system, *rest = (torch.randint(3, vocab, (length,), generator=generator).tolist() for length in lengths)
    prompts = [system * (at % 2) + prompt for at, prompt in enumerate(rest)]
    options |= {"samples_per_prompt": each, "max_new_tokens": tokens, "temperature": TEMPERATURE, "stop_token_ids": []}
    return [
        Sample(
            prompt=prompt,
            response=one.tokens,
            rollout_logprobs=one.logprobs,
            routed_experts=one.routed_experts,
            advantages=at % 2 - 0.5,
        )
        for prompt, group in zip(prompts, engine.generate(prompts, **options), strict=True)
        for at, one in enumerate(group)
    ]


def unequal(logprobs, samples):
    """Return how many of the trainer's log-probs differ from the samples' own, and how many there are."""
    found, sampled = torch.cat(logprobs), torch.cat([sample.rollout_logprobs for sample in samples])
    assert found.shape == sampled.shape
    assert (found <= 0).all()
    return int((found != sampled).sum()), len(found)
