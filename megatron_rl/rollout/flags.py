"""Checks on the flags that a user passes through to SGLang."""

import os
from collections.abc import Mapping
from typing import Any

from megatron_rl.errors import InputError

_OURS = {
    **dict.fromkeys(("model", "model_path", "host", "port", "device"), "The launcher sets it."),
    **dict.fromkeys(("tp", "tp_size", "tensor_parallel_size", "pp_size", "nnodes"), "Set tp."),
    **dict.fromkeys(("dp", "dp_size", "data_parallel_size"), "Set replicas."),
    "admin_api_key": "A launched server gets a fresh one.",
    "api_key": "Pass it as api_key, or in $SGLANG_API_KEY, so that it stays out of command lines and configs.",
}


def check_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return them under names such as `mem_fraction_static`, however they were spelled."""
    named = {name.lstrip("-").replace("-", "_"): value for name, value in flags.items()}
    for name in named.keys() & _OURS.keys():
        raise InputError(f"SGLang's flag {name} cannot be passed through. {_OURS[name]}")
    return named


def check_memory_saver() -> None:
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if "expandable_segments:true" in os.environ.get(name, "").lower().replace(" ", ""):
            raise InputError(
                f"{name} has expandable_segments:True, under which SGLang cannot release its memory or read the "
                "trainer's. Remove it, or give the servers GPUs of their own."
            )
