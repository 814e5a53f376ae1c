"""Find a Hugging Face checkpoint, and the weight files in it that transformers would load."""

import glob
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_rl.bridges.inputs import Inputs
from megatron_rl.bridges.quantized import Scheme, read_scheme
from megatron_rl.bridges.reader import CheckpointReader, Stored
from megatron_rl.errors import InputError
from megatron_rl.progress import doing

INDEX_FILE = "model.safetensors.index.json"
WEIGHT_FILES = ("model*.safetensors", INDEX_FILE)
ADAPTER_CONFIG = "adapter_config.json"
_PREFERRED = ("model.safetensors", INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")  # as transformers


def is_hub_name(path: str) -> bool:
    """Whether it has the form of one."""
    return bool(path) and not path.startswith(("/", ".", "~")) and path.count("/") <= 1


def locate(path: str | os.PathLike[str], patterns: Sequence[str]) -> Path:
    """Return the model's folder. For a hub name, first download the files that match `patterns`."""
    from huggingface_hub import hf_hub_download, snapshot_download

    path = os.fspath(path)
    folder = Path(os.path.expanduser(path))
    try:
        if folder.is_dir():
            return folder.absolute()
    except OSError as error:
        raise InputError(f"The model path {path!r} cannot be read: {error.strerror}.") from error
    if folder.exists() or not is_hub_name(path):
        raise InputError(f"The model path {path!r} is not a folder. Give the folder of config.json, or a hub name.")
    try:
        if len(patterns) == 1:  # spares a listing of the repository
            return Path(hf_hub_download(path, patterns[0])).parent
        return Path(snapshot_download(path, allow_patterns=list(patterns)))
    except Exception as error:
        raise InputError(f"The model {path!r} is not a folder, and the hub did not supply it: {error}") from error


def read_json(file: Path) -> dict[str, Any]:
    try:
        found = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"The model in {file.parent} has no readable {file.name}: {error}") from error
    if not isinstance(found, dict):
        raise InputError(f"{file} must hold a JSON object.")
    return found


def quantization(folder: Path) -> Scheme | None:
    """Return how a checkpoint is quantized, and None for one that is not."""
    return read_scheme(read_json(folder / "config.json"), folder)


def weight_files(path: str, folder: Path) -> list[Path]:
    """Many repositories hold their weights in several forms, so only the one that is used is downloaded."""

    def fetch(names: Sequence[str]) -> list[Path]:
        if not all((folder / name).is_file() for name in names):
            locate(path, ["config.json", *map(glob.escape, names)])
        return [folder / name for name in names]

    named = read_json(folder / "config.json").get("transformers_weights")
    if named is not None and not (
        str(named).endswith((".safetensors", ".safetensors.index.json"))
        and Path(os.path.normpath(folder / named)).is_relative_to(os.path.normpath(folder))
    ):
        raise InputError(f"transformers_weights={named!r} must name a safetensors file or index inside {folder}.")
    choices = _PREFERRED if named is None else [named]
    for name in choices:
        file = folder / name if name in _PREFERRED[:2] else fetch([name])[0]  # those two came with the folder
        if not file.is_file():
            continue
        if file.suffix != ".json":
            return [file]
        shards = read_json(file).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
            raise InputError(f"{file} has no weight_map from tensors to files.")
        return fetch(sorted(set(shards.values())))
    raise InputError(f"{path} has no {' or '.join(choices)}.")


def download_model(path: str) -> None:
    """Put a hub name's weights into the cache, where every process that shares the cache then finds them."""
    if is_hub_name(path) and not os.path.isdir(path):
        with doing(f"Downloading {path}"):
            weight_files(path, locate(path, ["config.json", ADAPTER_CONFIG, *WEIGHT_FILES]))


class HFCheckpoint:
    """Attributes:
    name: Its hub name, or else its folder, for a reader who has another home or working folder.
    files: Those that hold its weights.
    scheme: How they are quantized, if they are.
    inputs: Its folder, and those of the adapter and the teachers that a worker loads beside it.
    """

    def __init__(self, path: str) -> None:
        self.folder = locate(path, ["config.json", ADAPTER_CONFIG, *WEIGHT_FILES])
        self.name = str(self.folder) if os.path.isdir(os.path.expanduser(path)) else path
        self.files, self.inputs = weight_files(path, self.folder), Inputs()
        self.inputs.add(self.folder, "the starting weights, which serve as the reference", self.files)
        self._stamp, self.scheme = self._current_stamp(), quantization(self.folder)

    def open(self) -> dict[str, Stored]:
        """Return the tensors under the names that the files have for them."""
        if self._current_stamp() != self._stamp:
            raise InputError(f"The weights in {self.folder} have changed since the worker started from them.")
        return CheckpointReader(self.files, self.scheme).tensors()

    def refuse_other_adapter(self, lora: object) -> None:
        """transformers applies an adapter that lies beside a folder's weights, so they alone are another model."""
        is_here = isinstance(lora, str) and os.path.isdir(lora) and self.folder.samefile(lora)
        if (self.folder / ADAPTER_CONFIG).is_file() and not (is_here or lora == self.name):
            raise InputError(
                f"{self.name} holds an adapter beside its weights, which transformers would apply. "
                f"Give it as lora too, or load the weights from a folder without {ADAPTER_CONFIG}."
            )

    def _current_stamp(self) -> list[tuple[int, int]]:
        try:
            return [(file.stat().st_size, file.stat().st_mtime_ns) for file in self.files]
        except OSError as error:
            raise InputError(f"A weight file of {self.folder} cannot be read: {error}") from error
