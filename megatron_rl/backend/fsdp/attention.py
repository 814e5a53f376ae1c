"""The attention function that transformers' layers call on a pack, in memory that is linear in the tokens.

A layer with a causal or sliding-window mask, and perhaps sinks, runs the kernel set's attention. Any other layer runs
its model's own eager function, on a block of queries at a time.
"""

import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from megatron_rl.packing.pack import Span

IMPLEMENTATION = "megatron_rl_pack"
_BLOCK = 512  # queries
# transformers passes these on to every attention function. None of them changes what eager attention computes.
_IDLE = {"position_ids", "cache_position", "sliding_window", "is_causal", "return_dict", "logits_to_keep"}


class Sequences(NamedTuple):
    """How a batch's tokens, row after row, attend to each other.

    Attributes:
        positions: Of each token in its own sequence.
        kernel: The kernel set's attention, or None if the model's own function must run.
    """

    spans: Sequence[Span]
    positions: Tensor
    kernel: Callable[..., Tensor] | None


RUNNING: ContextVar[Sequences] = ContextVar("sequences")


class _Mask:
    """Goes to the layers in place of a mask tensor, and so also to a layer that runs again in the backward pass."""

    def __init__(self, *, mask_function: Any = causal_mask_function, local_size: int | None = None, **_: Any) -> None:
        self.sequences, self._rule, self.window = RUNNING.get(), mask_function, local_size or None

    def __getitem__(self, index: tuple[slice, ...]) -> "_Mask":
        """Before its layers that share keys, Gemma 4 cuts out the queries whose logits are wanted, which are all."""
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise NotImplementedError("the model reads a part of its attention mask")
        return self

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Apply the model's own rule to positions."""
        zero = queries.new_zeros((1, 1))
        return self._rule(zero, zero, queries[:, None], keys[None])

    def is_plain(self) -> bool:
        """Whether a query sees exactly the last `window` keys, or with no window all earlier ones."""
        if self.window is None:
            return self._rule is causal_mask_function
        keys = torch.arange(2 * self.window + 2, device=self.sequences.positions.device)
        queries = torch.cat([keys[self.window - 1 : self.window + 2], keys[-2:]])
        behind = queries[:, None] - keys
        return bool((self.visible(queries, keys) == (behind >= 0) & (behind < self.window)).all())


_IS_PLAIN: WeakKeyDictionary[torch.nn.Module, bool] = WeakKeyDictionary()  # finding out makes the host wait


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: _Mask, **options: Any
) -> tuple[Tensor, None]:
    """The operands are `[rows, heads, tokens, dim]`, and the result is `[rows, tokens, heads, dim]`."""
    mask = attention_mask
    given = {name: one for name, one in options.items() if name not in _IDLE and (torch.is_tensor(one) or one)}
    scale, sinks = given.pop("scaling", key.shape[-1] ** -0.5), given.pop("s_aux", None)
    if indexed := [name for name, one in given.items() if torch.is_tensor(one)]:
        raise NotImplementedError(f"the attention takes the tensor {indexed[0]}, whose entries may belong to tokens")
    if module not in _IS_PLAIN:
        _IS_PLAIN[module] = mask.is_plain()
    operands, kernel = [one.transpose(1, 2).flatten(0, 1) for one in (query, key, value)], mask.sequences.kernel
    if kernel is not None and _IS_PLAIN[module] and not given:
        more = {name: one for name, one in (("window", mask.window), ("sinks", sinks)) if one is not None}
        output = kernel(*operands, mask.sequences.spans, scale, **more)
    else:
        own = partial(sys.modules[type(module).__module__].eager_attention_forward, module, **options)
        output = _in_blocks(own, mask, *operands)
    return output.unflatten(0, (len(query), -1)), None


def _in_blocks(own: Callable[..., Any], mask: _Mask, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The backward pass computes each block's scores again, so only one block's exist at a time."""
    positions = mask.sequences.positions

    def attend(rows: Tensor, key: Tensor, value: Tensor, parts: list[slice]) -> Tensor:
        keys, values, places = (torch.cat([whole[part] for part in parts]) for whole in (key, value, positions))
        visible = mask.visible(places[-len(rows) :], places)
        bias = rows.new_zeros(visible.shape).masked_fill(~visible, torch.finfo(rows.dtype).min)
        return own(*(one.transpose(0, 1)[None] for one in (rows, keys, values)), bias[None, None])[0][0]

    sizes, seen = [], []
    for _, keys, prefixes in mask.sequences.spans:
        for start in range(keys.start, keys.stop, _BLOCK):
            sizes.append((stop := min(start + _BLOCK, keys.stop)) - start)
            seen.append([*prefixes, slice(keys.start, stop)])
    blocks = zip(query.split(sizes), seen, strict=True)
    return torch.cat([recomputed(attend, rows, key, value, parts) for rows, parts in blocks])


def recomputed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Keep only the inputs for the backward pass. Dropout is off, so no random state needs keeping."""
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _Mask)
