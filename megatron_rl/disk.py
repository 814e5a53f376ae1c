"""Make what was written outlast a crash, and keep two writers out of one folder."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from megatron_rl.errors import InputError


def sync_to_disk(*paths: Path) -> None:
    """Each is a file, or a folder whose entries have changed."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL or not path.is_dir():  # some file systems cannot sync a folder
                raise
        finally:
            os.close(descriptor)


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
