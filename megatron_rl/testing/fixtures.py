"""The tiny models and samples that `check_loss` runs on. They are seeded, and leave the caller's random state alone."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from megatron_rl.losses import LossBase
from megatron_rl.sample import Sample
from megatron_rl.testing.reference import outputs

VOCAB_SIZE = 61
# For each group: the prompt's length, and then its responses'.
PAIRS = ((5, 7, 1), (1, 3, 9), (8, 4, 6), (3, 10, 2), (4, 5, 8))
UNEQUAL_GROUPS = ((5, 7, 1, 3), (1, 3, 9), (8, 4, 6, 2, 5), (3, 10, 2))


def save_model(folder: Path, *, head: str, vocab_size: int, seed: int) -> Any:
    """Save a random model for the workers, and return it for the reference."""
    from transformers import Qwen3Config, Qwen3ForCausalLM, Qwen3ForTokenClassification

    config = Qwen3Config(
        vocab_size=vocab_size,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        initializer_range=0.15,
        num_labels=1,
    )
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        model = (Qwen3ForTokenClassification if head == "value" else Qwen3ForCausalLM)(config).eval()
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def make_samples(model: Any, loss: LossBase, shapes: Sequence[Sequence[int]] = PAIRS) -> list[Sample]:
    """Return groups with every field, some of them near the policy and some far, and NaN wherever they are masked."""
    generator = torch.Generator().manual_seed(0)

    def noise(length: int) -> torch.Tensor:
        return torch.randn(length, generator=generator)

    samples: list[Sample] = []
    for group, (prompt_length, *lengths) in enumerate(shapes):
        prompt = torch.randint(VOCAB_SIZE, (prompt_length,), generator=generator)
        for member, length in enumerate(lengths):
            response = torch.randint(VOCAB_SIZE, (length,), generator=generator)
            sample = Sample(prompt=prompt, response=response, loss_mask=torch.arange(length) % 4 != 2, group=group)
            scores = outputs(model, sample)
            own = scores[:, 0] if loss.head == "value" else scores.log_softmax(1).gather(1, response[:, None])[:, 0]
            near = {name: own + 0.3 * noise(length) for name in ("old_logprobs", "rollout_logprobs", "ref_logprobs")}
            near |= {"old_values": own + 0.3 * noise(length), "returns": own + noise(length)}
            near["advantages"] = (noise(1) + 0.2 * noise(length)) * (len(samples) != 4)  # one is zero
            hole = ~sample.trained
            fields: dict[str, Any] = {name: values.masked_fill(hole, math.nan) for name, values in near.items()}
            if group == 3:
                del fields["old_logprobs"]  # on-policy
            extra = {name: noise(length).sigmoid().masked_fill(hole, math.nan) for name in loss.requires}
            whole = {"chosen": member == 0, "reward": math.sin(len(samples) + 1) ** 2}
            samples.append(sample.replace(**fields, extra={**extra, **whole}))
    return samples


def with_empty_masks(samples: Sequence[Sample]) -> list[Sample]:
    """Mask every token of the first sample's group."""
    return [
        sample.replace(loss_mask=torch.zeros(len(sample.response)))
        if index == 0 or (sample.group is not None and sample.group == samples[0].group)
        else sample
        for index, sample in enumerate(samples)
    ]
