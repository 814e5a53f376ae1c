"""Make what was written outlast a crash."""

import errno
import os
from pathlib import Path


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
