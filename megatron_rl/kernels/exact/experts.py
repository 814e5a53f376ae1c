"""A mixture of experts from a set of exact kernels, in the one order of operations that every engine follows."""

import torch
from torch import Tensor

from megatron_rl.kernels.exact.interface import ExactKernels, Split


def choose_experts(scores: Tensor, top_k: int) -> Tensor:
    """From the router's fp32 `linear`, return `[tokens, top_k]`. Of two equal scores, the lower expert's wins."""
    return scores.argsort(dim=1, descending=True, stable=True)[:, :top_k]


def expert_factors(kernels: ExactKernels, scores: Tensor, chosen: Tensor, normalize: bool) -> Tensor:
    """Return the fp32 factor of each chosen expert's output. The order of a token's choices changes no bit.

    Args:
        normalize: Whether a token's factors add up to 1, which is `norm_topk_prob` in a transformers config.
    """
    if normalize:
        scores = torch.full_like(scores, -torch.inf).scatter_(1, chosen, scores.gather(1, chosen))
    return kernels.softmax(scores).gather(1, chosen)


def sort_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Order the pairs of a token and one of its experts by the expert.

    Returns:
        Each sorted pair's index in the flattened `chosen`, the `ends` for `grouped_linear`, and the `places` for
        `sum_rows`, by which a token's outputs are added from its lowest expert to its highest.
    """
    owners, pairs = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(owners, torch.arange(experts, device=owners.device), right=True, out_int32=True)
    return pairs, ends, (pairs // chosen.shape[1]).argsort(stable=True).view(chosen.shape)


def run_experts(
    kernels: ExactKernels, tokens: Tensor, chosen: Tensor, factors: Tensor, gate_up: Tensor, down: Tensor, split: Split
) -> Tensor:
    """Return the sum of each token's experts, weighed by `factors`.

    Args:
        gate_up: `[experts, 2 * width, hidden]`.
        down: `[experts, hidden, width]`.
        split: The ranks that share each expert's width.
    """
    pairs, ends, places = sort_by_expert(chosen, len(gate_up))
    both = kernels.grouped_linear(tokens[pairs // chosen.shape[1]], gate_up, ends)
    hidden = kernels.swiglu(both, factors.flatten()[pairs])
    return kernels.sum_rows(kernels.grouped_linear(hidden, down, ends, split=split), places)
