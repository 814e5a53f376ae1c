"""From the worker's options to Megatron's. An option that this machine or model cannot honour is refused here."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.layout import chunk_layers
from megatron_rl.config import MoEConfig, WorkerConfig
from megatron_rl.errors import InputError


@dataclass(frozen=True)
class LayerOptions:
    transformer_engine: bool
    ring: bool
    grouped_experts: bool


def choose_layers(config: WorkerConfig, device_type: str) -> LayerOptions:
    model, parallel = config.model, config.parallel
    obstacles = {
        "the device is not CUDA": device_type != "cuda",
        "the package transformer-engine is not installed": find_spec("transformer_engine") is None,
    }
    causes = [cause for cause, holds in obstacles.items() if holds]
    fused = bool(model.fp8) or model.layers == "transformer_engine"
    if fused and causes:
        option = f"model.fp8={model.fp8!r}" if model.fp8 else f"model.layers={model.layers!r}"
        raise InputError(f"{option} needs Transformer Engine's layers, but {', and '.join(causes)}.")
    if config.moe.dispatcher == "deepep" and (device_type != "cuda" or find_spec("deep_ep") is None):
        raise InputError("moe.dispatcher='deepep' needs CUDA and the package deep_ep. Install it, or use 'alltoall'.")
    # Transformer Engine has no ring attention in fp32.
    ring = fused and parallel.cp > 1 and not config.packing.share_prefixes and model.dtype == "bfloat16"
    return LayerOptions(transformer_engine=fused, ring=ring, grouped_experts=config.moe.experts == "grouped")


def check_moe_options(config: WorkerConfig, family: Family) -> None:
    if not family.experts and config.moe != MoEConfig():
        raise InputError(f"{config.model.path} has no experts, so the moe options would have no effect. Remove them.")


def megatron_options(config: WorkerConfig, family: Family, layer_options: LayerOptions) -> dict[str, Any]:
    """Return the fields of Megatron's TransformerConfig that do not come from the model's own config."""
    parallel, fused = config.parallel, layer_options.transformer_engine
    options: dict[str, Any] = {
        "sequence_parallel": parallel.sequence_parallel and parallel.tp > 1,
        "perform_initialization": False,
        # The schedule and DDP then only add gradients up. The optimizer divides, once.
        "calculate_per_token_loss": True,
        # RL needs the same weights to give the same log-probs, and no pull from pre-training's balancing terms.
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "moe_router_load_balancing_type": "none",
        "moe_aux_loss_coeff": 0.0,
        "moe_router_bias_update_rate": 0.0,
        "moe_router_dtype": "fp32",
        # mbridge turns on fusions that need Transformer Engine, Apex or a compiler.
        "moe_grouped_gemm": fused and layer_options.grouped_experts,
        "bias_activation_fusion": fused,
        # Its permutation fails on a rank whose experts get none of the gathered tokens.
        "moe_permute_fusion": fused and config.moe.dispatcher != "allgather",
        "gradient_accumulation_fusion": fused,  # the local layers get it from compat/linear.py
        # Otherwise Transformer Engine caches FP8 weights, which could outlive an update, and overwrites the gradient
        # buffer in what it takes for a step's first micro-batch.
        "disable_parameter_transpose_cache": True,
        "moe_shared_expert_overlap": False,
        "persist_layer_norm": False,
        "masked_softmax_fusion": False,
        "bias_dropout_fusion": False,
        # With two stages, a batched exchange swaps the shapes sent forward and backward to the same peer.
        "batch_p2p_comm": False,
        "overlap_p2p_comm": parallel.vpp > 1,
    }
    if config.model.fp8:
        options.update(fp8="e4m3", fp8_recipe=config.model.fp8)
    if not family.experts:  # a dense teacher beside a student with experts
        options.update(expert_model_parallel_size=1, expert_tensor_parallel_size=parallel.tp)
    elif config.moe.dispatcher == "deepep":
        options.update(moe_token_dispatcher_type="flex", moe_flex_dispatcher_backend="deepep")
    if config.model.recompute == "full":
        options.update(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
    if parallel.pp > 1:
        counts = chunk_layers(family, parallel.pp * parallel.vpp)
        layout = [["decoder"] * count for count in counts]
        layout[0].insert(0, "embedding")
        layout[-1].append("loss")
        options["pipeline_model_parallel_layout"] = layout
    return options
