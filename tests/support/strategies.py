"""Random batches for property tests."""

import random

import torch
from hypothesis import strategies as st

from megatron_rl import Sample

_TOKENS = st.integers(0, 9)


@st.composite
def batches(draw, min_size=1):
    """Samples of at most 16 tokens, over a few prompts so that some are shared."""
    prompts = draw(st.lists(st.lists(_TOKENS, min_size=1, max_size=8), min_size=1, max_size=4))
    samples = []
    for _ in range(draw(st.integers(min_size, 14))):
        response = draw(st.lists(_TOKENS, max_size=8))
        samples.append(
            Sample(
                prompt=draw(st.sampled_from(prompts)),
                response=response,
                loss_mask=draw(st.none() | st.lists(st.booleans(), min_size=len(response), max_size=len(response))),
                advantages=draw(st.sampled_from([0, 1, -1])),
                group=draw(st.integers(0, 5)),
            )
        )
    return samples


@st.composite
def trees(draw):
    """Samples of at most 96 tokens that start as an earlier one does, up to any point. Some sets have routes."""
    rng, routed = random.Random(draw(st.integers(0, 1 << 20))), draw(st.booleans())
    sequences, samples = [[]], []
    for _ in range(draw(st.integers(1, 14))):
        earlier = rng.choice(sequences)
        rows = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])]
        rows += [(rng.randrange(2), rng.randrange(2)) for _ in range(rng.choice([0, 2, 5, 20, 30]))]
        sequences.append(rows := [*rows, (0, 0), (1, 0)][: min(96, max(2, len(rows)))])
        prompt = min(rng.choice([rng.randint(1, 96), *(len(sample.prompt) for sample in samples)]), len(rows) - 1)
        tokens, experts = torch.tensor(rows).T
        samples.append(
            Sample(
                prompt=tokens[:prompt],
                response=tokens[prompt:],
                loss_mask=rng.choice([None, [1] + [rng.random() < 0.5 for _ in rows[prompt + 1 :]]]),
                advantages=1,
                routed_experts=experts[:-1, None, None] if routed else None,
                group=rng.randrange(6),
            )
        )
    return samples


def conversations(vocab=37):
    """One system prompt, two tasks, and two episodes of each that start alike. Every turn is a sample."""
    rng, samples = random.Random(0), []

    def tokens(count):
        return [rng.randrange(vocab) for _ in range(count)]

    system = tokens(19)
    for task in range(2):
        question, opening = [task, *tokens(16)], tokens(17)
        for episode in range(2):
            history, response = system + question, [*opening, episode, *tokens(2)]
            for _ in range(2 + episode):
                mask = [rng.random() < 0.7 for _ in response[1:]] + [1]
                advantages = [rng.uniform(-1.5, 1.5) for _ in response]
                samples.append(Sample(prompt=history, response=response, loss_mask=mask, advantages=advantages))
                history, response = history + response + tokens(3), tokens(5)
    rng.shuffle(samples)
    return samples
