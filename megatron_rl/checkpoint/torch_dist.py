"""Write and read boxes in Megatron's `torch_dist` format. Each rank writes one file.

`dist_checkpointing.save` is not called: it starts helper processes that outlive it, and an error on one rank can leave
the others waiting. Nor is `load`, which unpickles whatever the folder holds. torch's writer and reader, on which both
are built, get Megatron's description of the tensors directly.
"""

import io
import pickle
import warnings
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import mcore_to_pyt_state_dict
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from megatron_rl.checkpoint.boxes import Box
from megatron_rl.checkpoint.stamps import StampedStream, Stamps, stamped_file, write_file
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


def _append(stream: StampedStream, chunk: torch.Tensor) -> None:
    data = chunk.detach().cpu()
    if data.untyped_storage().nbytes() != data.nbytes:  # torch.save writes all of a view's storage
        data = data.clone()
    torch.save(data, cast(IO[bytes], stream))


class _Writer(dcp.FileSystemWriter):
    """Writes the bytes that torch's would. That one keeps a host copy of every chunk until its file is closed."""

    def __init__(self, folder: Path, boxes: list[Box]) -> None:
        super().__init__(folder)
        self.unwritten = {(box.key, box.offset): box.data for box in boxes}
        self.stamps: Stamps = {}

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        name, results = f"__{dist.get_rank()}_0.distcp", []
        total = sum(data.nbytes for data in self.unwritten.values())
        with (
            stamped_file(Path(self.path, name)) as stream,
            counting("of one rank's checkpoint written", lambda: min(stream.size, total), total, in_bytes=True),
        ):
            for item in plan.items:
                start = stream.size
                _append(stream, self.unwritten.pop((item.index.fqn, tuple(item.index.offset or ()))))
                stream.check()
                length = stream.size - start
                results.append(WriteResult(item.index, length, _StorageInfo(name, start, length)))
        self.stamps[name] = stream.stamp
        written: Future[list[WriteResult]] = Future()
        written.set_result(results)
        return written

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        """Pickle five properties of each tensor. torch 2.15 adds a sixth, the strides, which torch 2.13 cannot read."""
        for tensor in metadata.state_dict_metadata.values():
            if isinstance(tensor, dcp.TensorStorageMetadata):
                state = tensor.properties.__getstate__()[:5]
                vars(tensor.properties)["__getstate__"] = partial(tuple, state)
        metadata.version = _METADATA_VERSION
        metadata.storage_data = {result.index: result.storage_data for theirs in results for result in theirs}
        content = pickle.dumps(metadata)
        # A torch that writes what we would refuse to read must fail now, and not at a resume.
        _MetadataUnpickler(io.BytesIO(content)).load()
        self.stamps[".metadata"] = write_file(Path(self.path, ".metadata"), content)


def write_tensors(folder: Path, boxes: list[Box], group: dist.ProcessGroup) -> Stamps:
    """A collective, which fails on all ranks or none. It empties `boxes`, and lets go of each once it is written."""
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    shapes = _state_dict(box._replace(data=box.data.to("meta")) for box in boxes)
    writer = _Writer(folder, boxes)
    boxes.clear()
    try:
        dcp.save(shapes, storage_writer=writer, planner=planner, process_group=group)
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        # torch also wraps an interrupt, which must not pass for a fault of the disk.
        raise (OSError(f"rank {rank}: {cause!r}") if isinstance(cause, Exception) else cause) from None
    finally:
        writer.unwritten.clear()
    return writer.stamps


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
                dcp.load(_state_dict(boxes), storage_reader=self, planner=planner, no_dist=True)
        except dcp.CheckpointException as error:  # not an Exception, so the other ranks would not be told
            raise error.failures[0][0] from None
