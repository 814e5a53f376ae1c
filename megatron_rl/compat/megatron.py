"""Import Megatron-Core quietly, and mend its faults that show on any device (0.16.1 to 0.19)."""

import contextlib
import dataclasses
import functools
import logging
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from megatron_rl.garbage import without_collections

# How each notice begins that a sound start gives, and that a user can do nothing about.
_HARMLESS_WARNINGS = (
    # The norms and the optimizer are ours or torch's, whatever is installed.
    r"Apex is not installed\. Falling back to Torch Norm",
    r"Transformer Engine and Apex are not installed\. Falling back to (Torch optimizers|local implementations)",
    # Megatron and mbridge use their own deprecated or experimental parts.
    r"`torch\.jit\.script_method` is deprecated",
    r"The following imports from `dynamic_context\.py` will be removed",
    r"The 'megatron\.core\.transformer\.custom_layers\.transformer_engine'\s+module is deprecated",
    r"MimoModelConfig is experimental",
    r"full scope is deprecated\. Use empty cuda_graph_",
    # These defaults are what we want.
    r"Warning: tp_group is None, using default tp group",
    r"MLP requires ffn_hidden_size, but it was not provided",
)
_HARMLESS_LOGS = {
    "megatron.core.transformer.transformer_layer": "Unknown MLP type",  # ours
    "megatron.core.models.gpt.gpt_model": "GPTModel IS DEPRECATED",
    "megatron.core.distributed.distributed_data_parallel": "DistributedDataParallel: full_param_layout not provided",
}


def _is_news(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(_HARMLESS_LOGS[record.name])


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drop the harmless notices above while Megatron is imported or builds something. All others are shown."""
    with warnings.catch_warnings(), contextlib.ExitStack() as undo:
        for notice in _HARMLESS_WARNINGS:
            warnings.filterwarnings("ignore", notice)
        for logger in map(logging.getLogger, _HARMLESS_LOGS):
            logger.addFilter(_is_news)
            undo.callback(logger.removeFilter, _is_news)
        yield


@contextlib.contextmanager
def without_known_warnings() -> Iterator[None]:
    """Drop warnings about Megatron's own code, which a user can do nothing about."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
        for module in ("megatron", r"torch\.utils\._device"):  # under a default device, the second stands in between
            warnings.filterwarnings("ignore", r"The \.grad attribute of a Tensor that is not a leaf", module=module)
        if not torch.cuda.is_available():
            warnings.filterwarnings("ignore", r".*CUDA_DEVICE_MAX_CONNECTIONS", module="megatron")
        yield


with quiet(), without_collections():
    import mbridge  # noqa: F401
    from megatron.core import optimizer as _  # noqa: F401
    from megatron.core import parallel_state
    from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
    from megatron.core.tensor_parallel import layers as layers
    from megatron.core.transformer.moe import moe_layer as moe_layer
    from megatron.core.transformer.moe import moe_utils
    from megatron.core.transformer.moe import router as router
    from megatron.core.transformer.moe import token_dispatcher as token_dispatcher

# 0.16.1 leaves this name undefined without Transformer Engine, and the router then raises NameError.
vars(moe_utils).setdefault("te_general_gemm", None)


def destroy_parallel_state() -> None:
    """`destroy_model_parallel` forgets its process groups but leaves their threads and sockets open."""
    groups = [group for group in parallel_state._global_process_group_list or () if group is not None]
    parallel_state.destroy_model_parallel()
    for group in groups:
        if group in torch.distributed.distributed_c10d._world.pg_map:
            torch.distributed.destroy_process_group(group)


def mark_parameter(parameter: torch.Tensor, *, dim: int | None, expert: bool, partial: bool) -> None:
    """Set the attributes by which Megatron sums a gradient over ranks, and counts it once in the norm.

    Megatron sets them as part of the random initialization, which is skipped. It also marks experts only when EP > 1.
    With EP = 1 and expert TP below TP, the TP ranks hold copies of every expert and see different tokens, and their
    gradients would silently never be added up.

    Args:
        dim: Along which the TP ranks, or for an expert the expert-TP ranks, divide it. None if each has a copy.
        partial: Whether a copy on a TP rank gets the gradient of only some tokens.
    """
    vars(parameter).update(
        tensor_model_parallel=expert or dim is not None,
        partition_dim=-1 if dim is None else dim,
        partition_stride=1,
        allreduce=not expert,
        sequence_parallel=partial and dim is None and not expert,
    )
    if expert and dim is None:
        vars(parameter)["shared"] = parallel_state.get_expert_tensor_parallel_rank() > 0


def replace_module(spec: Any, module: Any) -> Any:
    """Return the spec of an MLP, a MoE layer or its shared experts with another class. It is a partial from 0.19 on."""
    if isinstance(spec, functools.partial):
        return functools.partial(module, **spec.keywords)
    return dataclasses.replace(spec, module=module)


def replace_mlp(spec: Any, dense: Any, shared_experts: type, experts: type | None, router: type | None) -> Any:
    """Return a layer spec's MLP with these classes in place of Megatron's."""
    is_partial = isinstance(spec, functools.partial)
    parts = spec.keywords["submodules"] if is_partial else spec.submodules
    if not hasattr(parts, "experts"):
        return replace_module(spec, dense.as_mlp_submodule if is_partial else dense)
    parts.experts, parts.router = experts or parts.experts, router or parts.router
    parts.shared_experts = replace_module(parts.shared_experts, shared_experts)
    return spec


def free_gather_buffer() -> None:
    """Sequence parallel layers gather their input in a buffer that Megatron keeps, and makes again on demand."""
    parallel_state.get_global_memory_buffer().buffer.clear()


def leave_masters_to_inner_optimizer(options: Any) -> None:
    """Have the distributed optimizer keep no fp32 copy on the device, and hand the model's own shards on.

    The public way to this is `optimizer_cpu_offload`, which first builds an optimizer over the unsharded parameters,
    with a host copy of each, and needs a GPU.
    """
    options.use_precision_aware_optimizer_no_fp8_or_ds_fp8 = True


class _HostOptimizer(HybridDeviceOptimizer):
    """Megatron's CPU offload, for every parameter. Megatron's own choice fails on one that is not on a GPU."""

    def _get_sub_optimizer_param_groups(self, offload_fraction: float) -> tuple[Any, ...]:
        shards = [shard for group in self.param_groups for shard in group["params"]]
        masters = {shard: shard.detach().to("cpu", torch.float32, copy=True) for shard in shards}
        groups = [{**group, "params": [masters[shard] for shard in group["params"]]} for group in self.param_groups]
        return groups, [], masters, {master: shard for shard, master in masters.items()}, {}


def replace_inner_optimizers(
    optimizer: Any, cls: type[torch.optim.Optimizer], options: dict[str, Any], *, offload: bool
) -> None:
    """Run `cls` on the distributed optimizer's shards, or with `offload` on fp32 copies of them in host memory.

    The distributed optimizer accepts only Adam at construction, and builds torch's without its fused kernel.
    """
    for part in optimizer.chained_optimizers:
        if not part.is_stub_optimizer:
            groups = part.optimizer.param_groups
            empty = [{**group, **options, "params": []} for group in groups]
            if offload:
                on_gpu = any(shard.is_cuda for group in groups for shard in group["params"])
                part.optimizer = _HostOptimizer(empty, cpu_optimizer_cls=cls, pin_cpu_grads=on_gpu)
            else:
                part.optimizer = cls(empty, **options)
            for new, old in zip(part.optimizer.param_groups, groups, strict=True):
                new["params"] = old["params"]  # views of parameters, which a constructor refuses
            if offload:
                part.optimizer._init_sub_optimizers()


class OptimizerShard(NamedTuple):
    """The elements of the flattened `parameter` that this rank updates: `len(master)` of them, from `start`.

    Attributes:
        master: Their fp32 values. For an fp32 parameter without offload, a view of it.
        state: The torch optimizer's own dict for them.
    """

    parameter: torch.Tensor
    start: int
    master: torch.Tensor
    state: dict[str, torch.Tensor]


def optimizer_shards(optimizer: Any) -> Iterator[OptimizerShard]:
    """Megatron's own state dicts depend on how many optimizers are chained, and so on EP, and assume its Adam."""
    for part in optimizer.chained_optimizers:
        if part.is_stub_optimizer:
            continue
        inner, offload = part.optimizer, isinstance(part.optimizer, _HostOptimizer)
        steppers = inner.sub_optimizers if offload else [inner]
        states = {one: each.state[one] for each in steppers for group in each.param_groups for one in group["params"]}
        for group, fp32, bf16 in zip(
            inner.param_groups, part.model_fp32_groups, part.model_float16_groups, strict=True
        ):
            for parameter, shard in zip((*fp32, *bf16), group["params"], strict=True):
                master = inner.param_to_inner_param[shard] if offload else shard
                start = part._get_model_param_range_map(parameter)["param"].start
                yield OptimizerShard(parameter, start, master.detach(), states[master])
