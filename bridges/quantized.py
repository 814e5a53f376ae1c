"""The quantized forms of a checkpoint. Each matrix is dequantized to fp32, and only the slice that is asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from megatron_rl.errors import InputError

FP8_SCALES = "_scale_inv"  # after the name of their matrix
_SUPPORTED = "'fp8' with a weight_block_size, 'mxfp4', and 'compressed-tensors' with symmetric INT4 in groups"
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # a 4-bit float's magnitudes; its top bit is the sign
_MX_GROUP = 32


class Source(Protocol):
    """A tensor that is read a box at a time."""

    @property
    def shape(self) -> list[int]: ...

    @property
    def is_fp8(self) -> bool: ...

    def read(self, box: Sequence[range]) -> Tensor: ...


class Scheme(Protocol):
    def unpack(self, sources: dict[str, Source]) -> dict[str, "Quantized"]:
        """Take the tensors of each quantized matrix out of `sources`, and return the matrices by their plain names."""


class Quantized(Protocol):
    @property
    def shape(self) -> list[int]: ...

    def read(self, box: Sequence[range]) -> Tensor: ...


def read_scheme(config: Mapping[str, Any], where: object) -> Scheme | None:
    """Return how the checkpoint with this config.json is quantized, if it is. Refuse a form that cannot be read."""
    stated = (part.get("quantization_config") for part in (config, config.get("text_config")) if isinstance(part, dict))
    if (options := next((one for one in stated if one is not None), None)) is None:
        return None
    method = options.get("quant_method") if isinstance(options, dict) else None
    fault = f"quantization_config={options!r:.120}"
    if method == "fp8" and len(options.get("weight_block_size") or ()) == 2:
        return BlockFP8(tuple(options["weight_block_size"]))
    if method == "mxfp4":
        return MXFP4()
    if method == "compressed-tensors":
        groups = list((options.get("config_groups") or {}).values())
        if not (faults := _int4_faults(options, groups)):
            return PackedINT4(groups[0]["weights"]["group_size"])
        fault = f"a quantization_config with {', '.join(faults)}"
    raise InputError(
        f"In the config.json of {where}: {fault} is not supported (supported: quant_method {_SUPPORTED}). "
        "Start from an unquantized copy."
    )


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config.json for the dequantized weights."""
    kept = {key: value for key, value in config.items() if key != "quantization_config"}
    return {key: without_quantization(value) if isinstance(value, dict) else value for key, value in kept.items()}


@dataclass(frozen=True)
class BlockFP8:
    """A matrix in FP8, and under `_scale_inv` a factor for each block. Stacked experts each have their own."""

    block: tuple[int, ...]

    def unpack(self, sources: dict[str, Source]) -> dict[str, Quantized]:
        names = [name for name in sources if name.endswith(FP8_SCALES)]
        scales = {name.removesuffix(FP8_SCALES): sources.pop(name) for name in names}
        scaled = [name for name in scales if name in sources and sources[name].is_fp8]
        return {name: _FP8Matrix(name, sources.pop(name), scales[name], self.block) for name in scaled}


@dataclass(frozen=True)
class _FP8Matrix:
    name: str
    values: Source
    scales: Source
    block: tuple[int, ...]

    @property
    def shape(self) -> list[int]:
        return self.values.shape

    def read(self, box: Sequence[range]) -> Tensor:
        shape, found = self.shape, self.scales.shape
        blocks = [-(-size // edge) for size, edge in zip(shape[-2:], self.block, strict=False)]
        if found != [*shape[:-2], *blocks] or len(shape) < 2:
            raise InputError(f"{self.name}_scale_inv has shape {found}, for {shape} in blocks of {list(self.block)}.")
        scales = self.scales.read([*box[:-2], *map(range, blocks)])
        scales = _powers_of_two(scales) if scales.dtype == torch.uint8 else scales.float()
        rows, columns = (_groups(axis, edge) for axis, edge in zip(box[-2:], self.block, strict=True))
        return self.values.read(box).float().mul_(scales[..., rows, :][..., columns])


class MXFP4:
    """gpt-oss's experts: `_blocks` of 32 inputs in 4-bit floats, and under `_scales` a power of two for each block."""

    def unpack(self, sources: dict[str, Source]) -> dict[str, Quantized]:
        names = [name.removesuffix("_blocks") for name in sources if name.endswith("_blocks")]
        return {name: _MXFP4Experts(name, *_take(sources, name, "_blocks", "_scales")) for name in names}


@dataclass(frozen=True)
class _MXFP4Experts:
    name: str
    blocks: Source  # [experts, outputs, groups, 16]
    scales: Source

    def __post_init__(self) -> None:
        if len(self.scales.shape) != 3 or self.blocks.shape != [*self.scales.shape, _MX_GROUP // 2]:
            raise InputError(
                f"{self.name}_blocks and _scales have shapes {self.blocks.shape} and {self.scales.shape}, "
                "but MXFP4 has [experts, outputs, groups, 16] and [experts, outputs, groups]."
            )

    @property
    def shape(self) -> list[int]:
        """Unquantized, gpt-oss has its inputs first."""
        experts, outputs, groups = self.scales.shape
        return [experts, groups * _MX_GROUP, outputs]

    def read(self, box: Sequence[range]) -> Tensor:
        experts, inputs, outputs = box
        groups, within = _covering(inputs, _MX_GROUP)
        blocks = self.blocks.read([experts, outputs, groups, range(_MX_GROUP // 2)])
        scales = self.scales.read([experts, outputs, groups])
        _check_dtype(f"{self.name}_blocks", blocks, torch.uint8)
        _check_dtype(f"{self.name}_scales", scales, torch.uint8)
        values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32)[_nibbles(blocks).int()]
        return values.mul_(_powers_of_two(scales)[..., None]).flatten(2)[..., within].mT.contiguous()


@dataclass(frozen=True)
class PackedINT4:
    """compressed-tensors' form: eight weights in each int32 of `_packed`, and in `_scale` a factor for each group."""

    group: int

    def unpack(self, sources: dict[str, Source]) -> dict[str, Quantized]:
        names = [name.removesuffix("_packed") for name in sources if name.endswith(".weight_packed")]
        parts = {name: _take(sources, name, "_packed", "_scale", "_shape") for name in names}
        return {name: _INT4Matrix(name, self.group, *own) for name, own in parts.items()}


@dataclass(frozen=True)
class _INT4Matrix:
    name: str
    group: int
    packed: Source
    scales: Source
    stated_shape: Source

    @property
    def shape(self) -> list[int]:
        """From the files' headers, since each rank would otherwise read a page for every expert of the model."""
        return [*self.scales.shape[:-1], *(groups * self.group for groups in self.scales.shape[-1:])]

    def read(self, box: Sequence[range]) -> Tensor:
        shape, stated = self.shape, self.stated_shape.read(list(map(range, self.stated_shape.shape))).tolist()
        if stated != shape or self.packed.shape != [*shape[:-1], -(-shape[-1] // 8)]:
            raise InputError(
                f"{self.name}_packed and _scale have shapes {self.packed.shape} and {self.scales.shape}, "
                f"which do not fit {stated} in groups of {self.group}."
            )
        words, within = _covering(box[-1], 8)
        packed = self.packed.read([*box[:-1], words])
        _check_dtype(f"{self.name}_packed", packed, torch.int32)
        steps = _nibbles(packed.contiguous()[..., None].view(torch.uint8).flatten(-2))[..., within].to(torch.int8) - 8
        scales = self.scales.read([*box[:-1], range(self.scales.shape[-1])])[..., _groups(box[-1], self.group)]
        return (steps * scales).float()  # the format rounds the product to the dtype of the scales


def _int4_faults(options: Mapping[str, Any], groups: Sequence[Any]) -> list[str]:
    if not groups or not all(isinstance(group, dict) and isinstance(group.get("weights"), dict) for group in groups):
        return ["no weights in its config_groups"]
    size = groups[0]["weights"].get("group_size")
    implemented: dict[str, tuple[Any, ...]] = {
        "format": ("pack-quantized",),
        "type": (None, "int"),
        "num_bits": (4,),
        "symmetric": (None, True),
        "strategy": (None, "group"),
        "group_size": (size,) if isinstance(size, int) and size > 0 else (),
        "actorder": (None, False, "weight", "static"),  # the others shuffle the columns among the groups
        "transform_config": (None, {}),
        "sparsity_config": (None, {}),
    }
    merged = [{**options, **one["weights"], "format": one.get("format") or options.get("format")} for one in groups]
    faults = (
        f"{key}={one.get(key)!r:.60}" for one in merged for key in implemented if one.get(key) not in implemented[key]
    )
    return list(dict.fromkeys(faults))


def _take(sources: dict[str, Source], name: str, *ends: str) -> list[Source]:
    if missing := [name + end for end in ends if name + end not in sources]:
        raise InputError(f"The checkpoint has {name}{ends[0]}, but lacks {' and '.join(missing)}.")
    if name in sources:
        raise InputError(f"The checkpoint holds {name} twice, once plain and once in {name}{ends[0]}.")
    return [sources.pop(name + end) for end in ends]


def _check_dtype(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.dtype != dtype:
        raise InputError(f"{name} has dtype {tensor.dtype}, but its quantization_config implies {dtype}.")


def _covering(axis: range, size: int) -> tuple[range, slice]:
    """Return the groups of `size` entries that `axis` touches, and where it lies within them."""
    first = axis.start % size
    return range(axis.start // size, -(-axis.stop // size)), slice(first, first + len(axis))


def _groups(axis: range, size: int) -> Tensor:
    return torch.arange(axis.start, axis.stop) // size


def _nibbles(packed: Tensor) -> Tensor:
    """Split each byte in two, the low half first."""
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def _powers_of_two(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()
