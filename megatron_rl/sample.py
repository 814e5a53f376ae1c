"""One prompt and one response, with what is known about each response token.

A sample owns CPU copies of what it was given, so later changes to the caller's arrays do not reach it. Samples
that come from `replace` share tensors, so nothing may write to one in place.
"""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, fields
from operator import index
from pickle import PickleBuffer
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.padded import Padding, as_tensor

Numbers = Sequence[float] | np.ndarray | Tensor
TOKEN_FIELDS = ("advantages", "old_logprobs", "rollout_logprobs", "ref_logprobs", "returns", "old_values")
# The fewest common tokens that samples compute once, unless those are a whole prompt or a whole sample. Every shared
# segment costs attention calls over all that follows it, which a shorter one does not repay.
MIN_SEGMENT = 16


@dataclass(frozen=True, eq=False, init=False)
class TopK:
    """A teacher's likeliest tokens at each response position.

    Attributes:
        ids: `[response tokens, k]`, distinct within a row.
        logprobs: The same shape, normalized over the whole vocabulary and not over the `k`.
        temperature: What the logits were divided by. The mass outside the `k` cannot be taken to another temperature.
    """

    ids: Tensor
    logprobs: Tensor
    temperature: float

    def __init__(self, *, ids: Any, logprobs: Any, temperature: float = 1.0) -> None:
        vars(self).update(
            ids=_token_ids("teacher_topk.ids", ids),
            logprobs=_floats("teacher_topk.logprobs", logprobs),
            temperature=float(temperature),
        )

    def check_serves(self, where: str, k: int | None, temperature: float) -> None:
        """Refuse a divergence that this data cannot give."""
        if k is None or k > self.ids.shape[1]:
            raise InputError(f"{where} carries the teacher's top {self.ids.shape[1]}, which cannot serve top_k={k}.")
        if temperature != self.temperature:
            raise InputError(f"{where} carries top-k data at temperature {self.temperature}, not {temperature}.")


@dataclass(frozen=True, eq=False, init=False)
class Sample:
    """Entry `i` of every per-token field is about `response[i]`.

    Lengths and values are checked when a worker receives the sample, so that the error can say which one it is.

    Attributes:
        prompt: Token ids; at least one.
        response: Token ids.
        loss_mask: 1 on trained tokens and 0 elsewhere (tool output, say). None trains every token.
        advantages: One per token, or one number for all of them.
        old_logprobs: The policy's log-probs before the update. None means that the step is on-policy.
        rollout_logprobs: The sampler's log-probs.
        ref_logprobs: The reference model's log-probs. The worker computes them if a loss needs them.
        routed_experts: The experts that a MoE is made to choose, `[len(prompt) + len(response) - 1, layers, top_k]`.
            It has a row for every layer of the model; those of dense layers are ignored.
        returns: What a critic should predict.
        old_values: The critic's values before the update.
        teacher_prompt: What the teacher reads in place of `prompt`. It may have another length.
        teacher_hidden: From `compute_teacher_hidden` of a teacher that runs elsewhere, `[response tokens, width]`.
        teacher_topk: From `compute_teacher_topk`, or from any other source.
        group: Any hashable id, shared by the samples drawn for one prompt.
        weight_version: The worker's `weight_version` when the sampler got its weights.
        extra: The user's own fields. A loss can read those that are one number, or one entry per token.
    """

    prompt: Tensor
    response: Tensor
    loss_mask: Tensor | None
    advantages: Tensor | None
    old_logprobs: Tensor | None
    rollout_logprobs: Tensor | None
    ref_logprobs: Tensor | None
    routed_experts: Tensor | None
    returns: Tensor | None
    old_values: Tensor | None
    teacher_prompt: Tensor | None
    teacher_hidden: Tensor | None
    teacher_topk: TopK | None
    group: Hashable | None
    weight_version: int | None
    extra: Mapping[str, Any]

    def __init__(
        self,
        *,
        prompt: Numbers,
        response: Numbers,
        loss_mask: Numbers | None = None,
        advantages: Numbers | float | None = None,
        old_logprobs: Numbers | None = None,
        rollout_logprobs: Numbers | None = None,
        ref_logprobs: Numbers | None = None,
        routed_experts: Sequence[Any] | np.ndarray | Tensor | None = None,
        returns: Numbers | None = None,
        old_values: Numbers | None = None,
        teacher_prompt: Numbers | None = None,
        teacher_hidden: np.ndarray | Tensor | None = None,
        teacher_topk: TopK | None = None,
        group: Hashable | None = None,
        weight_version: int | None = None,
        extra: Mapping[str, Any] | None = None,
    ) -> None:
        vars(self).update(
            prompt=_token_ids("prompt", prompt),
            response=_token_ids("response", response),
            loss_mask=_floats("loss_mask", loss_mask),
            advantages=_floats("advantages", advantages),
            old_logprobs=_floats("old_logprobs", old_logprobs),
            rollout_logprobs=_floats("rollout_logprobs", rollout_logprobs),
            ref_logprobs=_floats("ref_logprobs", ref_logprobs),
            routed_experts=None if routed_experts is None else _routes(routed_experts),
            returns=_floats("returns", returns),
            old_values=_floats("old_values", old_values),
            teacher_prompt=None if teacher_prompt is None else _token_ids("teacher_prompt", teacher_prompt),
            teacher_hidden=None if teacher_hidden is None else _copy("teacher_hidden", teacher_hidden),
            teacher_topk=teacher_topk,
            group=group_id(group),
            weight_version=None if weight_version is None else int(weight_version),
            extra={name: _extra(value) for name, value in (extra or {}).items()},
        )

    @classmethod
    def from_padded(cls, input_ids: Any, attention_mask: Any, response_mask: Any, **fields: Any) -> list["Sample"]:
        """Return a sample for each row of a padded batch, such as verl's. The tensors may be on any device.

        Args:
            input_ids: `[rows, columns]`, the prompts and then the responses.
            attention_mask: The same shape, with 0 on padding.
            response_mask: `[rows, width]`, for the last `width` columns, with 1 on the trained tokens.
            fields: Any of `Sample`'s other fields, for all rows. A per-token field is as wide as `response_mask`, and
                `routed_experts` is as wide as `input_ids`.
        """
        return [cls(**own) for own in Padding(attention_mask, response_mask).cut(input_ids, fields, TOKEN_FIELDS)]

    @staticmethod
    def to_padded(results: Sequence[Tensor], attention_mask: Any, response_mask: Any, *, fill: float = 0) -> Tensor:
        """Put a result for each sample of `from_padded` into the shape of `response_mask`, and on its device.

        Routes get the shape that `from_padded` reads. Padding holds `fill`.
        """
        return Padding(attention_mask, response_mask).join(results, fill)

    @property
    def trained(self) -> Tensor:
        """Which response tokens are trained, as booleans."""
        return torch.ones_like(self.response, dtype=torch.bool) if self.loss_mask is None else self.loss_mask != 0

    def replace(self, **changes: Any) -> "Sample":
        """Return a sample with some fields changed. It shares the other tensors with this one, also within `extra`."""
        extra = changes.pop("extra", self.extra) or {}
        new = {
            name: value for name, value in changes.items() if name not in vars(self) or value is not vars(self)[name]
        }
        sample = Sample(**{"prompt": (), "response": (), **new})
        vars(sample).update({name: getattr(self, name) for name in _FIELDS if name not in new})
        vars(sample)["extra"] = {
            name: value if value is self.extra.get(name) else _extra(value) for name, value in extra.items()
        }
        return sample

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # Bare buffers pickle faster than arrays, and far faster than tensors, each of which goes through torch.save.
        wrap: Any = PickleBuffer if index(protocol) >= 5 else np.asarray
        buffers, others = {}, {}
        for name in _FIELDS:
            if (value := getattr(self, name)) is None:
                continue
            if isinstance(value, Tensor) and value.dtype != torch.bfloat16:  # NumPy lacks that type
                buffers[name] = (array := value.numpy()).shape, array.dtype.char, wrap(array)
            else:
                others[name] = value
        return _unpickle, (buffers, others)


_FIELDS = tuple(field.name for field in fields(Sample))


def _unpickle(buffers: dict[str, tuple[Any, ...]], others: dict[str, Any]) -> Sample:
    """Use the routes where they arrived. On Ray that is the object store, whose one copy a node's ranks share."""
    arrays: dict[str, Any] = {name: np.ndarray(*parts) for name, parts in buffers.items()}
    routes = arrays.pop("routed_experts", None)
    sample = Sample(**arrays, **others)
    if routes is not None:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that the store is read-only
            vars(sample)["routed_experts"] = torch.from_numpy(routes)
    return sample


def group_id(group: Any) -> Hashable:
    """Unwrap a scalar tensor, which would hash by identity and so make a group of its own."""
    return group.item() if isinstance(group, Tensor | np.ndarray | np.generic) else group


def _copy(name: str, values: Any) -> Tensor:
    return _on_host(tensor := _view(name, values), tensor.dtype)


def _view(name: str, values: Any) -> Tensor:
    return as_tensor(f"Sample.{name}", values)


def _on_host(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def narrow_integers(values: Tensor) -> Tensor:
    """Return them in the smallest type that holds them. As int32, the routes of one long sample take many megabytes."""
    return values.to(_narrowest(values))


def _narrowest(values: Tensor) -> torch.dtype:
    if values.dtype == torch.uint8 or not values.numel():
        return torch.uint8
    low, high = map(int, values.aminmax())
    types = (torch.uint8, torch.int16, torch.int32, torch.int64)
    return next(dtype for dtype in types if torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max)


def _routes(values: Any) -> Tensor:
    return _on_host(routes := _integers("routed_experts", values), _narrowest(routes))


def _token_ids(name: str, values: Any) -> Tensor:
    return _on_host(_integers(name, values), torch.long)


def _integers(name: str, values: Any) -> Tensor:
    ids = _view(name, values)
    if ids.numel() and (ids.is_floating_point() or ids.dtype == torch.bool):
        raise InputError(f"Sample.{name} must hold integers, but it holds {ids.dtype}.")
    return ids.long() if ids.dtype in (torch.uint16, torch.uint32, torch.uint64) else ids  # torch cannot compare those


def _floats(name: str, values: Any) -> Tensor | None:
    return None if values is None else _on_host(_view(name, values), torch.float32)


def _extra(value: Any) -> Any:
    """Make a tensor of a sequence of numbers, and leave anything else as it is."""
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, list | tuple | np.ndarray | Tensor):
        return value
    try:
        tensor = _copy("extra", value)
    except InputError:
        return value
    return tensor.float() if tensor.is_floating_point() else tensor
