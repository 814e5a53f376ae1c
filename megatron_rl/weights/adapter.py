"""A LoRA adapter for a server that keeps it apart from the base."""

import pickle
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.weights.server import Server
from megatron_rl.weights.transports.http import encode


def check_adapter(config: Any, server: Server) -> None:
    if config is None:
        raise InputError("adapter_only=True needs an adapter, but the worker's config has no lora.")
    for option in ("target_parameters", "rank_pattern", "alpha_pattern", "use_rslora"):
        if getattr(config, option):
            what = "adapts routed experts" if option == "target_parameters" else f"has {option}"
            raise InputError(f"SGLang cannot load an adapter that {what}. Leave out adapter_only, to send it merged.")
    if not server.facts["enable_lora"]:
        raise InputError(f"adapter_only=True needs {server.url} to be started with --enable-lora.")


def load_adapter(server: Server, name: str, config: Any, factors: Mapping[str, Tensor]) -> None:
    modules = sorted({key.split(".")[-3] for key in factors})  # ...q_proj.lora_A.weight
    options = {"peft_type": "LORA", "r": config.r, "lora_alpha": config.lora_alpha, "target_modules": modules}
    payloads = encode([pickle.dumps(dict(factors))]) * server.ranks
    body = {"lora_name": name, "config_dict": options, "serialized_named_tensors": payloads}
    server.call("/load_lora_adapter_from_tensors", body)


def unload_adapter(server: Server, name: str) -> None:
    server.call("/unload_lora_adapter", {"lora_name": name})
