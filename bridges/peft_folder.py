"""Read the two files of a saved adapter, as peft does."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from megatron_rl.bridges.checkpoint import locate
from megatron_rl.errors import InputError
from megatron_rl.lora_config import lora_arguments

CONFIG_FILE, WEIGHTS_FILE, _PICKLE_FILE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
# The saved factors replace what these made. PiSSA, OLoRA and the like also change the base, at every load.
_SPENT_INITS = ("gaussian", "eva", "orthogonal", "nora", "lora_ga")
MERGE_INSTEAD = "Merge the adapter with peft's merge_and_unload, and start from that model."


def find_adapter(name: str) -> Path:
    """Return the folder of a path or a hub name. The pickle is downloaded only if there is no other form."""
    try:
        folder = locate(name, [CONFIG_FILE, WEIGHTS_FILE])
        return folder if (folder / WEIGHTS_FILE).exists() else locate(name, [CONFIG_FILE, _PICKLE_FILE])
    except InputError as error:
        raise InputError(
            f"lora={name!r} is neither a folder with a readable {CONFIG_FILE} nor an adapter that the hub supplies. "
            f"{error.__cause__ or ''}".strip()
        ) from error


def read_arguments(folder: Path) -> dict[str, Any]:
    """Keys that the installed peft does not know are ignored. Older releases and other tools write such keys."""
    from peft import LoraConfig

    try:
        saved = json.loads((folder / CONFIG_FILE).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"lora={str(folder)!r} is not a folder with a readable {CONFIG_FILE}: {error}") from error
    if not isinstance(saved, dict) or saved.get("peft_type") != "LORA":
        raise InputError(f"{folder / CONFIG_FILE} does not have peft_type 'LORA'.")
    arguments = {field.name: saved[field.name] for field in dataclasses.fields(LoraConfig) if field.name in saved}
    if str(init := arguments.get("init_lora_weights", True)).lower() in _SPENT_INITS or not init:
        arguments["init_lora_weights"] = bool(init)
    return lora_arguments(arguments | {"lora_dropout": 0.0}, MERGE_INSTEAD)  # dropout changes no weight's meaning


def weights_file(folder: Path) -> Path:
    file = next((folder / name for name in (WEIGHTS_FILE, _PICKLE_FILE) if (folder / name).exists()), None)
    if file is None:
        raise InputError(f"{folder} has no {WEIGHTS_FILE} or {_PICKLE_FILE}.")
    return file


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """A file made from `state_dict()` has the adapter's name in the keys of the factors, and peft loads it too."""
    file = weights_file(folder)
    try:
        file.open("rb").close()  # safetensors reports every file that it cannot open as missing
        saved = load_file(file) if file.name == WEIGHTS_FILE else torch.load(file, "cpu", weights_only=True)
        return {re.sub(r"(\.lora_\w+)\.default\b", r"\1", key): tensor.detach() for key, tensor in saved.items()}
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{file} cannot be read as named tensors: {error}") from error
