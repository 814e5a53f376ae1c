"""The index of one micro-batch: its tokens, their positions, what each attends to, and which predict a trained token.

A pack is a row of segments. A response segment attends to itself and to its prompt's segment, so one prompt can serve
many responses. Everything that is cut for context parallelism is cut here.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_rl.sample import Sample


class Span(NamedTuple):
    """Consecutive tokens of one segment on one CP rank. The last query is at the last of `keys`.

    `queries` counts in the rank's own tokens. `keys` (the segment up to here) and `prefixes` (the earlier segments
    that it continues, in order) count in the whole pack.
    """

    queries: slice
    keys: slice
    prefixes: tuple[slice, ...]


@dataclass(frozen=True)
class Pack:
    """One CP rank's view of a micro-batch.

    Attributes:
        tokens: This rank's input ids. Every CP rank has equally many.
        positions: Each token's place in its own sequence.
        places: Where this rank's tokens are in the whole pack.
        real: Which of them are not padding.
        edges: Where the segments start in the whole pack, and then its length.
        histories: Where each sample's prompt, and the part of its response that is read, are in the whole pack.
        key_order: Puts the ranks' concatenated tokens back in pack order.
        sources: For each trained token that this rank predicts, the place in `tokens` that predicts it.
        targets: Those trained tokens' ids.
        slots: Their places among the trained tokens of the whole pack, which are in sample order.
        lengths: Trained tokens per sample.
        computed_tokens: Input tokens in the whole pack, without padding.
    """

    tokens: Tensor
    positions: Tensor
    spans: list[Span]
    places: Tensor
    real: Tensor
    edges: Tensor
    histories: list[tuple[slice, slice]]
    key_order: Tensor
    sources: Tensor
    targets: Tensor
    slots: Tensor
    lengths: list[int]
    computed_tokens: int

    def cut(self, per_sample: Sequence[Tensor], filler: Tensor) -> Tensor:
        """From an entry for each sample's every token, return this rank's. `filler` has one for each of the pack's."""
        whole = filler.to(
            functools.reduce(torch.promote_types, [values.dtype for values in per_sample], filler.dtype), copy=True
        )
        for values, (prompt, response) in zip(per_sample, self.histories, strict=True):
            length = prompt.stop - prompt.start
            whole[prompt], whole[response] = values[:length], values[length : length + response.stop - response.start]
        return whole[self.places]

    def uncut(self, whole: Tensor) -> list[Tensor]:
        """From an entry for each token of the whole pack, return each sample's."""
        return [torch.cat([whole[prompt], whole[response]]) for prompt, response in self.histories]


class _Segment(NamedTuple):
    start: int
    tokens: Tensor
    prefix: slice | None


def response_inputs(sample: Sample, read_all: bool) -> Tensor:
    """Return the response tokens that the model reads: those before the last trained one, or before the very last."""
    last = -1 if read_all or sample.loss_mask is None else int(sample.loss_mask.nonzero()[-1])
    return sample.response[:last]


def prefix_key(sample: Sample) -> Hashable:
    """Samples with equal keys compute the same prompt: the same tokens, sent to the same experts."""
    routes = None if sample.routed_experts is None else sample.routed_experts[: len(sample.prompt)].numpy()
    return sample.prompt.numpy().tobytes(), None if routes is None else (routes.dtype, routes.tobytes())


def build_pack(
    samples: Sequence[Sample],
    *,
    share: bool,
    cp: int = 1,
    cp_rank: int = 0,
    multiple: int = 1,
    read_all: bool = False,
    ring: bool = False,
) -> Pack:
    """Index samples that each have a token to predict, padding each rank's length to a multiple of `multiple`.

    With `ring`, nothing is shared, and each sequence is padded so that it is cut into `2 * cp` equal pieces.
    """
    align = 2 * cp if ring else 1
    segments, histories = _lay_out(samples, share and not ring, read_all, align)
    predictors = []
    for sample, (prompt, response) in zip(samples, histories, strict=True):
        trained = sample.trained.nonzero().flatten()
        predictors.append(torch.where(trained == 0, prompt.stop - 1, response.start + trained - 1))
    end, unit = sum(len(segment.tokens) for segment in segments), math.lcm(align, cp * multiple)
    # Padding is a sequence of its own that predicts nothing. With no samples it is the whole of a filler pack.
    if padding := -end % unit if samples else unit:
        segments.append(_Segment(end, torch.zeros(padding, dtype=torch.long), None))
    real = torch.zeros(end + padding, dtype=torch.bool)
    for prompt, response in histories:
        real[prompt] = real[response] = True

    pieces = _cut(segments, cp)
    held = [torch.cat([torch.arange(start, stop) for _, start, stop in mine]) for mine in pieces]
    key_order = torch.cat(held).argsort()
    spans, positions, offset = [], [], 0
    for segment, start, stop in pieces[cp_rank]:
        prefixes = (segment.prefix,) if segment.prefix else ()
        spans.append(Span(slice(offset, offset + stop - start), slice(segment.start, stop), prefixes))
        before = segment.prefix.stop - segment.prefix.start if segment.prefix else 0
        positions.append(torch.arange(start, stop) - segment.start + before)
        offset += stop - start

    nothing = torch.zeros(0, dtype=torch.long)
    sources = key_order[torch.cat([nothing, *predictors])]
    targets = torch.cat([nothing, *(sample.response[sample.trained] for sample in samples)])
    slots = (sources // offset == cp_rank).nonzero().flatten()
    return Pack(
        tokens=torch.cat([segment.tokens for segment in segments])[held[cp_rank]],
        positions=torch.cat(positions),
        spans=spans,
        places=held[cp_rank],
        real=real[held[cp_rank]],
        edges=torch.tensor([*(segment.start for segment in segments), len(real)], dtype=torch.int32),
        histories=histories,
        key_order=key_order,
        sources=sources[slots] % offset,
        targets=targets[slots],
        slots=slots,
        lengths=[len(places) for places in predictors],
        computed_tokens=int(real.sum()),
    )


def _lay_out(
    samples: Sequence[Sample], share: bool, read_all: bool, align: int
) -> tuple[list[_Segment], list[tuple[slice, slice]]]:
    """Return the segments, and where each sample's prompt and response are."""
    families: dict[Hashable, list[int]] = defaultdict(list)
    for index, sample in enumerate(samples):
        families[prefix_key(sample) if share else index].append(index)
    segments, histories, end = [], {}, 0
    for members in families.values():
        prompt, alone = samples[members[0]].prompt, len(members) == 1
        prefix = slice(end, end + len(prompt))
        end = prefix.stop
        if not alone:
            segments.append(_Segment(prefix.start, prompt, None))
        for index in members:
            inputs = response_inputs(samples[index], read_all)
            padding = prompt.new_zeros(-(len(prompt) + len(inputs)) % align)
            if alone:  # one segment, so one attention call
                segments.append(_Segment(prefix.start, torch.cat([prompt, inputs, padding]), None))
            else:
                segments.append(_Segment(end, inputs, prefix))
            histories[index] = prefix, slice(end, end + len(inputs))
            end += len(inputs) + len(padding)
    return segments, [histories[index] for index in range(len(samples))]


def _cut(segments: Sequence[_Segment], cp: int) -> list[list[tuple[_Segment, int, int]]]:
    """Give each CP rank an early and a late piece of each segment, so that all have the same attention work.

    Leftover tokens go round the ranks in turn. The ranks end up equally long, and no segment needs padding.
    """
    pieces: list[list[tuple[_Segment, int, int]]] = [[] for _ in range(cp)]
    for segment in segments:
        each, leftover = divmod(len(segment.tokens), cp)
        front, back = segment.start, segment.start + len(segment.tokens)
        for rank, mine in enumerate(pieces):
            count = each + ((rank - segment.start) % cp < leftover)
            early = count // 2 if rank < cp - 1 else count  # the last rank's two pieces meet in the middle
            ranges = [(front, front + early), (back - count + early, back)]
            mine += [(segment, start, stop) for start, stop in ranges if start < stop]
            front, back = front + early, back - count + early
    return pieces
