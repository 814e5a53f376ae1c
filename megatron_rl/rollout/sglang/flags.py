"""Checks on SGLang's flags, as a user passes them or a server reports them, and the defaults that we change."""

import os
import re
from collections.abc import Mapping
from typing import Any

from megatron_rl.compat.sglang.true_on_policy.options import check_exact_flags
from megatron_rl.errors import InputError

_OURS = {
    **dict.fromkeys(("model", "model_path", "host", "port", "device", "node_rank"), "The launcher sets it."),
    **dict.fromkeys(("dist_init_addr", "nccl_init_addr"), "The launcher sets it."),
    **dict.fromkeys(("tp", "tp_size", "tensor_parallel_size", "nnodes"), "Set tp."),
    **dict.fromkeys(("pp", "pp_size", "pipeline_parallel_size"), "Set tp."),
    **dict.fromkeys(("dp", "dp_size", "data_parallel_size"), "Set replicas."),
    "true_on_policy": "Set the engine's or the run's option of that name.",
    "admin_api_key": "A launched server gets a fresh one.",
    "api_key": "Pass it as api_key, or in $SGLANG_API_KEY, so that it stays out of command lines and configs.",
}
# These choose the experts inside their kernel, where SGLang does not record them: the routes stay zero.
_HIDE_ROUTES = ("flashinfer_trtllm", "experimental_sgl_trtllm", "flashinfer_mxfp4")
# The user's own way of loading, an adapter's base, and a draft model, which no update fills.
_READ_WEIGHTS = ["load_format", "model_loader_extra_config", "enable_weights_cpu_backup", "enable_lora", "lora_paths"]
_READ_WEIGHTS += ["speculative_algorithm"]
_URL_WITH_SECRET = re.compile(r"://([^\s/]*@|\S*[?&][\w-]*(key|token|sig|pass|secret|auth)[\w-]*=)", re.IGNORECASE)


def check_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return them under names such as `mem_fraction_static`, however they were spelled."""
    named = {name.lstrip("-").replace("-", "_"): value for name, value in flags.items()}
    for name in named.keys() & _OURS.keys():
        raise InputError(f"SGLang's flag {name} cannot be passed through. {_OURS[name]}")
    for name, value in named.items():
        if _URL_WITH_SECRET.search(str(value)):
            raise InputError(
                f"SGLang's flag {name} has a URL with a user name, password or token, which would be saved and shown "
                "on a command line. Start that server yourself, and give its address."
            )
    if named.get("enable_return_routed_experts"):
        check_records_routes(named, "SGLang")
    return named


def check_true_on_policy_flags(flags: Mapping[str, Any], tp: int) -> None:
    """Refuse now what a server in True On-Policy mode would refuse when it starts. `flags` are from `check_flags`."""
    given = {name: value for name, value in flags.items() if value is not False and value is not None}
    check_exact_flags(given | {"tp_size": tp})


def with_absolute_paths(value: Any) -> Any:
    """A server has no shell to read a `~`, and may have another working folder."""
    if isinstance(value, list | tuple):
        return list(map(with_absolute_paths, value))
    if isinstance(value, os.PathLike) or (isinstance(value, str) and value.startswith(("~/", "./", "../"))):
        return os.path.abspath(os.path.expanduser(value))
    return value


def default_flags(flags: Mapping[str, Any], device: str) -> dict[str, Any]:
    """Return the flags to add to the user's.

    On Blackwell, SGLang would choose flashinfer_trtllm, and elsewhere triton. It never chooses the former together
    with an all-to-all backend, and some of those refuse triton.
    """
    is_open = flags.get("moe_runner_backend") is None and flags.get("moe_a2a_backend") in (None, "none")
    if device == "cuda" and flags.get("enable_return_routed_experts") and is_open:
        return {"moe_runner_backend": "triton"}
    return {}


def can_start_empty(flags: Mapping[str, Any]) -> bool:
    """Whether a full update gives a server all that it would otherwise read from the checkpoint."""
    return not any(flags.get(name) for name in _READ_WEIGHTS)


def records_routes(flags: Mapping[str, Any]) -> bool:
    """Whether a MoE that is served with these flags can return its routes."""
    backend = flags.get("moe_runner_backend")
    routes_outside = backend == "experimental_sgl_trtllm" and flags.get("enable_lora")
    return bool(flags.get("enable_return_routed_experts") and (backend not in _HIDE_ROUTES or routes_outside))


def check_records_routes(flags: Mapping[str, Any], who: str) -> None:
    if not flags.get("enable_return_routed_experts"):
        raise InputError(f"{who} gives no routes. They need a MoE, served with --enable-return-routed-experts.")
    if not records_routes(flags):
        backend = flags["moe_runner_backend"]
        raise InputError(
            f"{who} records no routes with moe_runner_backend={backend}, whose kernel chooses the experts itself. "
            "Set that flag to triton or flashinfer_trtllm_routed."
        )


def check_memory_saver() -> None:
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if "expandable_segments:true" in os.environ.get(name, "").lower().replace(" ", ""):
            raise InputError(
                f"{name} has expandable_segments:True, under which SGLang cannot release its memory or read the "
                "trainer's. Remove it, or give the servers GPUs of their own."
            )
