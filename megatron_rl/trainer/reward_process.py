"""The driver's end of one grading process. A process that hangs or dies is ended, and replaced at the next call."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe

from megatron_rl.errors import InputError
from megatron_rl.trainer import reward_script
from megatron_rl.trainer.attempts import Attempt
from megatron_rl.trainer.reward_script import Outcome

_IMPORT_SECONDS = 600
# A reward may run code that the model wrote, and these would give it the servers and the cluster.
_SECRETS = re.compile(r"\w*SGLANG\w*_KEY|RAY_AUTH_TOKEN\w*|RAY_REDIS_PASSWORD")


class RewardProcess:
    """`pickled` is the function itself, if no other process can import it by its name."""

    def __init__(self, name: str, timeout: float, pickled: bytes | None = None) -> None:
        self._name, self._timeout, self._pickled = name, timeout, pickled
        self._path = sys.path.copy() if os.getcwd() in sys.path else [os.getcwd(), *sys.path]
        self._start()

    def _start(self) -> None:
        self._ready = False
        self._connection, theirs = Pipe()
        with theirs:
            # -P keeps the script's folder off the path. A session of its own keeps Ctrl-C for the driver.
            command = [sys.executable, "-P", "-u", reward_script.__file__, str(theirs.fileno())]
            # The process inherits the mask, which protects it until it has a handler.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            try:
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    bufsize=0,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                    env={name: value for name, value in os.environ.items() if not _SECRETS.fullmatch(name)},
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        with suppress(ConnectionError):  # waiting for the process reports that it has ended
            self._connection.send((self._name, self._pickled, self._path))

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
