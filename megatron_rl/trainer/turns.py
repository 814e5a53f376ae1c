"""Find the model's turns in an episode's samples."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from operator import eq, itemgetter

import numpy as np

from megatron_rl import Sample
from megatron_rl.rollout import Completion


@dataclass
class _Found:
    sample: Sample
    start: int
    tokens: list[int]
    place: int | None = None  # in the turns that the episode took


def turn_spans(
    samples: Sequence[Sample], taken: Sequence[Completion], stop_tokens: Set[int]
) -> list[tuple[Sample, int, int]]:
    """Return each turn's sample, and its start and end in that response, in the order in which the turns were taken.

    A turn ends where the model stopped, or where the trained tokens do. A turn that several samples repeat after the
    same tokens, as snapshots of one episode do, is returned only as often as it was taken.

    Args:
        taken: The turns that the episode knows of. In tokens from elsewhere, the model stopped at `stop_tokens`.
    """
    found, repeats = list[_Found](), list[_Found]()
    after: dict[bytes, list[_Found]] = defaultdict(list)
    for context, turn in (one for sample in samples for one in _turns(sample, taken, stop_tokens)):
        same = next((one for one in after[context] if all(map(eq, one.tokens, turn.tokens))), None)
        if same is None:
            found.append(turn)
            after[context].append(turn)
        elif len(turn.tokens) > len(same.tokens):  # it was cut off, and went on
            same.sample, same.start, same.tokens = turn.sample, turn.start, turn.tokens
        elif turn.tokens == same.tokens:
            repeats.append(turn)
    unused = {at: one.tokens for at, one in enumerate(taken) if one.tokens}
    for turn in (*found, *repeats):
        matches = (at for at, tokens in unused.items() if tokens == turn.tokens[: len(tokens)])
        if (place := max(matches, key=lambda at: len(unused[at]), default=None)) is not None:
            turn.place = place
            del unused[place]
    found += [turn for turn in repeats if turn.place is not None]
    times = [-1]
    for before, turn in zip([None, *found], found, strict=False):  # equal turns may have swapped their places
        earliest = times[-1] if turn.place is None or (before and before.sample is turn.sample) else -1
        times.append(max(earliest, -1 if turn.place is None else turn.place))
    ordered = (turn for _, turn in sorted(zip(times[1:], found, strict=True), key=itemgetter(0)))
    return [(turn.sample, turn.start, turn.start + len(turn.tokens)) for turn in ordered]


def _turns(sample: Sample, taken: Sequence[Completion], stop_tokens: Set[int]) -> Iterator[tuple[bytes, _Found]]:
    """Yield each with a digest of all the tokens before it."""
    tokens, context, read = sample.response.numpy(), hashlib.sha256(sample.prompt.numpy().tobytes()), 0
    edges = np.flatnonzero(np.diff(sample.trained.numpy(), prepend=False, append=False)).tolist()
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        for turn in _split(tokens[start:end].tolist(), taken, stop_tokens):
            context.update(tokens[read:start].tobytes())
            yield context.digest(), _Found(sample, start, turn)
            read, start = start, start + len(turn)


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
