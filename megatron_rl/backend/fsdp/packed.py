"""Run a pack through an unmodified transformers model, as far as its output layer. The probe says in which form."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from megatron_rl.backend.fsdp.attention import IMPLEMENTATION, RUNNING, Sequences, recomputed
from megatron_rl.backend.fsdp.rows import Rows
from megatron_rl.bridges.auto_family import AutoFamily
from megatron_rl.bridges.places import layer_stacks, meta_model
from megatron_rl.device import Device
from megatron_rl.kernels.sets import KernelSet
from megatron_rl.kernels.varlen_attention import IndexedSpans
from megatron_rl.packing.pack import Pack, Span

Form = Literal["packed", "rows", "untouched rows"]


class Recipe(NamedTuple):
    """How to run one model.

    Attributes:
        form: `packed` is one row with shared prefixes, from which only recurrent layers take each sample as a row.
            `rows` has a row for each sample. `untouched rows` also leaves the model its own attention.
        scale: What the model multiplies its logits by.
        cap: Its soft cap on the scaled logits, or 0.
    """

    form: Form
    scale: float
    cap: float


def build_model(family: AutoFamily, dtype: torch.dtype, device: Device) -> Any:
    """Return the model with its parameters on the meta device. Buffers get values, since no checkpoint has RoPE's."""
    model = meta_model(family.whole_config, dtype).eval()  # in training mode, dropout would change the log-probs
    saved = model.state_dict()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        path, _, leaf = name.rpartition(".")
        kind = torch.float32 if buffer.is_floating_point() and family.stays_fp32(name) else buffer.dtype
        unset = math.nan if buffer.is_floating_point() and name not in saved else 0
        setattr(model.get_submodule(path), leaf, torch.full(buffer.shape, unset, dtype=kind))
    with device.seeded(0):
        model.initialize_weights()
    for module in model.modules():
        for leaf, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, leaf, buffer.to(device.place))
    return model


def replace_parameters(model: nn.Module, make: Callable[[str, nn.Parameter], nn.Parameter]) -> None:
    """Tied parameters stay tied."""
    new = {old: make(name, old) for name, old in model.named_parameters()}
    for name, old in list(model.named_parameters(remove_duplicate=False)):
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, new[old])


def separate_layers(model: Any) -> list[nn.Module]:
    """Return the layers that share no parameter with another part of the model."""
    uses = Counter(one for _, one in model.named_parameters(remove_duplicate=False))
    layers = (layer for stack in layer_stacks(model) for layer in stack)
    return [one for one in layers if all(uses[weight] == 1 for weight in one.parameters())]


class _ReachedHeadError(Exception):
    """Ends the model's forward pass before any logits are computed."""


def _stop(output_layer: nn.Module, inputs: tuple[Tensor]) -> None:
    raise _ReachedHeadError(inputs[0])


class Packed:
    """There is no pipeline, so a backward pass follows its own forward pass and finds the same pack here.

    Args:
        budget: The most cells in a batch of a recurrent layer's rows.
    """

    def __init__(self, model: Any, form: Form, device: Device, kernels: KernelSet, budget: int) -> None:
        self._model, self._form, self._device, self._budget = model, form, device, budget
        # A model that supports neither of these may do more in its eager attention than its arguments say.
        self._kernel = kernels.attention if model._supports_sdpa or model._supports_flash_attn else None
        if form != "untouched rows":
            model.set_attn_implementation(IMPLEMENTATION)
            if model.config.get_text_config(decoder=True)._attn_implementation != IMPLEMENTATION:
                raise NotImplementedError("the model takes no other attention function")
        model.get_output_embeddings().register_forward_pre_hook(_stop)
        mixers = [one for one in model.modules() if any(isinstance(child, nn.Conv1d) for child in one.children())]
        for mixer in mixers if form == "packed" else ():
            mixer.forward = partial(self._mix, mixer.forward)
        self._needs_rows = form != "packed" or bool(mixers)

    def hidden(self, pack: Pack) -> Tensor:
        """Return what the output layer would get at the pack's `sources`."""
        take, is_packed = self._device.take, self._form == "packed"
        if self._needs_rows:
            self._rows = Rows.of(pack, self._budget if is_packed else math.inf, self._device)
        tokens, positions = take(pack.tokens), take(pack.positions)
        if not is_packed:
            return self._rows.apply(lambda places: self._of_rows(tokens[places]))[take(pack.sources)]
        # With a mask of ones, transformers does not look for the ends of sequences in the positions.
        inputs = {"position_ids": positions[None], "attention_mask": torch.ones_like(tokens)[None]}
        sequences = Sequences(IndexedSpans(pack.spans), positions, self._kernel)
        return self._run(tokens[None], sequences, **inputs)[0][take(pack.sources)]

    def _of_rows(self, tokens: Tensor) -> Tensor:
        count, width = tokens.shape
        rows = (slice(start, start + width) for start in range(0, count * width, width))
        positions = torch.arange(width, device=tokens.device).repeat(count)
        return self._run(tokens, Sequences(IndexedSpans([Span(row, row, ()) for row in rows]), positions, self._kernel))

    def _run(self, tokens: Tensor, sequences: Sequences, **inputs: Tensor) -> Tensor:
        before = RUNNING.set(sequences)
        try:
            self._model(input_ids=tokens, use_cache=False, **inputs)
        except _ReachedHeadError as reached:
            return reached.args[0]
        finally:
            RUNNING.reset(before)
        raise NotImplementedError("the model does not call its output layer")

    def _mix(self, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """A layer with a convolution carries state along its row. So it gets a row for each sample."""
        rows, shape = self._rows, (1, len(self._rows.order))

        def on_rows(places: Tensor) -> Tensor:
            def unfolded(value: Any) -> Any:
                return value[0][places] if torch.is_tensor(value) and value.shape[:2] == shape else value

            return forward(*map(unfolded, args), **{name: unfolded(value) for name, value in kwargs.items()})

        # Each row has its own copy of a shared prefix, which the planner has counted once.
        return rows.apply(partial(recomputed, on_rows) if rows.cells > 2 * self._budget else on_rows)[None]
