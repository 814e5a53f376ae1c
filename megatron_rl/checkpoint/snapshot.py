"""A save in two halves, and the opening of what was saved. All are collectives, which fail on all ranks or none.

`snapshot` runs between steps. Writing it reads no model, but it does read the model's memory unless it is copied first.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from megatron_rl.checkpoint.boxes import Box
from megatron_rl.checkpoint.folder import FACTS, StagedFolder, reading, verify_folder
from megatron_rl.checkpoint.torch_dist import TensorReader, read_common, small_files
from megatron_rl.garbage import without_collections
from megatron_rl.ranks import gather, together


class Snapshot(NamedTuple):
    """Attributes:
    chunks: Those that this rank writes, and no other does. Writing empties the list.
    files: On rank 0, the files beside the tensors.
    """

    chunks: list[Box]
    files: dict[str, bytes]


class Opened(NamedTuple):
    facts: dict[str, Any]
    reader: TensorReader
    common: dict[str, Any]


def snapshot(chunks: list[Box], facts: dict[str, Any], common: dict[str, Any]) -> Snapshot:
    with together():
        files = small_files(common) | {FACTS: json.dumps(facts, indent=1).encode()} if dist.get_rank() == 0 else {}
    with without_collections():
        return Snapshot(_own_share(chunks), files)


def _own_share(chunks: list[Box]) -> list[Box]:
    """Give each chunk that several ranks hold to the one with the least to write."""
    held = {(box.key, box.offset): box for box in chunks}
    holders = defaultdict(list)
    for rank, theirs in enumerate(gather([(*place, box.data.nbytes) for place, box in held.items()])):
        for chunk in theirs:
            holders[chunk].append(rank)
    loads, own = [0] * dist.get_world_size(), []
    for (key, offset, size), ranks in sorted(holders.items(), key=lambda item: (len(item[1]), -item[0][2])):
        writer = min(ranks, key=loads.__getitem__)
        loads[writer] += size
        if writer == dist.get_rank():
            own.append((key, offset))
    return [held[place] for place in sorted(own)]


def write(snapshot: Snapshot, path: Path) -> None:
    """Block until `path` is whole. The host holds one chunk at a time."""
    StagedFolder(path).publish(snapshot.files, snapshot.chunks)


def open_checkpoint(path: Path) -> Opened:
    verify_folder(path)
    with together(), reading(path):
        return Opened(json.loads((path / FACTS).read_bytes()), TensorReader(path), read_common(path))
