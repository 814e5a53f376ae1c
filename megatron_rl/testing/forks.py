"""Run a function on two fresh processes, forked from a helper that has imported Megatron once.

The helper stays until this process ends, so a second check need not wait for the imports again. It is started as a
command: multiprocessing's own would run the user's main script a second time.
"""

import gc
import importlib
import json
import multiprocessing.connection
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_rl.ranks import loopback_interface

_DEADLINE_SECONDS = 300


class _Helper:
    process: "subprocess.Popen[str] | None" = None
    lock = threading.Lock()


def run_two(function: Callable[[Path, int], None], folder: Path) -> bool:
    """Call `function(folder, rank)` in each, with its output in `folder/log`. Return whether one of them crashed."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")}
    path = list(map(os.path.abspath, sys.path))
    environment = inherited | {"GLOO_SOCKET_IFNAME": loopback_interface(), "OMP_NUM_THREADS": "1"}
    where = {"folder": str(folder), "cwd": os.getcwd(), "path": path, "environment": environment}
    with _Helper.lock, (folder / "log").open("a") as log:
        if (helper := _Helper.process) is None or helper.poll() is not None:
            helper = subprocess.Popen(
                [sys.executable, "-c", f"import {__name__} as forks; forks.serve()"],
                env=environment | {"PYTHONPATH": os.pathsep.join(path)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        assert helper.stdin
        assert helper.stdout
        _Helper.process = None  # after an interrupt its next reply would be this one
        try:
            print(json.dumps([function.__module__, function.__name__, where]), file=helper.stdin, flush=True)
            reply = helper.stdout.readline()
        except BaseException:
            helper.stdin.close()
            raise
        _Helper.process = helper
        return reply != "ended\n"


def serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    importlib.import_module("megatron_rl.engine.state")
    importlib.import_module("transformers.modeling_rope_utils")
    gc.freeze()  # a collection in a child would copy every page of these modules
    for line in sys.stdin:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=_child, args=(*json.loads(line), rank)) for rank in (0, 1)]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + _DEADLINE_SECONDS
        while None in (codes := [rank.exitcode for rank in ranks]) and not any(codes) and time.monotonic() < deadline:
            if multiprocessing.connection.wait([0], 0.05):  # the caller has gone
                break
        for rank in ranks:
            rank.kill()
            rank.join()
        print("crashed" if any(codes) else "ended", file=replies, flush=True)


def _child(module: str, name: str, where: dict[str, Any], rank: int) -> None:
    folder = Path(where["folder"])
    with (folder / "log").open("a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    os.chdir(where["cwd"])
    os.environ.update(where["environment"])
    sys.path[:] = where["path"]
    importlib.invalidate_caches()
    getattr(importlib.import_module(module), name)(folder, rank)
