"""A file's stamp is its size and CRC-32, as the manifest lists them. A file is stamped as it is written."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from megatron_rl.progress import counting

Stamp = dict[str, int]
Stamps = dict[str, Stamp]  # by the file's name


class StampedStream:
    """A file that is only appended to. Neither the write nor the checksum of a large block holds the GIL."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._failure = file, list[OSError]()
        self.size = self._checksum = 0

    def write(self, block: bytes) -> None:
        """A failure is left for `check`. torch.save would write on after it, and hide it behind an error of its own."""
        if not self._failure:
            try:
                self.size += self._file.write(block)
                self._checksum = zlib.crc32(block, self._checksum)
            except OSError as error:
                self._failure.append(error.with_traceback(None))

    def flush(self) -> None:
        """torch.save calls this after each tensor. Once for the file is enough."""

    def check(self) -> None:
        if self._failure:
            raise self._failure.pop()

    @property
    def stamp(self) -> Stamp:
        return {"bytes": self.size, "crc32": self._checksum}


@contextmanager
def stamped_file(path: Path) -> Iterator[StampedStream]:
    """After the block, all that was written is on the disk."""
    with path.open("wb") as file:
        stream = StampedStream(file)
        yield stream
        stream.check()
        file.flush()
        os.fsync(file.fileno())


def write_file(path: Path, content: bytes) -> Stamp:
    with stamped_file(path) as stream:
        stream.write(content)
    return stream.stamp


def read_stamp(path: Path) -> Stamp:
    size = checksum = 0
    with (
        path.open("rb") as file,
        counting(f"of {path.name} verified", lambda: size, path.stat().st_size, in_bytes=True),
    ):
        while block := file.read(1 << 24):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return {"bytes": size, "crc32": checksum}
