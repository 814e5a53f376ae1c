"""Read slices of the tensors in safetensors and PyTorch files, without loading the rest. No file's code is run."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_rl.errors import InputError

_SCALE = "_scale_inv"  # ends the name of an FP8 matrix's factors, one for each block


class CheckpointReader:
    """The files are memory-mapped, so only the pages of a requested slice are read. FP8 tensors come out in fp32."""

    def __init__(self, files: Sequence[Path], block: list[int] | None = None) -> None:
        self._block = block or []
        self._sources: dict[str, Any] = {}  # tensors and safetensors' slices, which are indexed alike
        for file in files:
            try:
                file.open("rb").close()  # safetensors reports every file that it cannot open as missing
            except OSError as error:
                raise InputError(f"{file} cannot be read: {error}") from error
            self._sources |= _open_safetensors(file) if file.suffix == ".safetensors" else _open_pickle(file)

    def tensors(self) -> dict[str, "Stored"]:
        names = (name for name in self._sources if not (self._block and name.endswith(_SCALE)))
        return {name: Stored(self, name, tuple(map(range, self._shape(name)))) for name in names}

    def is_quantized(self, name: str) -> bool:
        source = self._sources[name]
        return str(source.dtype if isinstance(source, Tensor) else source.get_dtype()).startswith(
            ("F8", "torch.float8")
        )

    def read(self, name: str, box: Sequence[range]) -> Tensor:
        slices = tuple(slice(axis.start, axis.stop) for axis in box)
        values = self._sources[name][slices]
        if not self.is_quantized(name):
            return values
        shape, scale_name = self._shape(name), name + _SCALE
        if not self._block or scale_name not in self._sources:
            raise InputError(f"{name} is FP8, which needs {scale_name} and a quantization_config in config.json.")
        blocks = [-(-size // edge) for size, edge in zip(shape[-2:], self._block, strict=False)]
        if (found := self._shape(scale_name)) != [*shape[:-2], *blocks] or len(shape) < 2:
            raise InputError(f"{scale_name} has shape {found}, for {shape} in blocks of {self._block}.")
        scales = self._sources[scale_name][(*slices[:-2], slice(None))].float()  # stacked experts each have their own
        rows, columns = (
            torch.arange(axis.start, axis.stop) // edge for axis, edge in zip(box[-2:], self._block, strict=True)
        )
        return values.float().mul_(scales[..., rows, :][..., columns])

    def _shape(self, name: str) -> list[int]:
        source = self._sources[name]
        return list(source.shape) if isinstance(source, Tensor) else source.get_shape()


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
        return self.reader.read(self.name, [axis[:1] for axis in self.box]).dtype

    def narrow(self, dim: int, start: int, length: int) -> "Stored":
        at = dim + self.dropped
        return replace(self, box=(*self.box[:at], self.box[at][start : start + length], *self.box[at + 1 :]))

    def row(self, index: int) -> "Stored":
        return replace(self.narrow(0, index, 1), dropped=self.dropped + 1)

    def contiguous(self) -> Tensor:
        return self.reader.read(self.name, self.box).reshape(self.shape)
