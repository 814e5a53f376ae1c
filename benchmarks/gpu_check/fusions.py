"""Time each of the layers' passes beside its torch twin, at the sizes of one rank of Qwen3-30B-A3B."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

from megatron_rl.device import select_device
from megatron_rl.kernels.copies import index_copies
from megatron_rl.kernels.layer_passes import TORCH_LAYER_PASSES, Activation, Norm, Rope
from megatron_rl.kernels.sets import choose_kernels

_TOKENS, _HIDDEN, _HEAD, _WIDTH, _EXPERTS, _TOP_K = 4096, 2048, 128, 768, 16, 8
_CLAMPED = Activation("clamped", 7.0, 1.702)  # gpt-oss's


def time_passes(device: str, dtype: str, tiny: bool) -> dict[str, tuple[float, float]]:
    """Return the seconds of each of the device's passes, and those of its twin."""
    tokens = 2 if tiny else _TOKENS
    copies = tokens * _TOP_K

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=getattr(torch, dtype))

    query, both, weights = (
        random(4 * tokens, 1, 10, _HEAD)[:, :, :8],
        random(copies, 2 * _WIDTH),
        random(copies).float(),
    )
    norm, rope = Norm(random(_HEAD), 1e-6), Rope(random(len(query), _HEAD // 2), random(len(query), _HEAD // 2))
    target, spread = random(4 * tokens, 1, 10, _HEAD)[:, :, :8], random(copies, _HIDDEN)
    ends = torch.arange(1, _EXPERTS + 1, device=device, dtype=torch.int32) * (copies // _EXPERTS)
    arguments: dict[str, tuple[Any, ...]] = {
        "norm_rope": (query, norm, rope),
        "norm_rope_gradient": (random(*query.shape), query, norm, rope, target),
        "swiglu": (both, weights),
        "swiglu_gradient": (random(copies, _WIDTH), both.clone(), weights),
        "activate": (both, weights, _CLAMPED),
        "activate_gradient": (random(copies, _WIDTH), both.clone(), weights, _CLAMPED),
        "sum_copies": (spread, index_copies(torch.randperm(copies, device=device) // _TOP_K, tokens), None),
        "add_expert_gradients": (random(_EXPERTS, 2 * _WIDTH, _HIDDEN).float(), both, spread, ends),
    }

    def seconds(passes: Any, name: str) -> float:
        timer = Timer("run(*given)", globals={"run": getattr(passes, name), "given": arguments[name]})
        return timer.timeit(1 if tiny else 50).median  # after a warm-up, and with waits for the device

    ours = choose_kernels(select_device(device).place).layers
    return {name: (seconds(ours, name), seconds(TORCH_LAYER_PASSES, name)) for name in ours._fields}
