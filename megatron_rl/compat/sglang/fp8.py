"""Keep a block-FP8 server able to take weights, or have it say why it is not.

On Blackwell, DeepGEMM packs the scales into another shape as they first load. On Ampere, Marlin packs the matrices.
SGLang undoes neither before an update, whose tensors would then no longer fit.
"""

from collections.abc import Callable
from typing import Any

_MARLIN = "FP8 weights take no updates on this GPU, where Marlin has repacked them. Use Ada, Hopper or Blackwell."
_DEEPGEMM = (
    "These FP8 weights take no updates, since DeepGEMM has repacked their scales for Blackwell. Start the server with "
    "--fp8-gemm-backend flashinfer_trtllm, and with neither --moe-runner-backend deep_gemm nor a --moe-a2a-backend."
)


def default_arguments(quantization_config: dict[str, Any]) -> list[str]:
    """Return flags for a server on a GPU, to come before the user's. Only SM100 would choose a kernel that repacks."""
    from sglang.srt.runtime_context import get_platform

    is_fp8 = quantization_config.get("quant_method") == "fp8" and quantization_config.get("weight_block_size")
    return ["--fp8-gemm-backend", "flashinfer_trtllm"] if is_fp8 and get_platform().is_sm100 else []


def install() -> None:
    """Runs in each scheduler, before it builds its model."""
    from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod, Fp8MoEMethod

    for method in (Fp8LinearMethod, Fp8MoEMethod):
        method.process_weights_after_loading = _marking(method.process_weights_after_loading)


def _marking(process: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    def process_and_mark(method: Any, layer: Any) -> None:
        process(method, layer)
        scales = (one for name, one in layer.named_parameters(recurse=False) if name.endswith("_scale_inv"))
        # SGLang answers every update with this attribute, before it writes anything.
        if method.use_marlin:
            layer._derived_weight_cache_error = _MARLIN
        elif not method.use_mxfp8 and any(not one.is_floating_point() for one in scales):
            layer._derived_weight_cache_error = _DEEPGEMM

    return process_and_mark
