"""The folders that a worker reads its models from, over which it must never write."""

import os
from collections.abc import Iterable
from pathlib import Path

from megatron_rl.errors import InputError


class Inputs:
    def __init__(self) -> None:
        self._folders: dict[Path, str] = {}

    def add(self, folder: Path, what: str, files: Iterable[Path] = ()) -> None:
        """Where the weights are links, or `files` lie elsewhere, the folders that really hold them count as well."""
        for one in (folder.resolve(), *(file.resolve().parent for file in (*folder.glob("*.safetensors"), *files))):
            self._folders.setdefault(one, what)

    def refuse(self, target: Path) -> None:
        for folder, what in self._folders.items():
            if os.path.isdir(target) and os.path.isdir(folder) and target.samefile(folder):
                raise InputError(f"{target} holds {what}. Save elsewhere.")
