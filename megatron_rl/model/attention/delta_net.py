"""Gated DeltaNet over a pack. A branch of the prefix tree continues its parent's convolution and recurrent state."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel as tp
from torch import Tensor

from megatron_rl.bridges.specs.delta_net import DeltaNetSpec
from megatron_rl.kernels.convolution import tree_convolution
from megatron_rl.kernels.layer_passes import Norm
from megatron_rl.kernels.lineage import Lineage, tree_scan
from megatron_rl.kernels.norm_rope import rms_norm
from megatron_rl.kernels.swiglu import swiglu
from megatron_rl.model.attention.core import AttentionInputs
from megatron_rl.model.attention.head_exchange import HeadExchange


class _Projection(tp.ColumnParallelLinear):
    """One of several that read the same input, which their owner has brought to every TP rank."""

    def __init__(self, inputs: int, outputs: int, **options: Any) -> None:
        super().__init__(inputs, outputs, disable_grad_reduce=True, **options)
        self.sequence_parallel = False

    def forward(self, hidden: Tensor, *, gathered: Tensor) -> tuple[Tensor, None]:
        """`hidden` is for a LoRA hook, which does its own communication."""
        return super().forward(gathered)


class GatedDeltaNet(torch.nn.Module):
    """TP divides the key heads. Under CP, the convolution and the recurrence see all the tokens of some of those."""

    def __init__(self, config: Any, pg_collection: Any, spec: DeltaNetSpec, **unused: Any) -> None:
        super().__init__()
        hf, self.config, self.spec, self.tp_group = config.hf, config, spec, pg_collection.tp
        all_heads, value_heads, self.widths = hf.linear_num_key_heads, hf.linear_num_value_heads, spec.widths(hf)
        self.heads = all_heads // self.tp_group.size()
        self.exchange = HeadExchange(pg_collection.cp, self.heads)

        convolved, values = all_heads * sum(self.widths), all_heads * self.widths[2]
        heights = {"qkv": convolved, "z": values, "b": value_heads, "a": value_heads}
        if spec.joint_projections:
            heights = {"qkvz": convolved + values, "ba": 2 * value_heads}
        options = {"config": config, "init_method": config.init_method, "bias": False, "tp_group": self.tp_group}
        self.linear_in = torch.nn.ModuleDict(
            {name: _Projection(config.hidden_size, height, **options) for name, height in heights.items()}
        )
        self.linear_out = tp.RowParallelLinear(
            values, config.hidden_size, input_is_parallel=True, skip_bias_add=False, **options
        )

        def parameter(*shape: int, fp32: bool = False) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, dtype=torch.float32 if fp32 else config.params_dtype))

        self.conv_weight = parameter(self.heads * sum(self.widths), 1, hf.linear_conv_kernel_dim)
        self.A_log = parameter(value_heads // self.tp_group.size(), fp32=spec.fp32_decay)
        self.dt_bias = parameter(value_heads // self.tp_group.size())
        self.norm_weight = parameter(hf.linear_value_head_dim, fp32=spec.fp32_norm)

    def forward(self, hidden: Tensor, packed_seq_params: AttentionInputs, **unused: Any) -> tuple[Tensor, None]:
        qkv, gate, strength, step = self._project(hidden)
        step = F.softplus(step.float() + self.dt_bias.view(self.heads, -1))
        rates = torch.cat([-self.A_log.float().exp().view(self.heads, -1) * step, strength.float().sigmoid()], -1)
        output = self._mix(self.exchange.to_heads(qkv), self.exchange.to_heads(rates), packed_seq_params.once(Lineage))
        return self.linear_out(self._gated_norm(self.exchange.to_tokens(output), gate)[:, None])

    def _project(self, hidden: Tensor) -> list[Tensor]:
        """Return the convolution's input, the gate, and the logits of the write strength and of the decay's step.

        Each is `[tokens, key heads, width]`.
        """
        if self.config.sequence_parallel:
            gathered = tp.gather_from_sequence_parallel_region(hidden, group=self.tp_group)
        else:
            gathered = tp.copy_to_tensor_model_parallel_region(hidden, group=self.tp_group)
        parts = [
            linear(hidden, gathered=gathered)[0].view(len(gathered), self.heads, -1)
            for linear in self.linear_in.values()
        ]
        if self.spec.joint_projections:
            return [*parts[0].split([sum(self.widths), self.widths[2]], -1), *parts[1].chunk(2, -1)]
        return parts

    def _mix(self, qkv: Tensor, rates: Tensor, lineage: Lineage) -> Tensor:
        """Return `[tokens, value heads, value dim]`."""
        kernels, weight = self.config.kernels, self.exchange.own(self.conv_weight.squeeze(1))
        convolved = tree_convolution(qkv.flatten(1), weight, None, lineage, kernels.convolution, kernels.layers)
        query, key, value = convolved.view(qkv.shape).split(self.widths, -1)
        decay, strength = (rate.flatten(1) for rate in lineage.in_level_order(rates).chunk(2, -1))
        operands = query, key, value.reshape(*decay.shape, -1), decay, strength
        return tree_scan(kernels.delta_rule, operands, lineage, kernels.layers)

    def _gated_norm(self, heads: Tensor, gate: Tensor) -> Tensor:
        passes, weight = self.config.kernels.layers, self.norm_weight
        if not self.config.sequence_parallel:  # all heads share it, and Megatron adds up its gradients only under SP
            weight = tp.copy_to_tensor_model_parallel_region(weight, group=self.tp_group)
        # The rollout engines hold the weight in the model's dtype.
        normed = rms_norm(heads, Norm(weight.to(heads.dtype), self.config.layernorm_epsilon), passes)
        return swiglu(torch.cat([gate.flatten(1), normed.flatten(1)], 1), passes)
