"""Megatron's linear layers, routers and experts on the exact kernels, for True On-Policy mode.

Only the modules of one model change, so an ordinary model can run beside it.
"""

from collections.abc import Mapping
from typing import Any

import torch
from megatron.core import tensor_parallel as tp
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megatron_rl.kernels.exact.experts import choose_experts
from megatron_rl.kernels.exact.interface import Split
from megatron_rl.kernels.exact_layers import exact_grouped_linear, router_factors
from megatron_rl.model.experts import GroupedExperts, GroupedLinear


class ExactLinear(torch.nn.Module):
    """Stands in for a column or row parallel layer without a bias, and takes over its weight.

    Args:
        is_row: Whether TP splits the inputs. Otherwise it splits the outputs.
    """

    def __init__(self, stock: Any, is_row: bool) -> None:
        super().__init__()
        assert stock.bias is None
        self.weight, self.kernels, self.is_row = stock.weight, stock.config.kernels, is_row
        self.group, self.sequence_parallel = stock.tp_group, stock.sequence_parallel
        self.gradient_buffers: Mapping[Tensor, Tensor] = {}

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        """`hidden` is `[tokens, 1, inputs]`."""
        if not (self.is_row or self.sequence_parallel):
            hidden = tp.copy_to_tensor_model_parallel_region(hidden, self.group)
        return _Product.apply(hidden.squeeze(1).contiguous(), self.weight, self).unsqueeze(1), None

    def all_tokens(self, rows: Tensor) -> Tensor:
        return tp.gather_from_sequence_parallel_region(rows, group=self.group) if self.sequence_parallel else rows


class _Product(torch.autograd.Function):
    """Like Megatron's own, it keeps only this rank's tokens under SP, and gathers the others again."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, layer: ExactLinear) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.layer, linear = layer, layer.kernels.exact.linear
        if layer.is_row:
            return linear(rows, weight, split=Split(layer.group, scatter=layer.sequence_parallel))
        return linear(layer.all_tokens(rows), weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (rows, weight), layer, grad = ctx.saved_tensors, ctx.layer, grad.contiguous()
        rows, grad = (rows, layer.all_tokens(grad)) if layer.is_row else (layer.all_tokens(rows), grad)
        rows_grad = grad @ weight
        if layer.sequence_parallel and not layer.is_row:
            rows_grad = tp.reduce_scatter_to_sequence_parallel_region(rows_grad, group=layer.group)
        if (total := layer.gradient_buffers.get(layer.weight)) is None:
            return rows_grad, grad.T @ rows, None
        layer.kernels.add_product(total, grad.T, rows)
        return rows_grad, None, None


class _ExactGroupedLinear(GroupedLinear):
    split: Split | None

    def forward(self, tokens: Tensor, ends: Tensor) -> tuple[Tensor, None]:
        kernels, total = self.kernels, self.gradient_buffers.get(self.weight)
        return exact_grouped_linear(kernels.exact, tokens, self.weight, ends, self.split, kernels.layers, total), None


class _ExactRouter(TopKRouter):
    def routing(self, logits: Tensor, padding_mask: None = None) -> tuple[Tensor, Tensor]:
        """Return each token's factors and its choices, both `[tokens, experts]`."""
        scores, replay = logits.flatten(0, -2), self.router_replay
        given = scores.detach(), self.topk, None, None
        chosen = (_top_k(*given) if replay is None else replay.get_replay_topk(*given, _top_k))[1]
        factors = router_factors(self.config.kernels.exact, scores, chosen, not self.config.moe_router_pre_softmax)
        is_chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, chosen, True)
        return torch.zeros_like(scores).scatter(1, chosen, factors), is_chosen


def _top_k(scores: Tensor, top_k: int, num_groups: None, group_topk: None) -> tuple[Tensor, Tensor]:
    chosen = choose_experts(scores, top_k)
    return scores.gather(1, chosen), chosen


def use_exact_layers(decoder: torch.nn.Module) -> None:
    """The norms, RoPE, attention and SwiGLU need no change, since they run whatever kernel set the config holds."""
    for name, module in list(decoder.named_modules()):
        if isinstance(module, tp.ColumnParallelLinear | tp.RowParallelLinear):
            decoder.set_submodule(name, ExactLinear(module, isinstance(module, tp.RowParallelLinear)))
        elif isinstance(module, GroupedExperts):
            for linear, split in ((module.linear_fc1, None), (module.linear_fc2, Split())):
                linear.__class__, vars(linear)["split"] = _ExactGroupedLinear, split
        elif isinstance(module, TopKRouter):
            module.__class__ = _ExactRouter
