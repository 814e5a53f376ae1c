"""Attention over a pack, as Megatron modules: RoPE by explicit position, shared prefixes, and context parallelism."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from megatron_rl.device import Device
from megatron_rl.kernels.copies import reorder
from megatron_rl.kernels.layer_passes import Rope
from megatron_rl.kernels.norm_rope import rotate
from megatron_rl.packing.pack import Pack, Span

Index = TypeVar("Index")


@dataclass(kw_only=True)
class AttentionInputs(PackedSeqParams):
    """Travels through Megatron's layers as `packed_seq_params`, so recomputation sees its own micro-batch's."""

    pack: Pack
    spans: Sequence[Span]  # the pack's, where the kernel keeps its index between layers
    key_order: Tensor
    ropes: Mapping[str | None, Rope]  # by a layer's `rope_key`
    device: Device
    # Under recomputation a layer first runs without gradients, so it cannot tell this for itself.
    goes_backward: bool = field(default_factory=torch.is_grad_enabled)
    derived: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, build: Callable[[Pack, Device], Index]) -> Index:
        """Return a further index of the pack, which the first layer that needs it builds."""
        if build not in self.derived:
            self.derived[build] = build(self.pack, self.device)
        return self.derived[build]


class PackedAttention(torch.nn.Module):
    """Under CP it attends to keys and values gathered from every rank."""

    def __init__(self, config: Any, pg_collection: Any, k_channels: int | None = None, **unused: Any) -> None:
        super().__init__()
        self.scale = config.softmax_scale or (k_channels or config.kv_channels) ** -0.5
        self.cp_group, self.passes = pg_collection.cp, config.kernels.layers
        self.kernel = config.kernels.attention

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, packed_seq_params: AttentionInputs, **unused: Any
    ) -> Tensor:
        query, key = (rotate(heads, packed_seq_params.ropes[None], self.passes) for heads in (query, key))
        return self.attend(query, key, value, packed_seq_params)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, inputs: AttentionInputs, **options: Any) -> Tensor:
        """`options` are the kernel's `window` and `sinks`."""
        if self.cp_group.size() > 1:  # an all-gather, whose backward pass is a reduce-scatter
            gathered = gather_from_sequence_parallel_region(torch.cat([key, value], -1), group=self.cp_group)
            key, value = reorder(gathered, inputs.key_order).split([key.shape[-1], value.shape[-1]], -1)
        return self.kernel(query, key, value, inputs.spans, self.scale, **options).flatten(1)


class RingAttention(PackedAttention):
    """Transformer Engine's attention, which passes keys and values round the CP ranks. It cannot share a prefix."""

    def __init__(self, config: Any, pg_collection: Any, layer_number: int, **options: Any) -> None:
        from megatron.core.extensions.transformer_engine import TEDotProductAttention
        from megatron.core.transformer.enums import AttnMaskType

        super().__init__(config, pg_collection)
        self.mask_type = AttnMaskType.causal
        self.ring = TEDotProductAttention(
            config,
            layer_number,
            self.mask_type,
            "self",
            softmax_scale=self.scale,
            k_channels=options.get("k_channels"),
            v_channels=options.get("v_channels"),
            cp_comm_type="p2p",
            pg_collection=pg_collection,
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, inputs: AttentionInputs, **options: Any) -> Tensor:
        assert all(option is None for option in options.values())
        return self.ring(query, key, value.contiguous(), None, self.mask_type, packed_seq_params=inputs)
