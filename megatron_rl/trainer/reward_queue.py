"""Keep one grading process busy from a queue, and fail only the attempts that are at fault.

A process that dies or is stuck fails an attempt only if that attempt was alone in it. Otherwise all its attempts go
back to the queue: the one whose code was running is then graded alone, and the others in company half as large.
"""

import itertools
import pickle
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from megatron_rl.background import in_background
from megatron_rl.trainer.attempts import Attempt
from megatron_rl.trainer.reward_process import RewardProcess
from megatron_rl.trainer.reward_script import Failure, Outcome, too_slow


@dataclass
class Job:
    """`company` is the most attempts that may be in the process while this one is."""

    attempt: Attempt
    company: int
    future: "Future[Outcome]" = field(default_factory=Future)

    def begin(self) -> bool:
        """Whether it is still wanted. From here on it cannot be cancelled."""
        return self.future.running() or self.future.set_running_or_notify_cancel()


class Feeder:
    """One thread sends until it gets None. Another receives and keeps the time, as a send to a stuck process waits."""

    def __init__(self, process: RewardProcess, jobs: "SimpleQueue[Job | None]") -> None:
        self._process, self._jobs, self._numbers = process, jobs, itertools.count(1)
        self._changed, self._is_up, self._is_closed = threading.Condition(), False, False
        self._sent: dict[int, Job] = {}
        self._sender = in_background(self._send_all)

    def stop(self) -> None:
        self._is_closed = True
        self._process.interrupt()

    def join(self) -> None:
        """After `stop`, and once the queue has a None for each feeder."""
        self._sender.result()

    def _send_all(self) -> None:
        while job := self._next():
            try:
                self._send(job)
            except Exception as error:  # the module no longer imports, or the row cannot be pickled
                job.future.set_exception(error)
        self._process.interrupt()  # it may have been replaced since `stop`
        with self._changed:
            self._changed.wait_for(lambda: not self._is_up)

    def _next(self) -> Job | None:
        """Take none while there is no room, since another process may be free sooner."""
        with self._changed:
            self._changed.wait_for(self._has_room)
        return self._jobs.get()

    def _has_room(self) -> bool:
        return all(len(self._sent) < job.company for job in self._sent.values())

    def _send(self, job: Job) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._sent) < job.company)
            if not job.begin():
                return
            if self._is_closed:
                job.future.set_result(("error", "was stopped with the run."))
                return
            message = pickle.dumps((number := next(self._numbers), _fields(job.attempt)))
            if not self._is_up:
                self._process.wait_until_ready()
                self._is_up = True
                in_background(self._receive_all)
            if not self._sent:
                self._process.pulse.beat()
            self._sent[number] = job
        self._process.send(message)

    def _receive_all(self) -> None:
        """Until the process has to go. After a timeout that is once it is idle, to end what the attempt had started."""
        process, timeout, has_timed_out = self._process, self._process.timeout, False
        while True:
            try:
                reply = process.receive(max(timeout - process.pulse.silence, 0) if self._sent else timeout)
            except EOFError:
                with self._changed:
                    self._replace(None, may_blame=not has_timed_out)
                return
            with self._changed:
                if reply and reply[0] in self._sent:  # code that forks may answer twice
                    self._sent.pop(reply[0]).future.set_result(reply[1])
                    has_timed_out |= reply[1] == too_slow(timeout)
                    self._changed.notify_all()
                if (not reply and process.pulse.silence >= timeout) if self._sent else has_timed_out:
                    self._replace(too_slow(timeout), may_blame=not has_timed_out)
                    return

    def _replace(self, failure: Failure | None, *, may_blame: bool) -> None:
        status, suspect = self._process.end(), self._process.pulse.number
        for number, job in self._sent.items():
            if self._is_closed or (may_blame and len(self._sent) == 1):
                job.future.set_result(failure or ("error", f"ended its process, with status {status}."))
            else:
                job.company = 1 if number == suspect else max(len(self._sent) // 2, 1)
                self._jobs.put(job)
        self._sent, self._is_up = {}, False
        self._changed.notify_all()


def _fields(attempt: Attempt) -> dict[str, Any]:
    """With no class of ours, which the process would unpickle by importing the whole package, and so torch."""
    return {**vars(attempt), "row": dict(attempt.row), "conversation": list(map(vars, attempt.conversation))}
