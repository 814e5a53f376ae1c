"""Read the two files of a saved adapter, as peft does."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.lora_config import lora_arguments

CONFIG_FILE, WEIGHTS_FILE, _PICKLE_FILE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
# The saved factors replace what these made. PiSSA, OLoRA and the like also change the base, at every load.
_SPENT_INITS = ("gaussian", "eva", "orthogonal", "nora", "lora_ga")
MERGE_INSTEAD = "Merge the adapter with peft's merge_and_unload, and start from that model."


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


def read_tensors(folder: Path) -> dict[str, Tensor]:
    file = next((folder / name for name in (WEIGHTS_FILE, _PICKLE_FILE) if (folder / name).exists()), None)
    if file is None:
        raise InputError(f"{folder} has no {WEIGHTS_FILE} or {_PICKLE_FILE}.")
    try:
        file.open("rb").close()  # safetensors reports every file that it cannot open as missing
        saved = load_file(file) if file.name == WEIGHTS_FILE else torch.load(file, "cpu", weights_only=True)
        return {key: tensor.detach() for key, tensor in saved.items()}
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{file} cannot be read as named tensors: {error}") from error
