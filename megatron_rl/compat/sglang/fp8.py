"""Keep a block-FP8 server able to take weights, or have it say why it is not.

On Blackwell, DeepGEMM packs the scales into another shape as they first load. On Ampere, Marlin packs the matrices.
SGLang undoes neither before an update, whose tensors would then no longer fit. And its Llama drops a block's scales.
"""

import argparse
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_SCALES = "_scale_inv"
_MARLIN = "FP8 weights take no updates on this GPU, where Marlin has repacked them. Use Ada, Hopper or Blackwell."
_DEEPGEMM = (
    "These FP8 weights take no updates, since DeepGEMM has repacked their scales for Blackwell. Start the server with "
    "--fp8-gemm-backend flashinfer_trtllm, and with neither --moe-runner-backend deep_gemm nor a --moe-a2a-backend."
)
_DERIVED = (
    "These FP8 experts take no updates, since their kernel would keep what it has derived from the first weights. "
    "Start the server without hpc_ops or megamoe as its --moe-runner-backend or --moe-a2a-backend."
)


def with_reloadable_kernels(arguments: list[str], options: dict[str, Any]) -> list[str]:
    """Add to the arguments of a server on a GPU, whose config.json has `options`. The user's come later, and so win."""
    from sglang.srt.runtime_context import get_platform

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--json-model-override-args", type=json.loads, default={})
    options = options | parser.parse_known_args(arguments)[0].json_model_override_args
    stated = options.get("quantization_config") or (options.get("text_config") or {}).get("quantization_config") or {}
    if stated.get("quant_method") == "fp8" and stated.get("weight_block_size") and get_platform().is_sm100:
        return ["--fp8-gemm-backend", "flashinfer_trtllm", *arguments]  # only there would `auto` repack linear layers
    return arguments


def install() -> None:
    """Runs in each scheduler, before it builds its model."""
    from sglang.srt.layers.quantization.fp8 import Fp8KVCacheMethod, Fp8LinearMethod, Fp8MoEMethod
    from sglang.srt.models.llama import LlamaForCausalLM

    LlamaForCausalLM.load_weights = _with_block_scales(LlamaForCausalLM.load_weights)
    for method in (Fp8LinearMethod, Fp8MoEMethod):
        method.process_weights_after_loading = _marking(method.process_weights_after_loading)
    cache = Fp8KVCacheMethod
    cache.process_weights_after_loading = _with_first_cache_scales(cache.process_weights_after_loading)


def _with_first_cache_scales(process: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """No update brings the cache's scales and no check reads them, but they are lost when the weights are released."""

    def process_or_restore(method: Any, layer: Any) -> None:
        if layer.k_scale_float is None:
            process(method, layer)
        else:
            layer.k_scale.fill_(layer.k_scale_float)
            layer.v_scale.fill_(layer.v_scale_float)

    return process_or_restore


def _marking(process: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    def process_and_mark(method: Any, layer: Any) -> None:
        process(method, layer)
        scales = (one for name, one in layer.named_parameters(recurse=False) if name.endswith(_SCALES))
        # SGLang answers every update with this attribute, before it writes anything.
        if method.use_marlin:
            layer._derived_weight_cache_error = _MARLIN
        elif not method.use_mxfp8 and any(not one.is_floating_point() for one in scales):
            layer._derived_weight_cache_error = _DEEPGEMM
        # CUDA graphs would go on reading the first one's old scales, and the second interleaves its rows only once.
        elif hasattr(layer, "hpc_ops_w13_weight_scale") or hasattr(layer, "mega_l1_weights"):
            layer._derived_weight_cache_error = _DERIVED

    return process_and_mark


def _with_block_scales(load: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Llama's loader, which is also Mistral's, renames them to a whole matrix's scale, and then finds no such thing."""
    from sglang.srt.model_loader.auto_loader import STANDARD_GATE_UP_MAPPING, STANDARD_QKV_MAPPING

    def others(tensors: Iterable[tuple[str, Any]], scales: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for name, tensor in tensors:
            if not name.endswith(_SCALES):
                yield name, tensor
            elif name in scales:
                scales[name].weight_loader(scales[name], tensor)
            elif not STANDARD_QKV_MAPPING.try_load(name, tensor, scales):
                STANDARD_GATE_UP_MAPPING.try_load(name, tensor, scales)

    def load_all(model: Any, weights: Iterable[tuple[str, Any]]) -> Any:
        scales = {name: one for name, one in model.named_parameters() if name.endswith(_SCALES)}
        return load(model, others(weights, scales) if scales else weights)

    return load_all
