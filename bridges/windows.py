"""Families whose config.json may give layers a sliding window."""

from dataclasses import replace
from typing import Any

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.layer_specs import LayerSpec
from megatron_rl.bridges.specs.grouped_query import GroupedQuerySpec


class WindowedFamily(Family):
    """transformers has already applied `use_sliding_window` and `max_window_layers` to the options read here."""

    @property
    def follows_layer_types(self) -> bool:
        """Whether `layer_types` says which layers have the window. Otherwise they all have it."""
        return True

    @property
    def windows(self) -> list[int | None]:
        window = self.options.get("sliding_window")
        if self.follows_layer_types:
            return [window if kind == "sliding_attention" else None for kind in self.hf.layer_types]
        return [window] * self.hf.num_hidden_layers

    def layer(self, index: int) -> LayerSpec:
        spec = super().layer(index)
        assert isinstance(spec.attention, GroupedQuerySpec)
        return spec._replace(attention=replace(spec.attention, window=self.windows[index]))

    def supported(self) -> dict[str, tuple[Any, ...]]:
        kinds = ["full_attention" if window is None else "sliding_attention" for window in self.windows]
        limits = super().supported() | {"use_sliding_window": (None, False, True), "layer_types": (None, kinds)}
        is_empty = any(window is not None and window < 1 for window in self.windows)
        return limits | ({"sliding_window": (None,)} if is_empty else {})
