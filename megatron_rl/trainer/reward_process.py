"""The driver's end of one grading process. A process that hangs or dies is ended, and replaced at the next call."""

import os
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe

from megatron_rl.errors import InputError
from megatron_rl.trainer import reward_script
from megatron_rl.trainer.attempts import Attempt
from megatron_rl.trainer.reward_script import Outcome

_IMPORT_SECONDS = 600


class RewardProcess:
    def __init__(self, name: str, timeout: float) -> None:
        self._name, self._timeout = name, timeout
        self._path = sys.path.copy() if os.getcwd() in sys.path else [os.getcwd(), *sys.path]
        self._start()

    def _start(self) -> None:
        self._ready = False
        self._connection, theirs = Pipe()
        with theirs:
            # -P keeps the script's folder off the path. A session of its own keeps Ctrl-C for the driver.
            command = [sys.executable, "-P", "-u", reward_script.__file__, str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, bufsize=0, pass_fds=[theirs.fileno()], start_new_session=True
            )
            self._connection.send((self._name, self._path))

    def wait_until_ready(self) -> None:
        if self._connection.closed:
            self._start()
        if self._ready:
            return
        try:
            answered = self._connection.poll(_IMPORT_SECONDS)
            problem = self._connection.recv() if answered else f"it took over {_IMPORT_SECONDS} s."
        except (EOFError, OSError):
            problem = f"its process ended with status {self.end()}."
        if problem is not None:
            self.end()
            raise InputError(f"reward.name={self._name!r} cannot be imported: {problem}")
        self._ready = True

    def call(self, attempt: Attempt) -> Outcome:
        self.wait_until_ready()
        try:
            self._connection.send({**vars(attempt), "row": dict(attempt.row)})
            if self._connection.poll(self._timeout):
                return self._connection.recv()
        except (EOFError, OSError):
            return "error", f"ended its process, with status {self.end()}."
        self.end()
        return "timeout", f"took over reward.timeout={self._timeout:g} s."

    def interrupt(self) -> None:
        """Have the reward killed. Unlike the other methods, this is safe while another thread is in `call`."""
        assert self._process.stdin
        with suppress(OSError, ValueError):
            self._process.stdin.write(b"x")

    def end(self) -> int:
        self.interrupt()
        with self._process, self._connection:
            return self._process.wait()
