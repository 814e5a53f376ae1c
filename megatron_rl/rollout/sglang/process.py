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

from megatron_rl.errors import RolloutError
from megatron_rl.ranks import LOOPBACK
from megatron_rl.rollout.sglang.interpreter import SCRIPTS, executable, server_environment
from megatron_rl.rollout.sglang.server import Server

SCRIPT = SCRIPTS / "serve.py"


def command_line(flags: Mapping[str, Any]) -> list[str]:
    """True is a bare flag, False and None are left out, a list gives several values, and a dict is JSON."""
    words = []
    for name, value in flags.items():
        if value is not False and value is not None:
            values = [] if value is True else value if isinstance(value, list | tuple) else [value]
            words.append("--" + name.lstrip("-").replace("_", "-"))
            words += [json.dumps(one) if isinstance(one, dict) else str(one) for one in values]
    return words


class ServerProcess:
    """Keys go in `environment`, since anyone on the machine can read a command line."""

    def __init__(
        self, python: str | None, flags: Mapping[str, Any], environment: Mapping[str, str], host: str = LOOPBACK
    ) -> None:
        with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as free:
            port = free.getsockname()[1]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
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

    def wait(self, timeout: float) -> str:
        """Return the URL once the server is ready."""
        deadline = time.monotonic() + timeout
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                Server(url=self.url, timeout=60).call("/health")
                return self.url
            except RolloutError:
                time.sleep(0.25)
        what = f"was not ready within {timeout:g} s" if self.process.poll() is None else "ended while it started"
        text = self.log.read_text(errors="replace")
        for key in self._keys:  # older releases log them
            text = text.replace(key, "<key>")
        raise RolloutError(f"SGLang {what}. Its log, {self.log} on {socket.gethostname()}, ends:\n{text[-2000:]}")

    def close(self) -> None:
        """Keep the log only of a server that ended by itself."""
        if self.process.poll() is None:
            shutil.rmtree(self.log.parent, ignore_errors=True)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # the group that it leads, with its schedulers
        self.process.communicate()
