"""A checkpoint's folder appears whole or not at all, and its manifest shows whether a file has changed since.

Writing and verifying are collectives, which fail on all ranks or none. The ranks share the work on the checksums.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch.distributed as dist

from megatron_rl.checkpoint.boxes import Box
from megatron_rl.checkpoint.stamps import Stamps, read_stamp, write_file
from megatron_rl.checkpoint.torch_dist import Stored, chunks_file, index_of, write_chunks
from megatron_rl.disk import atomic_folder
from megatron_rl.errors import DamagedError, InputError
from megatron_rl.garbage import without_collections
from megatron_rl.ranks import broadcast, gather, gather_on_first_rank, together

FORMAT = 1
FACTS, _MANIFEST = "worker.json", "manifest.json"


class StagedFolder:
    """The hidden folder that will become `path`. Making it is a collective, and `publish` or `discard` must follow."""

    def __init__(self, path: Path) -> None:
        self.path = staging = path = path.resolve()
        with ExitStack() as rename:
            with together(), saving(path):
                if dist.get_rank() == 0:
                    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
                        raise InputError(
                            f"{path} already exists, and a checkpoint never replaces anything. Save elsewhere."
                        )
                    staging = rename.enter_context(atomic_folder(path, f".{path.name}.partial-"))
            self._staging = path.with_name(broadcast(staging.name))
            with together():
                if not self._staging.is_dir():
                    raise InputError(f"{path.parent} is not the folder that rank 0 sees. Save to a shared file system.")
            self._rename = rename.pop_all()

    def publish(
        self, small_files: Mapping[str, bytes], chunks: list[Box], group: dist.ProcessGroup | None = None
    ) -> None:
        """Make `path` from rank 0's `small_files` and every rank's `chunks`, a list that this empties."""
        with self._rename:
            with together(group), saving(self.path):
                stamps = {name: write_file(self._staging / name, content) for name, content in small_files.items()}
                own = chunks_file(dist.get_rank())
                stamps[own], stored = write_chunks(self._staging / own, chunks)
            with without_collections():
                written = gather_on_first_rank((stamps, stored), group)
                with together(group), saving(self.path), self._rename.pop_all():
                    if written:
                        self._complete(written)

    def _complete(self, written: list[tuple[Stamps, list[Stored]]]) -> None:
        files = {name: stamp for stamps, _ in written for name, stamp in stamps.items()}
        files[".metadata"] = write_file(self._staging / ".metadata", index_of([stored for _, stored in written]))
        write_file(self._staging / _MANIFEST, json.dumps({"format": FORMAT, "files": files}, indent=1).encode())

    def discard(self) -> None:
        with suppress(InterruptedError), self._rename:
            raise InterruptedError  # a block that ends well would publish the folder


def verify_folder(path: Path) -> None:
    """Raise `DamagedError` only if every rank could read what is there, and that is not what was written."""
    with together(), reading(path):
        if not path.is_dir():
            raise InputError(f"{path} is not a checkpoint: there is no such folder.")
        present = {name for name in os.listdir(path) if not name.startswith(".nfs")}
        manifest = (path / _MANIFEST).read_bytes() if _MANIFEST in present else None
    if any(gather(broadcast((present, manifest)) != (present, manifest))):
        raise InputError(f"The ranks see different files in {path}. Load from a shared file system.")
    if manifest is None:
        if FACTS not in present:
            raise InputError(f"{path} is not a checkpoint: it has no {_MANIFEST}.")
        raise _damaged(path / _MANIFEST, "No such file")
    try:
        parsed = json.loads(manifest)
        version = parsed["format"]
        files = sorted(parsed["files"].items()) if version == FORMAT else []
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise _damaged(path / _MANIFEST, repr(error)) from error
    if version != FORMAT:
        raise InputError(f"{path} has format {version!r}, and this release reads {FORMAT}. Upgrade megatron-rl.")
    if missing := [name for name, _ in files if name not in present]:
        raise _damaged(path / missing[0], "No such file")
    with together(), reading(path):
        mine = {name: read_stamp(path / name) for name, _ in files[dist.get_rank() :: dist.get_world_size()]}
    found = {name: stamp for theirs in gather(mine) for name, stamp in theirs.items()}
    for name, wanted in files:
        if found[name] != wanted:
            raise _damaged(path / name, f"{found[name]}, not {wanted}")


def _damaged(file: Path, problem: str) -> DamagedError:
    return DamagedError(f"{file} is damaged: {problem}. Load an earlier checkpoint.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"The checkpoint {path} cannot be read: {error}. Load it again once it can.") from error


@contextmanager
def saving(path: Path) -> Iterator[None]:
    """The worker is unharmed by a full disk, and can save elsewhere."""
    try:
        yield
    except (OSError, MemoryError) as error:
        raise InputError(f"The checkpoint {path} could not be written: {error}") from error
