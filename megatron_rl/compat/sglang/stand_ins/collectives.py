"""Attention DP with expert parallelism has collectives that take gloo only if a group has no NCCL object at all."""

from typing import Any


def install() -> None:
    from sglang.srt.distributed.parallel_state import GroupCoordinator

    build = GroupCoordinator.__init__

    def build_without_nccl(group: Any, *arguments: Any, **options: Any) -> None:
        build(group, *arguments, **options | {"use_pynccl": False})

    GroupCoordinator.__init__ = build_without_nccl
