"""Block-FP8 products. SGLang builds, loads and post-processes the weights as it does for a GPU.

As a GPU's kernels do, these also round each token's activations to FP8, in groups as wide as a block.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_E4M3 = torch.float8_e4m3fn


def _dequantized(weight: Tensor, scales: Tensor, block: Sequence[int]) -> Tensor:
    factors = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return weight.float() * factors[..., : weight.shape[-2], : weight.shape[-1]]


def _linear(
    input: Tensor, weight: Tensor, block_size: Sequence[int], weight_scale: Tensor, bias: Tensor | None = None, **_: Any
) -> Tensor:
    groups = input.float().unflatten(-1, (-1, block_size[1]))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / torch.finfo(_E4M3).max
    rounded = ((groups / scales).to(_E4M3).float() * scales).flatten(-2)
    output = rounded @ _dequantized(weight, weight_scale, block_size).T
    return (output if bias is None else output + bias).to(input.dtype)


def _experts(method: Any, layer: Any, dispatch_output: Any) -> Any:
    from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput

    hidden, routing, options = dispatch_output.hidden_states, dispatch_output.topk_output, method.moe_runner_config
    first_block, second_block = method.weight_block_size, method.w2_weight_block_size or method.weight_block_size
    output = torch.zeros_like(hidden)
    for expert in routing.topk_ids[routing.topk_ids >= 0].unique().tolist():  # another rank's expert is -1
        tokens, choices = (routing.topk_ids == expert).nonzero(as_tuple=True)
        wide = _linear(hidden[tokens], layer.w13_weight[expert], first_block, layer.w13_weight_scale_inv[expert])
        gate, up = wide.chunk(2, -1)
        active = F.silu(gate) * up if options.is_gated else wide.relu().square()
        rows = _linear(active, layer.w2_weight[expert], second_block, layer.w2_weight_scale_inv[expert])
        output.index_add_(0, tokens, (rows * routing.topk_weights[tokens, choices, None]).to(output.dtype))
    # On a CPU, the models with gated experts apply this factor themselves.
    return StandardCombineInput(hidden_states=output if options.is_gated else output * options.routed_scaling_factor)


def install() -> None:
    from sglang.srt.layers.quantization import fp8, fp8_utils

    fp8._is_cpu = False  # its own branch needs AMX
    fp8.dispatch_w8a8_block_fp8_linear = lambda **options: _linear
    fp8.Fp8MoEMethod.apply = _experts
    fp8.Fp8Config.get_supported_act_dtypes = classmethod(lambda cls: [torch.bfloat16, torch.half, torch.float32])
    # MLA absorbs its keys' and values' projection. For a GPU, SGLang dequantizes that too.
    fp8_utils.block_quant_to_tensor_quant = lambda *matrix: (_dequantized(*matrix).to(torch.get_default_dtype()), 1.0)
