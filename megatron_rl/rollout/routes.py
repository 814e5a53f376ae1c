"""Watch which experts a transformers model chooses."""

from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.sample import narrow_integers


class RouteRecorder:
    def __init__(self, model: Any) -> None:
        self._layers = _text_layers(model)
        self._chosen: dict[int, Tensor] = {}

    def __enter__(self) -> Self:
        self._hooks = [
            block.experts.register_forward_pre_hook(partial(self._record, number))
            for number, layer in enumerate(self._layers)
            for block in (layer, *layer.children())  # Gemma 4 has its experts in the layer itself
            if hasattr(block, "experts")
        ]
        if not self._hooks:
            raise InputError("Routes were asked for, but the model has no experts.")
        return self

    def __exit__(self, *details: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def _record(self, layer: int, experts: torch.nn.Module, arguments: tuple[Tensor, ...]) -> None:
        # The choices come after the hidden states, and before the experts' weights.
        chosen = arguments[1] if len(arguments) > 1 else None
        if isinstance(chosen, Tensor) and chosen.ndim == 2 and not chosen.is_floating_point():
            self._chosen[layer] = chosen

    def take(self, rows: int, tokens: int) -> Tensor:
        """Return the last forward pass's routes, `[rows, tokens, layers, top_k]`, with zeros for dense layers."""
        if len(self._chosen) < len(self._hooks):
            raise InputError("The embedded engine cannot see which experts this model chooses. Do not ask for routes.")
        dense = torch.zeros_like(next(iter(self._chosen.values())))
        routes = torch.stack([self._chosen.get(layer, dense) for layer in range(len(self._layers))], 1)
        return narrow_integers(routes.cpu()).unflatten(0, (rows, tokens))


def _text_layers(model: Any) -> Any:
    """A multimodal model's towers have layers too. Routes are indexed by those of its language model alone."""
    body = getattr(model, "model", None)
    return getattr(getattr(body, "language_model", body), "layers", ())
