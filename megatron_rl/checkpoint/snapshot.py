"""A save in two halves, and the opening of what was saved. All three are collectives, which fail on all ranks or none.

`snapshot` runs between steps. `write` reads no model, and its messages have a process group to themselves.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from megatron_rl.checkpoint.boxes import Box
from megatron_rl.checkpoint.folder import FACTS, reading, verify_folder, write_folder
from megatron_rl.checkpoint.torch_dist import TensorReader, read_common, small_files, write_tensors
from megatron_rl.ranks import saving_group, together


class Snapshot(NamedTuple):
    """Attributes:
    chunks: Views of the worker's memory, so the worker must not step before `write` has returned.
    files: On rank 0, the files beside the tensors.
    """

    chunks: list[Box]
    files: dict[str, bytes]
    group: dist.ProcessGroup


class Opened(NamedTuple):
    facts: dict[str, Any]
    reader: TensorReader
    common: dict[str, Any]


def snapshot(chunks: list[Box], facts: dict[str, Any], common: dict[str, Any]) -> Snapshot:
    with together():
        files = small_files(common) | {FACTS: json.dumps(facts, indent=1).encode()} if dist.get_rank() == 0 else {}
    return Snapshot(chunks, files, saving_group())


def write(snapshot: Snapshot, path: Path) -> None:
    chunks, files, group = snapshot
    write_folder(path.resolve(), files, lambda folder: write_tensors(folder, chunks, group), group)


def open_checkpoint(path: Path) -> Opened:
    verify_folder(path)
    with together(), reading(path):
        return Opened(json.loads((path / FACTS).read_bytes()), TensorReader(path), read_common(path))
