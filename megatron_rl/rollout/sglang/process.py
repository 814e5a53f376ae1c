"""One SGLang server as a child process. It ends when this object closes, or when its parent dies."""

import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from megatron_rl.errors import RolloutError
from megatron_rl.ranks import LOOPBACK
from megatron_rl.rollout.sglang.interpreter import SCRIPTS, executable, server_environment
from megatron_rl.rollout.sglang.server import Server

SCRIPT = SCRIPTS / "serve.py"
# The titles of the children that it cannot do without. Others, such as compilers, come and go.
_PARTS = ("sglang::scheduler", "sglang::detokenizer", "sglang::data_parallel_controller")
_EXIT_SECONDS = 20


def command_line(flags: Mapping[str, Any]) -> list[str]:
    """True is a bare flag, False and None are left out, a list gives several values, and a dict is JSON."""
    words = []
    for name, value in flags.items():
        if value is not False and value is not None:
            values = [] if value is True else value if isinstance(value, list | tuple) else [value]
            words.append("--" + name.lstrip("-").replace("_", "-"))
            words += [json.dumps(one) if isinstance(one, dict) else str(one) for one in values]
    return words


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class ServerProcess:
    """Keys go in `environment`, since anyone on the machine can read a command line."""

    def __init__(
        self, python: str | None, flags: Mapping[str, Any], environment: Mapping[str, str], host: str = LOOPBACK
    ) -> None:
        with socket.create_server((host, 0), family=family_of(host)) as free:
            port = free.getsockname()[1]
        self.url = f"http://{host_and_port(host, port)}"
        self._parts: list[psutil.Process] | None = None  # known once it is ready
        self._keys = [value for name, value in environment.items() if name.endswith("_KEY")]
        command = [executable(python), str(SCRIPT), *command_line({**flags, "host": host, "port": port})]
        inherited = server_environment(python)
        if flags.get("enable_memory_saver"):  # without this, releasing `cuda_graph` frees nothing
            inherited.setdefault("SGLANG_MEMORY_SAVER_CUDA_GRAPH", "1")
        self.log = Path(tempfile.mkdtemp(prefix="sglang-")) / "log"
        ours = {"MEGATRON_RL_END_WITH_STDIN": "1", "MEGATRON_RL_FOLDER": str(self.log.parent)}
        with self.log.open("w") as log:
            try:
                self.process = subprocess.Popen(
                    command,
                    env={**inherited, **environment, **ours},
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                raise RolloutError(f"The interpreter for SGLang, {command[0]}, cannot be run: {error}") from None

    def is_ready(self) -> bool:
        if self.process.poll() is not None:
            raise RolloutError(self.with_log("ended while it started"))
        if self._parts is None:
            with suppress(RolloutError, psutil.Error):
                Server(url=self.url, timeout=60).call("/health")
                family = psutil.Process(self.process.pid).children(recursive=True)
                self._parts = [one for one in family if "".join(one.cmdline()).startswith(_PARTS)]
        return self._parts is not None

    def wait(self, timeout: float) -> str:
        """Return the URL once the server is ready."""
        deadline = time.monotonic() + timeout
        while not self.is_ready():
            if time.monotonic() > deadline:
                raise RolloutError(self.with_log(f"was not ready within {timeout:g} s"))
            time.sleep(0.25)
        return self.url

    def fault(self) -> str | None:
        """SGLang itself does not notice the end of every rank."""
        if self.process.poll() is not None:
            return self.with_log(f"ended with status {self.process.returncode}")
        return None if all(map(_runs, self._parts or ())) else self.with_log("has lost one of its processes")

    def with_log(self, what: str) -> str:
        text = self.log.read_text(errors="replace") if self.log.exists() else ""
        for key in self._keys:  # older releases log them
            text = text.replace(key, "<key>")
        return f"SGLang {what}. Its log, {self.log} on {socket.gethostname()}, ends:\n{text[-2000:]}"

    def close(self, keep_log: bool = False) -> None:
        """The log of a server that ended by itself is always kept."""
        if self.process.poll() is None and not keep_log:
            shutil.rmtree(self.log.parent, ignore_errors=True)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # the group that it leads, with its schedulers
        self.process.communicate()
        deadline = time.monotonic() + _EXIT_SECONDS
        family = [one for one in psutil.process_iter() if _group_of(one) == self.process.pid]
        while any(map(_runs, family)) and time.monotonic() < deadline:  # they hold their GPUs until then
            time.sleep(0.05)


def _group_of(process: psutil.Process) -> int | None:
    with suppress(OSError):
        return os.getpgid(process.pid)
    return None


def _runs(process: psutil.Process) -> bool:
    """A process shows as a zombie once its first thread has ended, but only its last thread closes the GPU."""
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1))
    return False
