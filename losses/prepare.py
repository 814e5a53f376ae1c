"""Call a loss's `prepare`, check what it returns, and keep only what it changed.

The changes travel without the samples, and in a sum each term keeps its own.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.sample import TOKEN_FIELDS, Sample

# Arguments for `Sample.replace`, except that `extra` has only the keys that were set.
Change = dict[str, Any]
_OPTIONAL = ("old_logprobs", "loss_mask", "teacher")  # `requires` may list these for samples that lack them


def changed(sample: Sample, change: Change) -> Sample:
    return sample.replace(**{**change, "extra": {**sample.extra, **change["extra"]}})


def prepared_changes(
    loss: Any,
    samples: Sequence[Sample],
    logprobs: Sequence[Tensor],
    entropies: Sequence[Tensor] | None,
    required: Sequence[str],
) -> list[Change]:
    """Return what `loss.prepare` changes in each sample. Raise `InputError` if `forward` could not use the result."""
    name, attributes = f"{type(loss).__name__}.prepare", attributes_of(loss)
    given = [*logprobs, *(entropies or ()), *attributes.values()]
    given += [value for sample in samples for value in (*vars(sample).values(), *sample.extra.values())]
    versions = [(one, one._version) for one in given if isinstance(one, Tensor) and not one.is_inference()]
    options = {} if entropies is None else {"entropies": list(entropies)}
    results = loss.prepare([sample.replace() for sample in samples], list(logprobs), **options)
    if any(tensor._version != version for tensor, version in versions):
        raise InputError(f"{name} wrote to a tensor in place. Make a new one, and use sample.replace.")
    for path, value in attributes_of(loss).items():
        if value is not attributes.get(path):
            raise InputError(f"{name} set self.{path}, which the other ranks would not see. Put it in sample.extra.")
    if not isinstance(results, Sequence) or len(results) != len(samples):
        found = f"{len(results)} samples" if isinstance(results, Sequence) else f"a {type(results).__name__}"
        raise InputError(f"{name} returned {found}. Return a list of all {len(samples)} samples, in their order.")
    return [
        _change(f"{name} returned samples[{index}]", before, after, required)
        for index, (before, after) in enumerate(zip(samples, results, strict=True))
    ]


def attributes_of(loss: object) -> dict[str, Any]:
    """Return the loss's attributes, and the items of those that are lists, tuples or dicts."""
    found: dict[str, Any] = {}
    for name, value in vars(loss).items():
        if not isinstance(getattr(type(loss), name, None), cached_property):
            is_listed = isinstance(value, list | tuple)
            items = value.items() if isinstance(value, dict) else enumerate(value) if is_listed else ()
            found |= {name: value, **{f"{name}[{key!r}]": item for key, item in items}}
    return found


def _change(where: str, before: Sample, after: Any, required: Sequence[str]) -> Change:
    if not isinstance(after, Sample):
        raise InputError(f"{where} as a {type(after).__name__}, not a Sample.")
    fields = {name: value for name, value in vars(after).items() if value is not vars(before)[name] and name != "extra"}
    for name, value in fields.items():
        if name not in TOKEN_FIELDS and not _are_equal(value, vars(before)[name]):
            raise InputError(
                f"{where} with another {name}, but the step is already packed. Keep the samples' order, and change "
                f"only extra and {', '.join(TOKEN_FIELDS)}. To leave tokens out, give them a weight of 0."
            )
    fields = {name: value for name, value in fields.items() if name in TOKEN_FIELDS}
    extra = {name: value for name, value in after.extra.items() if value is not before.extra.get(name)}
    after = changed(before, {**fields, "extra": extra})  # also converts what was put straight into `extra`
    for name in (name for name in required if name not in _OPTIONAL):
        if (value := vars(after).get(name, after.extra.get(name))) is None:
            raise InputError(f"{where} without {name!r}, which the loss requires.")
        if name not in vars(after) and name not in extra:
            _check_numbers(f"{where}.extra[{name!r}]", value, after)
    for name, value in fields.items():
        if value is not None and value.ndim != 1 and (value.ndim or name != "advantages"):
            raise InputError(f"{where}.{name} with shape {list(value.shape)}. Give one entry per response token.")
        _check_numbers(f"{where}.{name}", value, after)
    for name in extra:
        _check_numbers(f"{where}.extra[{name!r}]", after.extra[name], after)
    return {**fields, "extra": {name: after.extra[name] for name in extra}}


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return isinstance(one, Tensor) and isinstance(other, Tensor) and torch.equal(one, other)
    return one == other


def _check_numbers(where: str, value: Any, sample: Sample) -> None:
    """Masked positions may hold anything, and so may a field that is not numbers."""
    if not isinstance(value, Tensor | float):
        return
    values, length = torch.as_tensor(value), len(sample.response)
    if values.ndim and len(values) != length:
        raise InputError(f"{where} with {len(values)} entries, but the response has {length} tokens.")
    if not values.isfinite().all() and not (values[sample.trained] if values.ndim else values).isfinite().all():
        raise InputError(f"{where} with a value that is not finite.")
