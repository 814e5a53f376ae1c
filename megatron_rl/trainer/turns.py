"""Find the model's turns in an episode's samples."""

import hashlib
from collections.abc import Sequence, Set

import numpy as np

from megatron_rl import Sample


def model_turns(samples: Sequence[Sample], stop_tokens: Set[int]) -> list[list[int]]:
    """Return each turn's tokens, in order. A turn ends at a stop token, or where the trained tokens do.

    A turn that several samples repeat after the same tokens, as snapshots of one episode do, is returned once.
    """
    turns: dict[bytes, list[int]] = {}
    for sample in samples:
        tokens, trained = sample.response.numpy(), sample.trained.numpy()
        goes_on = trained & np.append(trained[1:], False) & ~np.isin(tokens, list(stop_tokens))
        starts, ends = np.flatnonzero(trained & ~np.append(False, goes_on[:-1])), np.flatnonzero(trained & ~goes_on) + 1
        context, read = hashlib.sha256(sample.prompt.numpy().tobytes()), 0
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            context.update(tokens[read:start].tobytes())
            turn, read = tokens[start:end].tolist(), start
            turns[context.digest()] = max(turns.get(context.digest(), []), turn, key=len)
    return list(turns.values())
