"""The interpreter that runs a launched SGLang server: the environment that it gets, and what it finds there.

`None` stands for this process's own interpreter.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

SCRIPTS = Path(__file__).parents[2] / "compat" / "sglang"
_KEYS = ("SGLANG_API_KEY", "SGLANG_ADMIN_API_KEY", "SGLANG_TEACHER_API_KEY")  # a launcher passes on those that it means
_SECONDS = 300  # a first import of torch from a network disk can take minutes


def anchored(python: str | os.PathLike[str] | None) -> str | None:
    """Make a path hold in any working folder. A bare name is left for each node to find on its PATH."""
    if python is None:
        return None
    name = os.path.expanduser(python)
    is_path = os.sep in name or (not isinstance(python, str) and os.path.isfile(name))  # a Path drops its "./"
    return os.path.abspath(name) if is_path else name


def executable(python: str | None) -> str:
    """Links are not resolved: a virtual environment's interpreter is a link to one that lacks its packages."""
    return (shutil.which(python) or python) if python else sys.executable


def server_environment(python: str | None) -> dict[str, str]:
    # Another interpreter must not see our packages, and log-probs must include the temperature.
    dropped = {"SGLANG_RETURN_ORIGINAL_LOGPROB", *_KEYS, *(["PYTHONPATH"] if python else [])}
    inherited = {name: value for name, value in os.environ.items() if name not in dropped}
    # SGLang compiles kernels with a bare `ninja`, which pip installs beside the interpreter.
    folder = os.path.dirname(os.path.abspath(executable(python)))
    return inherited | {"PATH": os.pathsep.join([folder, *os.get_exec_path()])}


@dataclass(frozen=True, kw_only=True)
class Interpreter:
    """What a server would find on one machine. A version or path of None means that there is none.

    Attributes:
        error: Why the interpreter does not run or does not import SGLang. Nothing else is known then.
        own_nccl: That of the interpreter that asked, and so of the trainer's ranks on this machine.
    """

    path: str
    host: str
    error: str | None = None
    sglang: str | None = None
    ninja: str | None = None
    nccl: str | None = None
    own_nccl: str | None = None

    def sglang_fault(self) -> str | None:
        if self.error is None:
            return None
        return (
            f"{self.path} on {self.host} cannot run SGLang: {self.error.rstrip('.')}. For GPUs, install it beside the "
            "trainer with pip install '.[sglang]'. For a CPU, run `make install-sglang`. If another interpreter "
            "has it, set rollout.sglang.python."
        )

    def nccl_fault(self) -> str | None:
        if self.error is not None or self.nccl == self.own_nccl:
            return None
        theirs, ours = (f"NCCL {version}" if version else "no NCCL" for version in (self.nccl, self.own_nccl))
        return (
            f"{self.path} on {self.host} has {theirs} and the trainer has {ours}, but NCCL connects only equal "
            "versions. Give both one environment with pip install '.[sglang]', or set rollout.sglang.transport "
            "to disk or http."
        )


def examine(python: str | None, *, nccl: bool) -> Interpreter:
    """Run the interpreter as a server's would be run. Only `nccl` makes it import torch."""
    found = Interpreter(path=executable(python), host=socket.gethostname())
    theirs = _versions(python, "sglang", *["nccl"] * nccl)
    ours = _versions(None, "nccl") if nccl and python and "error" not in theirs else theirs
    if error := ours.get("error"):
        return replace(found, error=error)
    ninja = shutil.which("ninja", path=server_environment(python)["PATH"])
    return replace(found, **theirs, ninja=ninja, own_nccl=ours["nccl"])


def _versions(python: str | None, *names: str) -> dict[str, Any]:
    """Return them by name, or else an `error`."""
    command, environment = [executable(python), str(SCRIPTS / "describe.py"), *names], server_environment(python)
    try:
        ran = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_SECONDS
        )
    except OSError as error:
        return {"error": error.strerror or str(error)}
    except subprocess.TimeoutExpired:
        return {"error": f"its imports did not finish within {_SECONDS} s"}
    # Imports and exit handlers may print too.
    if answers := [line for line in ran.stdout.splitlines() if line.startswith('{"sglang": ')]:
        return json.loads(answers[-1])
    last_words = ran.stderr.strip().rpartition("\n")[2]
    return {"error": last_words or f"it ended with status {ran.returncode} and gave no answer"}
