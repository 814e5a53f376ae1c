"""Write and read boxes in Megatron's `torch_dist` format. Each rank writes one file.

`dist_checkpointing.save` is not called: it starts helper processes that outlive it, and an error on one rank can leave
the others waiting. Nor is torch's `save`, on which it is built. That keeps a host copy of every chunk until its file is
closed, and spends long on its messages with the GIL, which stops training. Megatron's `load` unpickles whatever the
folder holds, so torch's reader gets Megatron's description of the tensors directly.
"""

import io
import pickle
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, cast

import torch
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import mcore_to_pyt_state_dict
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from megatron_rl.checkpoint.boxes import Box
from megatron_rl.checkpoint.stamps import Stamp, StampedStream, stamped_file
from megatron_rl.errors import InputError
from megatron_rl.progress import counting

_METADATA_VERSION = "1.0.0"
_METADATA_CLASSES = {
    "torch": {"Size", "bfloat16", "float32", "int64"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
}


def small_files(state: dict[str, Any]) -> dict[str, bytes]:
    """Return the files that Megatron expects beside the tensors. `state`, with the user's, is its common state."""
    common = io.BytesIO()
    try:
        torch.save(state, common)
        torch.load(io.BytesIO(common.getvalue()), map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(
            "user_state may hold only tensors, numbers, strings, None, and lists, tuples and dicts of them, so that "
            "loading it runs no code. Convert NumPy values and your own objects first."
        ) from error
    return {"common.pt": common.getvalue(), "metadata.json": b'{"sharded_backend": "torch_dist"}\n'}


def read_common(folder: Path) -> dict[str, Any]:
    content = io.BytesIO((folder / "common.pt").read_bytes())  # torch would disguise a read error
    try:
        return torch.load(content, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(f"{folder / 'common.pt'} holds objects that cannot be loaded without running code.") from error


def _state_dict(boxes: Iterable[Box]) -> dict[str, Any]:
    tensors = defaultdict(list)
    for key, whole, offset, data in boxes:
        tensors[key].append(ShardedTensor(key, data, data.dtype, tuple(data.shape), whole, offset, None))
    return mcore_to_pyt_state_dict(tensors)


# A chunk in its file: its key, whole shape, offset, shape and dtype, and its first byte and length. Every rank's go to
# rank 0, and plain tuples are many times faster to pickle than torch's classes.
Stored = tuple[str, tuple[int, ...], tuple[int, ...], tuple[int, ...], torch.dtype, int, int]


def chunks_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def write_chunks(file: Path, boxes: list[Box]) -> tuple[Stamp, list[Stored]]:
    """Write the boxes in order. Each leaves the list as it is written."""
    stored, total = [], sum(box.data.nbytes for box in boxes)
    boxes.reverse()
    with (
        stamped_file(file) as stream,
        counting("of one rank's checkpoint written", lambda: min(stream.size, total), total, in_bytes=True),
    ):
        while boxes:
            stored.append(_append(stream, boxes.pop()))
            stream.check()
    return stream.stamp, stored


def _append(stream: StampedStream, box: Box) -> Stored:
    start, data = stream.size, box.data.detach().cpu()
    if data.untyped_storage().nbytes() != data.nbytes:  # torch.save writes all of a view's storage
        data = data.clone()
    torch.save(data, cast(IO[bytes], stream))
    return box.key, box.whole, box.offset, tuple(data.shape), data.dtype, start, stream.size - start


def index_of(stored: Sequence[Sequence[Stored]]) -> bytes:
    """Return `.metadata` for every rank's chunks. torch's planner refuses chunks that overlap or leave a gap."""
    properties, places, plans = cache(TensorProperties), {}, []
    for rank, theirs in enumerate(stored):
        items, file = [], chunks_file(rank)
        for key, whole, offset, shape, dtype, start, length in theirs:
            chunk = dcp.ChunkStorageMetadata(torch.Size(offset), torch.Size(shape))
            index, data = MetadataIndex(key, offset), TensorWriteData(chunk, properties(dtype), torch.Size(whole))
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
            places[index] = _StorageInfo(file, start, length)
        plans.append(dcp.SavePlan(items))
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    _, metadata = planner.create_global_plan(plans)
    metadata.storage_data, metadata.version = places, _METADATA_VERSION
    # Pickle five properties of each tensor. torch 2.15 adds a sixth, the strides, which torch 2.13 cannot read.
    for tensor in metadata.state_dict_metadata.values():
        if isinstance(tensor, dcp.TensorStorageMetadata):
            vars(tensor.properties)["__getstate__"] = partial(tuple, tensor.properties.__getstate__()[:5])
    content = pickle.dumps(metadata)
    # A torch that writes what we would refuse to read must fail now, and not at a resume.
    _MetadataUnpickler(io.BytesIO(content)).load()
    return content


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise InputError(f"The checkpoint's .metadata names {module}.{name}, which has no place there.")
        return super().find_class(module, name)


class TensorReader(dcp.FileSystemReader):
    """Reads only what overlaps this rank's boxes, and starts no collective."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with (folder / ".metadata").open("rb") as file:
            self._metadata: dcp.Metadata = _MetadataUnpickler(file).load()

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata

    def check(self, boxes: Iterable[Box]) -> None:
        for key, whole, _, _ in boxes:
            found = self._metadata.state_dict_metadata.get(key)
            size = tuple(found.size) if isinstance(found, dcp.TensorStorageMetadata) else None
            if size != whole:
                raise InputError(f"In {self.path}, {key} has shape {size}, but this worker's has {whole}.")

    def fill(self, boxes: Iterable[Box]) -> None:
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                dcp.load(_state_dict(map(self._unrounded, boxes)), storage_reader=self, planner=planner, no_dist=True)
        except dcp.CheckpointException as error:  # not an Exception, so the other ranks would not be told
            raise error.failures[0][0] from None

    def _unrounded(self, box: Box) -> Box:
        """A weight in fp32 is its own master. If it was saved in bf16, the master of that time has all of its bits."""
        saved: dict[str, Any] = self._metadata.state_dict_metadata
        kind, _, name = box.key.partition("/")
        was_rounded = kind == "weights" and saved[box.key].properties.dtype != box.data.dtype == torch.float32
        return box._replace(key=f"master/{name}") if was_rounded and f"master/{name}" in saved else box
