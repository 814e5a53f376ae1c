"""Mamba-2 over the prefix tree. A branch starts from its parent's state, and convolves its parent's last inputs."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from megatron_rl.bridges.specs.mamba import HEAD_WEIGHTS, MambaSpec
from megatron_rl.kernels.convolution import tree_convolution
from megatron_rl.kernels.layer_passes import Norm
from megatron_rl.kernels.lineage import Level, Lineage, tree_scan
from megatron_rl.kernels.norm_rope import rms_norm
from megatron_rl.kernels.swiglu import swiglu
from megatron_rl.model.attention.core import AttentionInputs
from megatron_rl.model.attention.head_exchange import HeadExchange


class Mamba(torch.nn.Module):
    """TP divides the groups, and CP divides a TP rank's groups again.

    If those are too few for CP, each is cut into smaller groups, which all get a copy of its key and its query.
    """

    def __init__(self, config: Any, spec: MambaSpec, pg_collection: Any, **unused: Any) -> None:
        super().__init__()
        self.spec, self.kernels, self.eps = spec, config.kernels, config.layernorm_epsilon
        tp, cp = pg_collection.tp.size(), pg_collection.cp.size()
        self.groups, self.group_width = spec.groups // tp, spec.width // spec.groups
        self.cuts = math.gcd(cp // math.gcd(cp, self.groups), spec.heads // spec.groups)
        self.exchange = HeadExchange(pg_collection.cp, self.groups * self.cuts)

        def parameter(rows: int, *rest: int, fp32: bool = False) -> torch.nn.Parameter:
            return torch.nn.Parameter(
                torch.empty(rows // tp, *rest, dtype=torch.float32 if fp32 else config.params_dtype)
            )

        linear = {"config": config, "init_method": config.init_method, "bias": False, "tp_group": pg_collection.tp}
        self.linear_in = ColumnParallelLinear(config.hidden_size, sum(spec.projected), **linear)
        self.conv_weight = parameter(sum(spec.convolved), 1, spec.taps)
        self.conv_bias = parameter(sum(spec.convolved)) if spec.conv_bias else None
        self.A_log, self.D, self.dt_bias = (parameter(spec.heads, fp32=name in spec.in_fp32) for name in HEAD_WEIGHTS)
        self.norm_weight = parameter(spec.width)
        self.linear_out = RowParallelLinear(
            spec.width, config.hidden_size, input_is_parallel=True, skip_bias_add=False, **linear
        )

    def forward(self, hidden: Tensor, packed_seq_params: AttentionInputs, **unused: Any) -> tuple[Tensor, None]:
        mixed = self.linear_in(hidden)[0][:, 0].unflatten(1, (self.groups, -1))
        gate, inputs = mixed.split([self.group_width, mixed.shape[2] - self.group_width], 2)
        outputs = self._scan(self.exchange.to_heads(self._cut(inputs)), packed_seq_params.once(Lineage))
        outputs = self.exchange.to_tokens(outputs).reshape(gate.shape)
        gated = swiglu(torch.cat([gate, outputs], 2), self.kernels.layers)
        # The norm's kernel has one weight for all its rows, and here each group has another.
        normalized = rms_norm(gated, Norm(gated.new_ones(self.group_width), self.eps), self.kernels.layers)
        return self.linear_out((normalized.flatten(1) * self.norm_weight)[:, None])

    def _scan(self, inputs: Tensor, lineage: Lineage) -> Tensor:
        """Take all the tokens of this CP rank's groups, `[tokens, groups, width]`, and return their heads' outputs."""
        spec, kernels = self.spec, self.kernels
        widths = [self.group_width // self.cuts, spec.state_size, spec.state_size]
        channels, steps = inputs.split([sum(widths), inputs.shape[2] - sum(widths)], 2)
        weight = self._own_channels(self.conv_weight[:, 0])
        bias = None if self.conv_bias is None else self._own_channels(self.conv_bias[:, None])[:, 0]
        convolved = tree_convolution(channels.flatten(1), weight, bias, lineage, kernels.convolution, kernels.layers)
        value, key, query = convolved.view(channels.shape).split(widths, 2)
        value = value.reshape(len(value), -1, spec.head_dim)
        steps = F.softplus(lineage.in_level_order(steps.flatten(1)).float() + self.exchange.own(self.dt_bias))
        return tree_scan(self._recur, (query, key, value, steps), lineage, kernels.layers).view(*inputs.shape[:2], -1)

    def _recur(
        self, query: Tensor, key: Tensor, value: Tensor, steps: Tensor, first: Tensor | None, level: Level
    ) -> tuple[Tensor, Tensor | None]:
        """A token's time step says both how much of its value is written, and how much of the state is forgotten."""
        written = (value * steps[..., None]).to(value.dtype)
        decay = -self.exchange.own(self.A_log).float().exp() * steps
        outputs, last = self.kernels.state_space(query, key, written, decay, first, level)
        return torch.addcmul(outputs, value, self.exchange.own(self.D)[:, None]).to(value.dtype), last

    def _own_channels(self, weight: Tensor) -> Tensor:
        """From `[channels, taps]`, return the rows for this CP rank's groups."""
        return self.exchange.own(self._cut(weight.T.unflatten(1, (self.groups, -1))).flatten(1).T)

    def _cut(self, rows: Tensor) -> Tensor:
        """Cut the groups of `[rows, groups, width]`. Each has its values, its key and query, and any time steps."""
        if self.cuts == 1:
            return rows
        values, shared, steps = rows.tensor_split([self.group_width, self.group_width + 2 * self.spec.state_size], 2)
        values, steps = (one.unflatten(2, (self.cuts, one.shape[2] // self.cuts)) for one in (values, steps))
        return torch.cat([values, shared[:, :, None].expand(-1, -1, self.cuts, -1), steps], 3).flatten(1, 2)
