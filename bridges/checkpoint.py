"""Find a Hugging Face checkpoint, and read slices of its tensors without loading the rest."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_rl.bridges.inputs import Inputs
from megatron_rl.errors import InputError

INDEX_FILE = "model.safetensors.index.json"
WEIGHT_FILES = ("model*.safetensors", INDEX_FILE)
# What travels with the weights, so that a saved model loads and generates as the original did.
COMPANION_FILES = (
    "added_tokens.json",
    "chat_template.*",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer*",
    "vocab.*",
)
_SCALE = "_scale_inv"  # ends the name of an FP8 matrix's factors, one for each block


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
    if folder.exists() or path.startswith(("/", ".", "~")) or path.count("/") > 1:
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


def fp8_block(folder: Path) -> list[int] | None:
    """Return the block size of a block-FP8 checkpoint, and None for one that is not quantized."""
    options = read_json(folder / "config.json").get("quantization_config")
    if options is None:
        return None
    if options.get("quant_method") != "fp8" or len(options.get("weight_block_size") or ()) != 2:
        raise InputError(
            f"In the config.json of {folder}: quantization_config={options!r:.120} is not supported "
            "(supported: quant_method 'fp8' with a weight_block_size)."
        )
    return options["weight_block_size"]


class Checkpoint:
    """Attributes:
    name: Its hub name, or else its folder, for a reader who has another home or working folder.
    inputs: Its folder, and those of the adapter and the teachers that a worker loads beside it.
    """

    def __init__(self, path: str) -> None:
        self.folder = locate(path, ["config.json", *WEIGHT_FILES, *COMPANION_FILES])
        self.name = str(self.folder) if os.path.isdir(os.path.expanduser(path)) else path
        self.inputs = Inputs()
        self.inputs.add(self.folder, "the starting weights, which serve as the reference")
        if (self.folder / "model.safetensors").is_file():  # transformers, too, prefers it to an index
            self._files = [self.folder / "model.safetensors"]
        elif (self.folder / INDEX_FILE).is_file():
            if not isinstance(shards := read_json(self.folder / INDEX_FILE).get("weight_map"), dict):
                raise InputError(f"{self.folder / INDEX_FILE} has no weight_map.")
            self._files = [self.folder / name for name in sorted(set(shards.values()))]
        else:
            raise InputError(f"{path} has no model.safetensors or {INDEX_FILE}. Save the model as safetensors.")
        self._stamp, self.fp8_block = self._current_stamp(), fp8_block(self.folder)

    def open(self) -> "CheckpointReader":
        if self._current_stamp() != self._stamp:
            raise InputError(f"The weights in {self.folder} have changed since the worker started from them.")
        return CheckpointReader(self._files, self.fp8_block)

    def _current_stamp(self) -> list[tuple[int, int]]:
        try:
            return [(file.stat().st_size, file.stat().st_mtime_ns) for file in self._files]
        except OSError as error:
            raise InputError(f"A weight file of {self.folder} cannot be read: {error}") from error


class CheckpointReader:
    """The files are memory-mapped, so only the pages of a requested slice are read. FP8 tensors come out in fp32."""

    def __init__(self, files: Sequence[Path], block: list[int] | None = None) -> None:
        self.tensors: dict[str, Any] = {}
        for file in files:
            try:
                file.open("rb").close()  # safetensors reports every file that it cannot open as missing
                handle = safe_open(file, framework="pt")
            except OSError as error:
                raise InputError(f"{file} cannot be read: {error}") from error
            except SafetensorError as error:
                raise InputError(f"{file} is damaged or cut short: {error}") from error
            self.tensors.update(dict.fromkeys(handle.keys(), handle))
        self._block = block or []
        self._scales = {name: self.tensors.pop(name) for name in list(self.tensors) if block and name.endswith(_SCALE)}

    def stored(self, name: str) -> "Stored":
        return Stored(self, name, tuple(map(range, self.tensors[name].get_slice(name).get_shape())))

    def is_fp8(self, name: str) -> bool:
        return self.tensors[name].get_slice(name).get_dtype().startswith("F8")

    def read(self, name: str, box: Sequence[range] | None = None) -> Tensor:
        box = self.stored(name).box if box is None else box
        values = self.tensors[name].get_slice(name)[tuple(slice(axis.start, axis.stop) for axis in box)]
        if not self.is_fp8(name):
            return values
        shape, scale_name = self.stored(name).shape, name + _SCALE
        if scale_name not in self._scales:
            raise InputError(f"{name} is FP8, which needs {scale_name} and a quantization_config in config.json.")
        scales = self._scales[scale_name].get_tensor(scale_name).float()
        if len(shape) != 2 or list(scales.shape) != [
            -(-size // edge) for size, edge in zip(shape, self._block, strict=True)
        ]:
            raise InputError(f"{scale_name} has shape {list(scales.shape)}, for {shape} in blocks of {self._block}.")
        rows, columns = (
            torch.arange(axis.start, axis.stop) // edge for axis, edge in zip(box, self._block, strict=True)
        )
        return values.float().mul_(scales[rows][:, columns])


@dataclass(frozen=True)
class Stored:
    """A box in a checkpoint's tensor, with a few of a tensor's methods. Nothing is read before `contiguous`."""

    reader: CheckpointReader
    name: str
    box: tuple[range, ...]
    dropped: int = 0  # leading axes

    @property
    def shape(self) -> list[int]:
        return [len(axis) for axis in self.box[self.dropped :]]

    def narrow(self, dim: int, start: int, length: int) -> "Stored":
        at = dim + self.dropped
        return replace(self, box=(*self.box[:at], self.box[at][start : start + length], *self.box[at + 1 :]))

    def row(self, index: int) -> "Stored":
        return replace(self.narrow(0, index, 1), dropped=self.dropped + 1)

    def contiguous(self) -> Tensor:
        return self.reader.read(self.name, self.box).reshape(self.shape)
