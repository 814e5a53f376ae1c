"""A micro-batch as a loss sees it: flat tensors with one entry per trained token, and no padding, mask or shard."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from megatron_rl.errors import InputError, suggest
from megatron_rl.losses.prepare import changed
from megatron_rl.sample import TOKEN_FIELDS, Sample


class LossBatch:
    """`batch["advantages"]` reads a field of the samples, and `batch.extra[name]` one of the user's own.

    Attributes:
        lengths: The number of trained tokens in each sequence, `[sequences]`.
        sequence_ids: The sequence that each token belongs to, `[tokens]`.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        *,
        indices: Sequence[int],
        device: torch.device,
        logprobs: Callable[[], Tensor],
        whole_groups: bool,
        samples_per_token: float,
    ) -> None:
        """Not public. The engine builds a batch, from samples that each have a trained token."""
        self._samples, self._indices, self._whole_groups = samples, indices, whole_groups
        self._device, self._logprobs, self._samples_per_token = device, logprobs, samples_per_token
        self._trained = [sample.trained for sample in samples]
        lengths = torch.tensor([int(mask.sum()) for mask in self._trained])
        self.lengths = self._on_device(lengths)
        self.sequence_ids = self._on_device(torch.repeat_interleave(lengths))

    def __getitem__(self, name: str) -> Tensor:
        if name not in TOKEN_FIELDS:
            raise InputError(f"A sample has no field {name!r}. {suggest(name, TOKEN_FIELDS)} Yours are in batch.extra.")
        values = [getattr(sample, name) for sample in self._samples]
        if name != "old_logprobs":
            return self._flatten(name, values)
        on_policy = self._flatten(name, [value is None for value in values])
        given = self._flatten(name, [0.0 if value is None else value for value in values])
        return torch.where(on_policy, self._logprobs().detach(), given)

    @property
    def extra(self) -> "Extras":
        """The user's own fields. A number given per sample is repeated for each of its tokens."""
        return Extras(self)

    def sequence_sum(self, values: Tensor) -> Tensor:
        """Give each token the sum of `values` over its sequence."""
        return _spread_sum(values, self.sequence_ids, len(self._samples))

    def sequence_mean(self, values: Tensor) -> Tensor:
        """Give each token the mean of `values` over its sequence."""
        return self.sequence_sum(values) / self.lengths[self.sequence_ids].view(-1, *[1] * (values.ndim - 1))

    def group_sum(self, values: Tensor) -> Tensor:
        """Give each token the sum of `values` over all tokens of its group."""
        if not self._whole_groups:
            raise InputError("batch.group_sum would see only part of a group. Set whole_groups = True on the loss.")
        return _spread_sum(values, self._group_ids, len(self._samples))

    def per_sequence(self, values: Tensor) -> Tensor:
        """Return each sequence's first entry: one value per sequence from the result of a method above."""
        return values[self.lengths.cumsum(0) - self.lengths]

    def _changed(self, key: str) -> "LossBatch":
        """Return the batch with the changes that each sample has under this key of `extra`."""
        batch = copy.copy(self)
        batch._samples = [changed(sample, sample.extra[key]) for sample in self._samples]
        return batch

    @cached_property
    def _group_ids(self) -> Tensor:
        numbers: dict[Any, int] = {}
        return self._flatten("group", [numbers.setdefault(sample.group, len(numbers)) for sample in self._samples])

    def _flatten(self, name: str, values: Sequence[Any]) -> Tensor:
        parts = []
        for index, trained, value in zip(self._indices, self._trained, values, strict=True):
            if value is None:
                raise InputError(f"samples[{index}] has no {name!r}. List it in `requires` to be told before the step.")
            if not isinstance(value, Tensor | int | float):
                raise InputError(f"samples[{index}].extra[{name!r}] is a {type(value).__name__}, not numbers.")
            tensor = torch.as_tensor(value)
            parts.append((tensor if tensor.ndim else tensor.expand(len(trained)))[trained])
        return self._on_device(torch.cat(parts))

    def _on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, non_blocking=True)


class Extras:
    """A field becomes a tensor only when it is read, so a sample may also carry things that are not numbers."""

    def __init__(self, batch: LossBatch) -> None:
        self._batch = batch

    def __getitem__(self, name: str) -> Tensor:
        return self.get(name, None)

    def get(self, name: str, default: float | None) -> Tensor:
        """Use `default` for each sample that lacks the field."""
        return self._batch._flatten(name, [sample.extra.get(name, default) for sample in self._batch._samples])

    def __contains__(self, name: str) -> bool:
        raise InputError(
            "Whether a micro-batch has a field depends on the packing. Use batch.extra.get(name, default)."
        )


def _spread_sum(values: Tensor, ids: Tensor, count: int) -> Tensor:
    # In float64 the order of a GPU's additions does not show, so ranks that repeat this loss agree on a threshold.
    sums = values.new_zeros((count, *values.shape[1:]), dtype=torch.float64).index_add(0, ids, values.double())
    return sums[ids].to(values.dtype if values.is_floating_point() else torch.float32)
