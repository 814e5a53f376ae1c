"""Ask peft which matrices a LoRA config adapts, at what rank and scale, so that its options mean what they do there.

peft runs on a transformers model that has shapes and no weights. It treats a layer's experts as one target, and their
gate and up projections as one matrix.
"""

import copy
import json
import os
import re
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from megatron_rl.bridges.family import Family
from megatron_rl.errors import InputError
from megatron_rl.lora_config import lora_arguments

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_ROUTER = re.compile(r"(^|\.)(gate|router|router\.layer|shared_expert_gate)(\.weight)?$")
_EXPERTS = ("experts.gate_up_proj", "experts.down_proj")


@dataclass(frozen=True)
class Target:
    """Attributes:
    key: What the names of its two factors start with, in an adapter's file.
    experts: How many share those two tensors, or 0. Their rows are consecutive in A, and their columns take turns in B.
    """

    key: str
    rank: int
    scale: float
    inputs: int
    outputs: int
    experts: int

    def shapes(self) -> dict[str, list[int]]:
        width = self.rank * max(self.experts, 1)
        return {f"{self.key}.lora_A.weight": [width, self.inputs], f"{self.key}.lora_B.weight": [self.outputs, width]}


def expert_target(layer: str, fused_name: str) -> str:
    return f"layer {layer}'s experts.{fused_name}"


class PeftTargets:
    """Attributes:
    targets: By the checkpoint's name of the matrix, or by `expert_target`.
    config: The `LoraConfig` to save, with which peft finds the same targets.
    folder: Where the saved adapter is, if there is one.
    """

    def __init__(self, lora: dict[str, Any] | str, family: Family) -> None:
        from peft import LoraConfig

        self.folder: Path | None = None
        if isinstance(lora, str):
            self.folder = Path(os.path.expanduser(lora)).absolute()
            arguments = _read_arguments(self.folder)
        else:
            arguments = lora
        self._model = _adapted(family, LoraConfig(**arguments))
        self.config = self._model.peft_config["default"]
        if arguments.get("target_modules") == "all-linear":
            for names in (self.config.target_modules, self.config.target_parameters or set()):
                names.difference_update([name for name in names if _ROUTER.search(name)])
            if family.experts:  # peft finds them by itself in all families but Granite
                self.config.target_parameters = self.config.target_parameters or set(_EXPERTS)
            self._model = _adapted(family, self.config)
        elif self.folder is None:
            self._refuse_unmatched(arguments)
        self.targets = dict(_targets(self._model))
        if routers := list(filter(_ROUTER.search, self.targets)):
            raise InputError(f"LoRA on routers is not supported, but {routers[0]} is a target.")

    def _refuse_unmatched(self, arguments: dict[str, Any]) -> None:
        """peft ignores a listed name that matches nothing, so long as another one matches."""
        named = (*self._model.named_modules(), *self._model.named_parameters())
        paths = [path.replace(".base_layer", "") for path, _ in named]
        for option in ("target_modules", "target_parameters"):
            kept = getattr(self.config, option) or ()  # peft has replaced the names of unfused experts
            for name in arguments[option] if isinstance(arguments.get(option), list) else ():
                if name in kept and not any(path.endswith(f".{name}") for path in paths):
                    raise InputError(f"lora.{option} has {name!r}, which matches nothing in this model. Remove it.")

    def load(self) -> dict[str, Tensor] | None:
        """Return the saved factors, if the adapter came from a folder."""
        from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

        if self.folder is None:
            return None
        file = self.folder / WEIGHTS_FILE
        try:
            file.open("rb").close()  # safetensors reports every file that it cannot open as missing
            saved = load_file(file)
        except (OSError, SafetensorError) as error:
            raise InputError(f"{file} cannot be read: {error}") from error
        expected = {key: shape for target in self.targets.values() for key, shape in target.shapes().items()}
        if saved.keys() != expected.keys():  # before transformers 5, each expert had factors of its own
            saved = convert_peft_adapter_state_dict_for_transformers(self._model, self.config, saved)
        found = {key: list(tensor.shape) for key, tensor in saved.items()}
        for key in sorted(found.keys() | expected.keys()):
            if found.get(key) != expected.get(key):
                raise InputError(
                    f"In {file}, {key} has shape {found.get(key)}, but the configs imply {expected.get(key)}."
                )
        return saved

    def start(self, target: Target, expert: int | None, saved: dict[str, Tensor] | None) -> tuple[Tensor, Tensor]:
        """Return A and B as saved, or else drawn from peft's distributions, with a seed that no layout changes."""
        rank, at = target.rank, expert or 0
        if saved is not None:
            a, b = (saved[key] for key in target.shapes())
            return a[at * rank : (at + 1) * rank], b[:, at :: max(target.experts, 1)]
        generator = torch.Generator().manual_seed(zlib.crc32(f"{target.key} {at}".encode()))
        a, b = torch.empty(rank, target.inputs), torch.zeros(target.outputs, rank)
        if self.config.init_lora_weights == "gaussian":
            return a.normal_(std=1 / rank, generator=generator), b
        for factor in (a,) if self.config.init_lora_weights else (a, b):
            factor.uniform_(-1, 1, generator=generator).mul_(factor.shape[1] ** -0.5)
        return a, b


def _read_arguments(folder: Path) -> dict[str, Any]:
    try:
        arguments = json.loads((folder / CONFIG_FILE).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"lora={str(folder)!r} is not a folder with a readable {CONFIG_FILE}: {error}") from error
    if not isinstance(arguments, dict) or arguments.get("peft_type") != "LORA":
        raise InputError(f"{folder / CONFIG_FILE} does not have peft_type 'LORA'.")
    return lora_arguments(arguments | {"lora_dropout": 0.0})  # it changes no weight's meaning


def _adapted(family: Family, config: Any) -> Any:
    from peft import get_peft_model
    from transformers import AutoModelForCausalLM

    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return get_peft_model(AutoModelForCausalLM.from_config(copy.deepcopy(family.hf)), copy.deepcopy(config))
        except (ValueError, TypeError, re.error) as error:
            raise InputError(f"peft cannot apply the lora options to this model: {error}") from error


def _targets(model: Any) -> Iterator[tuple[str, Target]]:
    from peft.tuners.lora import LoraLayer, ParamWrapper

    for key, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            name = key.removeprefix("base_model.model.").replace(".base_layer", "")
            leaf = layer.parameter_name if isinstance(layer, ParamWrapper) else "weight"
            experts = re.fullmatch(r"model\.layers\.(\d+)\..+\.experts", name)
            rank, scale, count = layer.r["default"], layer.scaling["default"], layer.num_experts if experts else 0
            target = Target(key, rank, scale, layer.in_features, layer.out_features, count)
            yield expert_target(experts[1], leaf) if experts else f"{name}.{leaf}", target
