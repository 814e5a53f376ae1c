"""What the `checkpoint` section turns on: saving, resuming, a good end on SIGTERM, and restarts after a lost rank.

Without that section nothing is saved or loaded, no signal is caught, and every error ends the run.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from megatron_rl import InputError, RolloutError, WorkerError
from megatron_rl.trainer.checkpoints import Checkpoints, Saved
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.data import PromptFile
from megatron_rl.trainer.learner import Learner
from megatron_rl.trainer.log import RunLog
from megatron_rl.trainer.rollouts import Rollouts
from megatron_rl.trainer.sampler import Sampler


class Recovery:
    """Attributes:
    stopping: Whether SIGTERM has come.
    """

    def __init__(self, config: RunConfig, data: PromptFile, log: RunLog) -> None:
        self._config, self._data, self._log = config, data, log
        self._options = options = config.checkpoint
        self._checkpoints = Checkpoints(log.folder / "checkpoints", keep_last=options.keep_last if options else 1)
        self.stopping = self._lost = False

    def run(self, attempt: Callable[[], None]) -> None:
        """Call `attempt`, and again whenever it has lost a rank. Failing to rebuild the workers counts as that too."""
        allowed = self._options.max_restarts if self._options else 0
        for restart in range(1, allowed + 2):
            try:
                return attempt()
            except (WorkerError, RolloutError) as error:
                if not self._lost or self.stopping:
                    raise
                if restart > allowed:
                    self._log.say(f"A rank is lost, and checkpoint.max_restarts={allowed} allows no further restart.")
                    raise
                self._log.say(f"{error}\nA rank is lost. Rebuilding the workers: restart {restart} of {allowed}.")

    def begin(self, learner: Learner, source: Rollouts | Sampler, cleanup: ExitStack) -> int:
        """Load the latest checkpoint if there is one, open the log, and return how many steps are done."""
        self._learner, self._source = learner, source
        saved = None
        if self._options:
            cleanup.enter_context(self._watching())
            saved = self._checkpoints.load_latest(learner.trained)
        if saved is None:
            self._log.start()
            return 0
        self._restore(saved)
        self._log.resume(saved.step)
        return saved.step

    def after(self, step: int, metrics: Mapping[str, float]) -> bool:
        """Save if a checkpoint is due, and return whether the run must end before its last step."""
        if (options := self._options) is None:
            return False
        score = metrics.get("eval/reward/mean") if options.keep_best else None
        last = step == self._config.total_steps
        if step % options.every and score is None and not (last or self.stopping):
            return False
        state = {"learner": self._learner.state(), "source": self._source.state(), "data": self._data.fingerprint}
        started = time.perf_counter()
        path = self._checkpoints.save(step, self._learner.trained, state | {"config": self._settings()}, score=score)
        self._log.say(f"Saved {path} in {time.perf_counter() - started:.1f} s.")
        if last and options.keep_best and (best := self._checkpoints.best()):
            self._log.say(f"The best checkpoint is {best.path}, with a held-out reward of {best.score:.3g}.")
        return self.stopping and not last

    def _restore(self, saved: Saved) -> None:
        config, state, say = self._config, saved.state, self._log.say
        supervised = saved.step - state["learner"]["rollouts"]
        if saved.step > config.total_steps or supervised != min(saved.step, config.sft_steps):
            raise InputError(
                f"{saved.path} has done {supervised} supervised and {saved.step - supervised} RL steps, which "
                f"sft.steps={config.sft_steps} and steps={config.steps} do not lead to. Change them, or output_dir."
            )
        say(f"Resuming from {saved.path}.")
        if changed := [key for key, value in self._settings().items() if state["config"].get(key, value) != value]:
            say(f"Changed since that checkpoint: {', '.join(changed)}.")
        source = state["source"]
        if state["data"] != self._data.fingerprint:
            say(f"Warning: {config.data.path} is not the data of that checkpoint, so it is drawn from its beginning.")
            source = source | {"position": 0}
        self._learner.restore(state["learner"])
        self._source.restore(source)

    def _settings(self) -> dict[str, Any]:
        return self._config.model_dump(mode="json")

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Enter this once the workers exist, since Ray sets a SIGTERM handler of its own when it starts."""
        self._lost = False
        with ExitStack() as handlers:
            if threading.current_thread() is threading.main_thread():
                earlier = signal.signal(signal.SIGTERM, self._on_sigterm)
                handlers.callback(signal.signal, signal.SIGTERM, earlier or signal.SIG_DFL)
            try:
                yield
            except (WorkerError, RolloutError):
                try:  # workers that still answer have raised an error that would only come again
                    self._learner.check_alive()
                except WorkerError:
                    self._lost = True
                raise

    def _on_sigterm(self, *details: object) -> None:
        self.stopping = True
