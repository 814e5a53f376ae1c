"""Find the model's turns in an episode's samples."""

import hashlib
from collections.abc import Iterator, Sequence, Set

import numpy as np

from megatron_rl import Sample
from megatron_rl.rollout import Completion


def model_turns(samples: Sequence[Sample], taken: Sequence[Completion], stop_tokens: Set[int]) -> list[list[int]]:
    """Return each turn's tokens, in order. A turn ends where the model stopped, or where the trained tokens do.

    A turn that several samples repeat after the same tokens, as snapshots of one episode do, is returned once.

    Args:
        taken: The turns that the episode knows of. In tokens from elsewhere, the model stopped at `stop_tokens`.
    """
    turns: dict[bytes, list[int]] = {}
    for sample in samples:
        tokens, context, read = sample.response.numpy(), hashlib.sha256(sample.prompt.numpy().tobytes()), 0
        edges = np.flatnonzero(np.diff(sample.trained.numpy(), prepend=False, append=False)).tolist()
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            for turn in _split(tokens[start:end].tolist(), taken, stop_tokens):
                context.update(tokens[read:start].tobytes())
                turns[context.digest()] = max(turns.get(context.digest(), []), turn, key=len)
                read, start = start, start + len(turn)
    return list(turns.values())


def _split(tokens: list[int], taken: Sequence[Completion], stop_tokens: Set[int]) -> Iterator[list[int]]:
    """A completion that was cut off goes on in the next, as one turn."""
    start = at = 0
    while at < len(tokens):
        known = [(len(one.tokens), one.stop_reason) for one in taken if one.tokens == tokens[at : at + len(one.tokens)]]
        length, reason = max(known, default=(0, "stop"))
        at += length or 1 + min((tokens[at:].index(stop) for stop in stop_tokens & {*tokens[at:]}), default=len(tokens))
        if reason == "stop" or at >= len(tokens):
            yield tokens[start:at]
            start = at
