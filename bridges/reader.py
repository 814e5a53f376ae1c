"""Read slices of the tensors in safetensors and PyTorch files, without loading the rest. No file's code is run."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_rl.bridges.quantized import Scheme, Source
from megatron_rl.errors import InputError


class CheckpointReader:
    """The files are memory-mapped, so only the pages of a requested slice are read. Quantized ones come out in fp32."""

    def __init__(self, files: Sequence[Path], scheme: Scheme | None = None) -> None:
        self._plain: dict[str, Source] = {}
        for file in files:
            try:
                file.open("rb").close()  # safetensors reports every file that it cannot open as missing
            except OSError as error:
                raise InputError(f"{file} cannot be read: {error}") from error
            opened = _open_safetensors(file) if file.suffix == ".safetensors" else _open_pickle(file)
            self._plain |= {name: _InFile(values) for name, values in opened.items()}
        self._quantized = scheme.unpack(self._plain) if scheme else {}

    def tensors(self) -> dict[str, "Stored"]:
        shapes = {name: one.shape for kind in (self._plain, self._quantized) for name, one in kind.items()}
        return {name: Stored(self, name, tuple(map(range, shape))) for name, shape in shapes.items()}

    def is_quantized(self, name: str) -> bool:
        return name in self._quantized

    def read(self, name: str, box: Sequence[range]) -> Tensor:
        if name in self._quantized:
            return self._quantized[name].read(box)
        if self._plain[name].is_fp8:
            raise InputError(f"{name} is FP8, which needs {name}_scale_inv and a quantization_config in config.json.")
        return self._plain[name].read(box)


class _InFile(NamedTuple):
    values: Any  # a tensor or a slice of safetensors, which are indexed alike

    @property
    def shape(self) -> list[int]:
        return list(self.values.shape) if isinstance(self.values, Tensor) else self.values.get_shape()

    @property
    def is_fp8(self) -> bool:
        dtype = self.values.dtype if isinstance(self.values, Tensor) else self.values.get_dtype()
        return str(dtype).startswith(("F8", "torch.float8"))

    def read(self, box: Sequence[range]) -> Tensor:
        return self.values[tuple(slice(axis.start, axis.stop) for axis in box)]


def _open_safetensors(file: Path) -> dict[str, Any]:
    try:
        handle = safe_open(file, framework="pt")
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error}") from error
    except SafetensorError as error:
        raise InputError(f"{file} is damaged or cut short: {error}") from error
    return {name: handle.get_slice(name) for name in handle.keys()}  # noqa: SIM118


def _open_pickle(file: Path) -> dict[str, Tensor]:
    """The format from before torch 1.6 is no zip file. It cannot be mapped, and so is read whole."""
    refusal = f"{file} is damaged, or holds something other than tensors by name. Save a plain state dict there."
    try:
        found = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (OSError, MemoryError) as error:
        raise InputError(f"{file} cannot be read: {error!r}") from error
    except Exception as error:  # a damaged pickle can raise any class, and torch's message advises running its code
        raise InputError(refusal) from error
    if not isinstance(found, dict) or not all(
        isinstance(name, str) and type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta
        for name, tensor in found.items()
    ):
        raise InputError(refusal)
    return {name: tensor.detach() for name, tensor in found.items()}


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

    @property
    def dtype(self) -> torch.dtype:
        """Of what `contiguous` returns."""
        if self.reader.is_quantized(self.name):
            return torch.float32
        return self.reader.read(self.name, [range(0)] * len(self.box)).dtype

    def narrow(self, dim: int, start: int, length: int) -> "Stored":
        at = dim + self.dropped
        return replace(self, box=(*self.box[:at], self.box[at][start : start + length], *self.box[at + 1 :]))

    def row(self, index: int) -> "Stored":
        return replace(self.narrow(0, index, 1), dropped=self.dropped + 1)

    def contiguous(self) -> Tensor:
        return self.reader.read(self.name, self.box).reshape(self.shape)


def is_in_fp32(stored: Mapping[str, Stored], end: str) -> bool:
    """Whether a checkpoint has a tensor in fp32 whose name ends so."""
    return any(tensor.dtype == torch.float32 for name, tensor in stored.items() if name.endswith(end))
