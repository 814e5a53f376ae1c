"""The host memory that this process may use, within the limits of its container or its Slurm job."""

import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

USABLE = 0.95  # above this share of a node's memory, Ray kills workers


class _Hierarchy(NamedTuple):
    folder: str
    limits: tuple[str, ...]
    usage: str
    cache: tuple[str, ...]  # in memory.stat


# By controller, which is empty in cgroups v2.
_HIERARCHIES = {
    "": _Hierarchy("", ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    "memory": _Hierarchy(
        "memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
}


def cgroup_limit(root: Path = Path("/")) -> int:
    """Return the tightest limit of this process's cgroups. Ray reads only the outermost, and so misses Slurm's."""
    return min((limit for limit, _, _ in _limits(root)), default=sys.maxsize)


def free_memory(root: Path = Path("/")) -> int:
    """Return how many more bytes can be filled without getting a process killed."""
    host = psutil.virtual_memory()
    rooms = [host.available - (1 - USABLE) * host.total]
    for limit, group, hierarchy in _limits(root):
        if limit < host.total:
            stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            # The kernel drops cached files to make room, and an earlier checkpoint leaves a group full of them.
            used = int((group / hierarchy.usage).read_text()) - sum(int(stat.get(name, 0)) for name in hierarchy.cache)
            rooms.append(USABLE * limit - used)
    return max(int(min(rooms)), 0)


def _limits(root: Path) -> Iterator[tuple[int, Path, _Hierarchy]]:
    """Yield each limit of this process's cgroups and of those around them, with its group's folder."""
    own = root / "proc/self/cgroup"
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        inner = PurePosixPath(path.lstrip("/"))
        for hierarchy in (_HIERARCHIES[one] for one in controllers.split(",") if one in _HIERARCHIES):
            for group in (root / "sys/fs/cgroup" / hierarchy.folder / one for one in (inner, *inner.parents)):
                for file in (group / name for name in hierarchy.limits):
                    if file.exists() and (text := file.read_text().strip()).isdigit():
                        yield int(text), group, hierarchy
