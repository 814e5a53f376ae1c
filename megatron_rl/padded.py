"""Padded batches, as verl and most other trainers hold them: cut into the fields of samples, and put together again.

`response_mask` covers the last columns of `input_ids`, and each entry is about the token in its own column. If it
covers all columns, or all but the first, a row's response starts at its first 1. Otherwise the response is every token
under the mask that `attention_mask` keeps, so it may begin and end with untrained tokens.
"""

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_rl.errors import InputError, suggest

_VERLS_NAMES = {
    "old_log_probs": "old_logprobs",
    "rollout_log_probs": "rollout_logprobs",
    "ref_log_prob": "ref_logprobs",
    "values": "old_values",
    "uid": "group",
}


class Padding:
    """Where each row's prompt and response are. It reads the masks from their device once."""

    def __init__(self, attention_mask: Any, response_mask: Any) -> None:
        self._device = response_mask.device if isinstance(response_mask, Tensor) else torch.device("cpu")
        attended, trained = _mask("attention_mask", attention_mask), _mask("response_mask", response_mask)
        (self._rows, self._columns), self._width = attended.shape, trained.shape[1]
        if len(trained) != self._rows or self._width > self._columns:
            raise InputError(
                f"response_mask has shape {list(trained.shape)}, but attention_mask has {list(attended.shape)}. "
                "It must have the same rows, and cover the last columns."
            )
        self._start = start = self._columns - self._width
        if len(stray := (trained & ~attended[:, start:]).nonzero()):
            raise InputError(f"response_mask{stray[0].tolist()} is 1 on a token that attention_mask calls padding.")
        responses = attended[:, start:] if start > 1 else attended[:, start:] & (trained.cumsum(1) > 0)
        self._trained = trained
        self._tokens = [row.nonzero().flatten() for row in attended]  # columns of input_ids
        self._responses = [row.nonzero().flatten() for row in responses]  # columns of response_mask
        if len(bare := (attended.sum(1) == responses.sum(1)).nonzero()):
            raise InputError(f"Row {int(bare[0])} has no prompt. The first response token needs one to follow.")

    def cut(self, input_ids: Any, fields: Mapping[str, Any], token_fields: Sequence[str]) -> list[dict[str, Any]]:
        """Return the arguments of each row's `Sample`."""
        ids = as_tensor("input_ids", input_ids).cpu()
        if list(ids.shape) != (shape := [self._rows, self._columns]):
            raise InputError(f"input_ids has shape {list(ids.shape)}, but attention_mask has {shape}.")
        readers = dict.fromkeys((*token_fields, "teacher_hidden"), self._per_token) | {
            "advantages": self._per_token_or_row,
            "routed_experts": self._routes,
            "teacher_prompt": self._prompts,
            "teacher_topk": self._top_k,
            "group": self._per_row,
            "weight_version": self._versions,
            "extra": self._extras,
        }
        if unknown := sorted(set(fields) - set(readers)):
            raise InputError(f"from_padded takes no {unknown[0]!r}. {_hint(unknown[0], list(readers))}")
        columns = {name: readers[name](name, value) for name, value in fields.items() if value is not None}
        samples = []
        for row, (tokens, response) in enumerate(zip(self._tokens, self._responses, strict=True)):
            own = {name: column[row] for name, column in columns.items()}
            own["prompt"], own["response"] = ids[row, tokens].split([len(tokens) - len(response), len(response)])
            samples.append(own | {"loss_mask": self._trained[row, response]})
        return samples

    def join(self, results: Sequence[Tensor], fill: float) -> Tensor:
        if len(results) != self._rows or not all(isinstance(one, Tensor) and one.ndim for one in results):
            raise InputError(f"to_padded needs a list of {self._rows} tensors, one for each row, not {results!r:.80}.")
        first = results[0] if len(results) else torch.zeros(0)
        are_routes = first.ndim == 3
        shape = (self._rows, self._columns if are_routes else self._width, *first.shape[1:])
        # Each sample's routes have the smallest type that holds them.
        dtype = reduce(torch.promote_types, (one.dtype for one in results), first.dtype)
        if dtype == torch.uint8 and fill < 0:
            dtype = torch.int16
        padded = torch.full(shape, fill, dtype=dtype, device="cpu")
        for row, values in enumerate(results):
            places = self._tokens[row][:-1] if are_routes else self._responses[row]
            if list(values.shape) != (wanted := [len(places), *first.shape[1:]]):
                raise InputError(f"results[{row}] has shape {list(values.shape)}, but the masks call for {wanted}.")
            padded[row, places] = values.to(padded)
        return padded.to(self._device)

    def _per_token(self, name: str, values: Any) -> list[Tensor]:
        values = as_tensor(name, values).cpu()
        if list(values.shape[:2]) != (shape := [self._rows, self._width]):
            raise InputError(f"{name} has shape {list(values.shape)}, but response_mask has {shape}. They must match.")
        return [row[response] for row, response in zip(values, self._responses, strict=True)]

    def _per_row(self, name: str, values: Any) -> list[Any]:
        items = values.tolist() if isinstance(values, Tensor | np.ndarray) else values
        if not isinstance(items, list | tuple) or len(items) != self._rows:
            raise InputError(f"{name} needs one entry for each of the {self._rows} rows, but it is {values!r:.80}.")
        return list(items)

    def _per_token_or_row(self, name: str, values: Any) -> list[Any]:
        values = as_tensor(name, values)
        if values.ndim < 2 or (values.shape[1:] == (1,) and self._width != 1):
            return self._per_row(name, values.flatten())
        return self._per_token(name, values)

    def _versions(self, name: str, values: Any) -> list[Any]:
        return [values] * self._rows if isinstance(values, int | np.integer) else self._per_row(name, values)

    def _prompts(self, name: str, values: Any) -> list[Any]:
        if getattr(values, "ndim", 1) > 1:
            raise InputError(f"No mask says where {name} is padded. Give a list with each row's own token ids.")
        return self._per_row(name, values)

    def _top_k(self, name: str, top: Any) -> list[Any]:
        if not is_dataclass(top) or isinstance(top, type):
            raise InputError(f"{name} must be one TopK of shape [rows, width, k], not a {type(top).__name__}.")
        parts = (self._per_token(f"{name}.{part}", getattr(top, part)) for part in ("ids", "logprobs"))
        return [replace(top, ids=ids, logprobs=logprobs) for ids, logprobs in zip(*parts, strict=True)]

    def _extras(self, name: str, extra: Any) -> list[dict[str, Any]]:
        if not isinstance(extra, Mapping):
            raise InputError(f"{name} must be a dict with a column for each name, not a {type(extra).__name__}.")
        columns = {}
        for key, values in extra.items():
            where = f"{name}[{key!r}]"
            try:
                numbers = as_tensor(where, values)
            except InputError:  # text, say
                columns[key] = self._per_row(where, values)
            else:
                columns[key] = self._per_token_or_row(where, numbers)
        return [{key: column[row] for key, column in columns.items()} for row in range(self._rows)]

    def _routes(self, name: str, values: Any) -> list[Tensor]:
        values = as_tensor(name, values)
        if values.ndim != 4 or len(values) != self._rows or values.shape[1] not in (self._columns, self._columns - 1):
            raise InputError(
                f"{name} has shape {list(values.shape)}, not [{self._rows}, {self._columns}, layers, top_k]: "
                "it covers the prompts too."
            )
        rows = []
        for padded, tokens, trained in zip(values, self._tokens, self._trained, strict=True):
            routes = padded.cpu()[tokens[:-1]]
            # No engine has read a tool's output at the end of a response, so verl leaves zeros there, which are no
            # valid routes. They bear on no trained token.
            last = self._start + int(trained.nonzero()[-1]) if trained.any() else 0
            unread = routes[int((tokens < last).sum()) :]
            unread[(unread == 0).flatten(1).all(1)] = torch.arange(routes.shape[2]).to(routes)
            rows.append(routes)
        return rows


def _hint(name: str, known: list[str]) -> str:
    if name in ("prompt", "response", "loss_mask"):
        return "The first three arguments give that."
    nearest = f"Pass it as {_VERLS_NAMES[name]}." if name in _VERLS_NAMES else suggest(name, known)
    return f"{nearest} Fields of your own go in extra={{...}}."


def as_tensor(name: str, values: Any) -> Tensor:
    """Return a tensor that may share the caller's memory."""
    if isinstance(values, Tensor):
        if values.is_nested:
            raise InputError(f"{name} is a nested tensor. Build each Sample from its own row of it.")
        return values.detach()
    try:
        array = np.asarray(values)
        return torch.from_numpy(array if array.flags.carray and min(array.strides, default=0) >= 0 else array.copy())
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold numbers, but it is {values!r:.80}.") from error


def _mask(name: str, values: Any) -> Tensor:
    mask = as_tensor(name, values).cpu()
    if mask.ndim != 2:
        raise InputError(f"{name} has shape {list(mask.shape)}, not [rows, columns].")
    if len(bad := ((mask != 0) & (mask != 1)).nonzero()):
        raise InputError(f"{name}{bad[0].tolist()} is {mask[tuple(bad[0])].item()}. A mask holds only 0 and 1.")
    return mask != 0
