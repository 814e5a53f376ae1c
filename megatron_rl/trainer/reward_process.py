"""The driver's end of one grading process. A process that has been ended is replaced when it is next needed."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from multiprocessing import Pipe

from megatron_rl.errors import InputError
from megatron_rl.trainer import reward_script
from megatron_rl.trainer.reward_script import Outcome, Pulse

_IMPORT_SECONDS = 600
# A reward may run code that the model wrote, and these would give it the servers and the cluster.
_SECRETS = re.compile(r"\w*SGLANG\w*_KEY|RAY_AUTH_TOKEN\w*|RAY_REDIS_PASSWORD")


class RewardProcess:
    """`pickled` is the function itself, if no other process can import it by its name.

    One thread may `send` while another is in `receive`.
    """

    def __init__(self, name: str, timeout: float, pickled: bytes | None = None) -> None:
        self._name, self.timeout, self._pickled, self.is_async = name, timeout, pickled, False
        self._path = sys.path.copy() if os.getcwd() in sys.path else [os.getcwd(), *sys.path]
        self._sending = threading.Lock()
        self._start()

    def _start(self) -> None:
        self._ready = False
        self._connection, theirs = Pipe()
        with theirs, tempfile.TemporaryFile() as shared:
            shared.truncate(Pulse.SIZE)
            self.pulse, descriptors = Pulse(shared.fileno()), [theirs.fileno(), shared.fileno()]
            # -P keeps the script's folder off the path. A session of its own keeps Ctrl-C for the driver.
            command = [sys.executable, "-P", "-u", reward_script.__file__, *map(str, descriptors)]
            # The process inherits the mask, which protects it until it has a handler.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            try:
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    bufsize=0,
                    pass_fds=descriptors,
                    start_new_session=True,
                    env={name: value for name, value in os.environ.items() if not _SECRETS.fullmatch(name)},
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        with suppress(ConnectionError):  # waiting for the process reports that it has ended
            self._connection.send((self._name, self._pickled, self.timeout, self._path))

    def wait_until_ready(self) -> None:
        if self._connection.closed:
            self._start()
        if self._ready:
            return
        try:
            answered = self._connection.poll(_IMPORT_SECONDS)
            reply = self._connection.recv() if answered else f"it took over {_IMPORT_SECONDS} s."
        except (EOFError, OSError):
            reply = f"its process ended with status {self.end()}."
        if isinstance(reply, str):
            self.end()
            raise InputError(f"reward.name={self._name!r} cannot be imported: {reply}")
        self._ready, self.is_async = True, reply

    def send(self, pickled: bytes) -> None:
        with self._sending, suppress(OSError):  # `receive` reports that the process has ended
            self._connection.send_bytes(pickled)

    def receive(self, seconds: float) -> tuple[int, Outcome] | None:
        """Return an attempt's number and outcome if one comes in time. Raise `EOFError` if the process has ended."""
        try:
            return self._connection.recv() if self._connection.poll(seconds) else None
        except OSError as error:
            raise EOFError from error

    def interrupt(self) -> None:
        """Have the reward killed. Unlike `end`, this is safe while another thread uses the process."""
        assert self._process.stdin
        with suppress(OSError, ValueError):
            self._process.stdin.write(b"x")

    def end(self) -> int:
        self.interrupt()
        with self._sending, self._process, self._connection:
            return self._process.wait()
