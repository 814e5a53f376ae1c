"""A LoRA adapter for a server that keeps it apart from the base."""

import pickle
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from torch import Tensor

from megatron_rl.bridges.served_names import adapted_modules, unloadable_target
from megatron_rl.errors import InputError
from megatron_rl.rollout.sglang.server import Refused, Server
from megatron_rl.weights.transports.http import encode

if TYPE_CHECKING:
    from megatron_rl.bridges.peft_targets import PeftTargets


def check_adapter(peft: "PeftTargets | None", server: Server, weights: Collection[str] | None = None) -> None:
    """`weights` are the names of the model's. Without them, every MLP is taken to have a gate."""
    if peft is None:
        raise InputError("adapter_only=True needs an adapter, but the worker's config has no lora.")
    config, targets = peft.config, peft.targets.values()
    faults = {
        "adapts routed experts": any(target.experts for target in targets),
        "adapts a router or a shared expert's gate": any(target.is_gate for target in targets),
        "has rank_pattern, alpha_pattern or use_rslora": any(
            (target.rank, target.scale) != (config.r, config.lora_alpha / config.r) for target in targets
        ),
    }
    if target := unloadable_target(peft.targets, weights):
        faults[f"adapts {target}"] = True
    if what := next(filter(faults.get, faults), None):
        raise InputError(f"SGLang cannot load an adapter that {what}. Leave out adapter_only, to send it merged.")
    if not server.facts["enable_lora"]:
        raise InputError(f"adapter_only=True needs {server.url} to be started with --enable-lora.")


def load_adapter(name: str, peft: "PeftTargets", factors: Mapping[str, Tensor], server: Server) -> int:
    """Return the bytes of the factors."""
    config, modules = peft.config, adapted_modules(factors)
    options = {"peft_type": "LORA", "r": config.r, "lora_alpha": config.lora_alpha, "target_modules": modules}
    payloads = encode([pickle.dumps(dict(factors))]) * server.ranks
    body = {"lora_name": name, "config_dict": options, "serialized_named_tensors": payloads}
    server.call("/load_lora_adapter_from_tensors", body)
    return sum(tensor.nbytes for tensor in factors.values())


def unload_adapters(server: Server, names: Iterable[str]) -> None:
    for name in names:
        with suppress(Refused):  # its load failed, or the server has restarted since
            server.call("/unload_lora_adapter", {"lora_name": name})
