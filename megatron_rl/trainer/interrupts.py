"""The signals that end a run, and what each may cut short.

| Signal | A rollout or an evaluation | An update or a save |
| SIGTERM | finishes, until the second | finishes, until the third |
| SIGUSR1, the job's time limit | is dropped | finishes |
| Ctrl-C | is dropped | finishes, until the second |

Work is cut short by `KeyboardInterrupt`, since Ray's waits let no other exception through.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_SAME_SIGNAL_SECONDS = 0.5  # a scheduler and a launcher may both pass on one SIGTERM


class Interrupts:
    """Attributes:
    is_out_of_time: Whether SIGUSR1 has come.

    Args:
        say: Must be safe in a signal handler.
    """

    def __init__(self, say: Callable[[str], None], *, has_steps: bool) -> None:
        self._say, self._has_steps = say, has_steps
        self._sigterms: list[float] = []
        self._protected = self._droppable = self._had_ctrl_c = self.is_out_of_time = False

    @property
    def stopping(self) -> bool:
        """Whether the run must end at the next step's end, if not sooner."""
        return bool(self._sigterms) or self.is_out_of_time

    @property
    def allow_a_save(self) -> bool:
        return len(self._sigterms) < 3

    def watch_time_limit(self, handlers: ExitStack) -> None:
        _handle(signal.SIGUSR1, self._on_time_limit, handlers)

    def watch_stops(self, handlers: ExitStack) -> None:
        """Call it once Ray has started, which sets a handler of its own."""
        _handle(signal.SIGTERM, self._on_sigterm, handlers)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            _handle(signal.SIGINT, self._on_ctrl_c, handlers)

    @contextmanager
    def droppable(self) -> Iterator[None]:
        """Around work that a resumed run can do again. The time limit interrupts nothing else."""
        self._droppable = True
        try:
            self._drop_if_asked()
            yield
        finally:
            self._droppable = False

    @contextmanager
    def protected(self) -> Iterator[None]:
        """Around a call of the workers that must finish, if they are to save afterwards. It may be nested."""
        outer, self._protected = self._protected, True
        try:
            yield
        finally:
            self._protected = outer
        self._drop_if_asked()

    def heed_ctrl_c(self) -> None:
        if self._had_ctrl_c:
            raise KeyboardInterrupt

    def _drop_if_asked(self) -> None:
        is_asked = self.is_out_of_time or self._had_ctrl_c or len(self._sigterms) > 1
        if is_asked and self._droppable and not self._protected:
            self._droppable = False  # a repeated signal must not interrupt the clean-up
            raise KeyboardInterrupt

    def _on_time_limit(self, *details: object) -> None:
        if not self.is_out_of_time:
            self.is_out_of_time = True
            self._say("SIGUSR1: the time limit is near, so the run saves its last step and ends.")
            self._drop_if_asked()

    def _on_ctrl_c(self, *details: object) -> None:
        if self._had_ctrl_c or not self._protected:
            raise KeyboardInterrupt
        self._had_ctrl_c = True
        self._say("Ctrl-C: this update or save finishes first. Press it again to end sooner.")

    def _on_sigterm(self, *details: object) -> None:
        if self._sigterms and time.monotonic() - self._sigterms[-1] < _SAME_SIGNAL_SECONDS:
            return
        self._sigterms.append(time.monotonic())
        if len(self._sigterms) > 1 + self._protected or not self._has_steps:
            raise KeyboardInterrupt
        self._say("SIGTERM: the run ends once this step is saved. Send it again to end sooner.")


def _handle(number: int, handler: Callable[..., None], handlers: ExitStack) -> None:
    if threading.current_thread() is threading.main_thread():
        handlers.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
