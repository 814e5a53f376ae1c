"""Write a folder whole or not at all, make it outlast a crash, and keep two writers out of it."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from megatron_rl.errors import InputError


def sync_to_disk(*paths: Path) -> None:
    """Each is a file, or a folder whose entries have changed."""
    for path in paths:
        with _synced_after(path):
            pass


@contextmanager
def _synced_after(path: Path) -> Iterator[None]:
    """The file or folder may move during the block."""
    descriptor, is_folder = os.open(path, os.O_RDONLY), path.is_dir()
    try:
        yield
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL or not is_folder:  # some file systems cannot sync a folder
                raise
    finally:
        os.close(descriptor)


@contextmanager
def staging_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """Yield a new folder in `parent`, which is gone after the block. So are any that a killed writer left there."""
    for leftover in parent.glob(".*"):
        if re.fullmatch(re.escape(prefix) + "[0-9a-f]{1,8}", leftover.name):
            shutil.rmtree(leftover, ignore_errors=True)
    staging = parent / f"{prefix}{uuid.uuid4().hex[:8]}"
    try:
        staging.mkdir(parents=True)
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def atomic_folder(path: Path, prefix: str) -> Iterator[Path]:
    """Yield a staging folder, which becomes `path` if the block ends well. The caller syncs the files in it."""
    with staging_folder(path.parent, prefix) as staging:
        yield staging
        sync_to_disk(staging)
        with _synced_after(path.parent):  # whoever waits for `path` may rename its parent at once
            staging.rename(path)


@contextmanager
def locked(folder: Path, option: str) -> Iterator[None]:
    """Make the folder, and hold it for the length of a block. The lock ends with the process, however that ends.

    Args:
        option: The setting that names the folder, for messages.
    """
    lock = FileLock(folder / ".megatron-rl.lock", timeout=0, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"{option}={folder} is in use by another run. Wait for it, or choose another.") from None
    except OSError as error:
        raise InputError(f"{option}={folder} cannot be made: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()
