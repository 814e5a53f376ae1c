"""A checkpoint's folder appears whole or not at all, and its manifest shows whether a file has changed since.

Both functions are collectives, which fail on all ranks or none. The ranks share the work on the checksums.
"""

import glob
import json
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist

from megatron_rl.disk import sync_to_disk
from megatron_rl.errors import InputError
from megatron_rl.ranks import gather, together

FORMAT = 1
_MANIFEST = "manifest.json"


def write_folder(path: Path, small_files: Mapping[str, bytes], write_tensors: Callable[[Path], None]) -> None:
    """Make `path` from rank 0's `small_files`, and from the `__{rank}_*` files and `.metadata` of `write_tensors`."""
    rank, prefix = dist.get_rank(), f".{path.name}.partial-"
    staging = path.with_name(prefix + gather(uuid.uuid4().hex[:8])[0])
    try:
        with together(), _saving(path):
            if rank == 0:
                if path.exists() and not (path.is_dir() and not any(path.iterdir())):
                    raise InputError(
                        f"{path} already exists, and a checkpoint never replaces anything. Save elsewhere."
                    )
                for leftover in path.parent.glob(glob.escape(prefix) + "*"):
                    shutil.rmtree(leftover, ignore_errors=True)
                staging.mkdir(parents=True)
                for name, content in small_files.items():
                    _write(staging / name, content)
        with together():
            if not staging.is_dir():
                raise InputError(f"{path.parent} is not the folder that rank 0 sees. Save to a shared file system.")
        with _saving(path):
            write_tensors(staging)
        with together(), _saving(path):
            mine = [file.name for file in staging.glob(f"__{rank}_*")] + [*small_files, ".metadata"] * (rank == 0)
            stamps = {name: _stamp(staging / name) for name in mine}
        files = {name: stamp for theirs in gather(stamps) for name, stamp in theirs.items()}
        with together(), _saving(path):
            if rank == 0:
                _write(staging / _MANIFEST, json.dumps({"format": FORMAT, "files": files}, indent=1).encode())
                sync_to_disk(staging)
                staging.rename(path)
                sync_to_disk(path.parent)
    finally:
        if rank == 0:
            shutil.rmtree(staging, ignore_errors=True)


def verify_folder(path: Path) -> None:
    with together():
        if not (path / _MANIFEST).is_file():
            raise InputError(f"{path} is not a checkpoint: it has no {_MANIFEST}.")
        try:
            manifest = json.loads((path / _MANIFEST).read_bytes())
            version = manifest["format"]
            files = sorted(manifest["files"].items()) if version == FORMAT else []
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"{path / _MANIFEST} is damaged: {error!r}. Load an earlier checkpoint.") from error
        if version != FORMAT:
            raise InputError(f"{path} has format {version!r}, and this release reads {FORMAT}. Upgrade megatron-rl.")
        for name, wanted in files[dist.get_rank() :: dist.get_world_size()]:
            try:
                found: object = _stamp(path / name)
            except OSError as error:
                found = error.strerror
            if found != wanted:
                raise InputError(f"{path / name} is damaged: {found}, not {wanted}. Load an earlier checkpoint.")


@contextmanager
def _saving(path: Path) -> Iterator[None]:
    """The worker is unharmed by a full disk, and can save elsewhere."""
    try:
        yield
    except OSError as error:
        raise InputError(f"The checkpoint {path} could not be written: {error}") from error


def _stamp(file: Path) -> dict[str, int]:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
        return {"bytes": stream.tell(), "crc32": checksum}


def _write(file: Path, content: bytes) -> None:
    file.write_bytes(content)
    sync_to_disk(file)
