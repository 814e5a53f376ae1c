"""Save a run hourly, on a signal and before it ends on an error. With a `checkpoint` section, also resume it.

A checkpoint holds the end of a step, so a resumed run trains on no rollout twice.
"""

import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from megatron_rl import InputError, RolloutError, WorkerError
from megatron_rl.config import Section
from megatron_rl.progress import doing, timed
from megatron_rl.trainer.checkpoints import Checkpoints, Saved
from megatron_rl.trainer.config import CheckpointConfig, RunConfig
from megatron_rl.trainer.data import PromptFile
from megatron_rl.trainer.eval_config import SCORE
from megatron_rl.trainer.interrupts import Interrupts
from megatron_rl.trainer.learner import Learner
from megatron_rl.trainer.log import RunLog
from megatron_rl.trainer.sampler import Sampler
from megatron_rl.trainer.stream import RolloutStream

HasRoom = Callable[[RunConfig], bool]
_SECONDS_BETWEEN_SAVES = 3600
# A change to these leaves the experiment the same.
_LOGISTICS: tuple[str, ...] = ("steps", "output_dir", "checkpoint", "log", "parallel", "rollout.sglang", "eval.every")
_LOGISTICS += ("reward.workers", "reward.concurrency")


@dataclass(frozen=True)
class _Reached:
    """The end of a step: the trainer's state then, and the version of each worker's weights."""

    step: int
    state: dict[str, Any]
    versions: list[int]


class Recovery:
    """Attributes:
    owes_evaluation: Whether the run resumed at its last step, whose evaluation did not finish.
    owes_export: Whether the checkpoint that the run resumed from was saved before any export of its step.

    Args:
        has_room: Says whether the hosts could hold a snapshot, once the workers are up.
    """

    def __init__(self, config: RunConfig, data: PromptFile, log: RunLog, has_room: HasRoom | None) -> None:
        self._config, self._data, self._log, self._has_room = config, data, log, has_room
        self.interrupts = Interrupts(log.say_from_handler, has_steps=bool(config.total_steps))
        self._options = config.checkpoint or CheckpointConfig(max_restarts=0)
        self._checkpoints = Checkpoints(log.folder / "checkpoints", keep_last=self._options.keep_last)
        self._unsaved: _Reached | None = None
        self._writing: tuple[Path, _Reached] | None = None  # in the background
        self._paused: dict[str, float] = {}
        self._lost = self._has_saved = self._failed_to_save = self.owes_evaluation = self.owes_export = False

    @property
    def how_to_resume(self) -> str:
        addition = "" if self._config.checkpoint else ", with checkpoint={} added,"
        return f"The same command{addition} goes on from there."

    def run(self, attempt: Callable[[], bool]) -> None:
        """`attempt` returns whether the run has finished. If a signal has ended it, exit as a scheduler needs it."""
        with ExitStack() as handlers:
            self.interrupts.watch_time_limit(handlers)
            try:
                if self._with_restarts(attempt):
                    return
            except KeyboardInterrupt:
                if not self.interrupts.is_out_of_time:
                    raise
            except (WorkerError, RolloutError) as error:
                if not (self.interrupts.is_out_of_time and self._lost):  # the next job can make up for a lost rank
                    raise
                self._log.say(str(error))
            self._exit()

    def _exit(self) -> None:
        say, resumes = self._log.say, self._config.checkpoint is not None
        if not self.interrupts.is_out_of_time:
            say(f"Stopped on SIGTERM. {self.how_to_resume}")
            if not resumes:  # a scheduler must not take it for finished, or run it again as it is
                raise SystemExit(128 + signal.SIGTERM)
        elif self._failed_to_save or not self._has_saved:  # another such job would fare no better
            say("The time limit came before a step could be saved. Give the job more time, or an earlier signal.")
            raise SystemExit(1)
        else:
            say(f"Stopped at the time limit. {self.how_to_resume}")
            raise SystemExit(os.EX_TEMPFAIL if resumes else 128 + signal.SIGUSR1)

    def _with_restarts(self, attempt: Callable[[], bool]) -> bool:
        """Call `attempt`, and again whenever it has lost a rank. Failing to rebuild the workers counts as that too."""
        allowed, restart = self._options.max_restarts, 0
        while True:
            restart += 1
            try:
                return attempt()
            except (WorkerError, RolloutError) as error:
                if not self._lost or self.interrupts.stopping or not self._config.checkpoint:
                    raise
                if restart > allowed:
                    self._log.say(f"A rank is lost, and checkpoint.max_restarts={allowed} allows no further restart.")
                    raise
                self._log.say(f"{error}\nA rank is lost. Rebuilding the workers: restart {restart} of {allowed}.")

    @contextmanager
    def guarding(self, learner: Learner) -> Iterator[None]:
        """Save the last step if the block raises. Start the engine inside it, so that its GPUs are free by then."""
        self._learner, self._unsaved = learner, None
        with ExitStack() as self._handlers:
            try:
                yield
                self._finish_writing()
            except BaseException as error:
                self._lost |= isinstance(error, WorkerError | RolloutError) and not learner.is_alive()
                if self.interrupts.allow_a_save:
                    with self._not_hiding_the_error("The save in the background failed"):
                        self._finish_writing()
                    if self._unsaved and not self._lost:
                        with self._not_hiding_the_error("The last step could not be saved"):
                            self._rescue(self._unsaved, error)
                raise

    @contextmanager
    def _not_hiding_the_error(self, failure: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failed_to_save = self._learner.is_alive()  # a rank may have died unnoticed during the rollout
            self._log.say(f"{failure}: {error}")

    def phase_of(self, step: int) -> str:
        return "sft" if step <= self._config.sft_steps else "dpo" if self._data.has_pairs else "rl"

    def begin(self, source: RolloutStream | Sampler) -> int:
        """Load the latest checkpoint if the run resumes, open the log, and return how many steps are done."""
        self._source, self._lost, self.owes_export = source, False, False
        self.interrupts.watch_stops(self._handlers)
        trained, wanted = self._learner.trained, self._options.background
        self._in_background = bool(self._has_room and self._has_room(self._config)) if wanted == "auto" else wanted
        with doing("Loading the checkpoint"):
            saved = self._checkpoints.load_latest(trained, self._check_backend) if self._config.checkpoint else None
        if saved:
            self._restore(saved)
            self._log.resume(saved.step)
        else:
            self._log.start()
        self._saved_at = self._step_ended_at = time.monotonic()
        return saved.step if saved else 0

    def reach(self, step: int) -> None:
        """The weights are those of this step's end, and may be saved."""
        self._unsaved = self._reached(step)
        self.interrupts.heed_ctrl_c()

    def distrust(self) -> None:
        """The weights have had an update that must not be saved."""
        self._unsaved = None

    def _reached(self, step: int) -> _Reached:
        state: dict[str, Any] = {"learner": self._learner.state(), "source": self._source.state()}
        state |= {"data": self._data.fingerprint, "config": self._config.model_dump(mode="json"), "evaluated": False}
        return _Reached(step, state, self._learner.versions())

    def after(self, step: int, metrics: Mapping[str, float], setting: str | None) -> bool:
        """Save if a checkpoint is due, and return whether the run must end before its last step.

        Args:
            setting: Of the evaluation.
        """
        options, now, last = self._options, time.monotonic(), step == self._config.total_steps
        assert self._unsaved
        self._unsaved.state["evaluated"] = "time/eval" in metrics
        score = metrics.get(SCORE, metrics.get("eval/reward/mean")) if options.keep_best else None
        next_chance, self._step_ended_at = 2 * now - self._step_ended_at, now
        stops = self.interrupts.stopping and not last
        if last:
            due = self._config.checkpoint is not None
        else:
            due = stops or next_chance - self._saved_at >= _SECONDS_BETWEEN_SAVES
        if not self._checkpoints.is_saving():
            self._finish_writing()
        if due or score is not None or (options.every and step % options.every == 0):
            self._save(self._unsaved, wait=last or stops or not self._in_background, score=score, setting=setting)
            stops = self.interrupts.stopping and not last
        if last and options.keep_best and (best := self._checkpoints.best()):
            self._log.say(f"The best checkpoint is {best.path}, with a held-out reward of {best.score:.3g}.")
        self.interrupts.heed_ctrl_c()
        return stops

    def export(self, step: int, stop_token_ids: list[int]) -> None:
        """Write the model if `hf_every` asks for this step's. A run that is ending leaves that to its next start."""
        every, path = self._options.hf_every, self._log.folder / "exports" / f"step-{step:06d}"
        if not every or step % every or not 0 < step < self._config.total_steps or self.interrupts.stopping:
            return
        with self._pausing(f"Exporting step {step}"):
            self._learner.actor.save_hf(path, stop_token_ids=stop_token_ids)
        if self._unsaved:  # on resuming, the folder proves nothing: it may be from before a crash that undid this step
            self._unsaved.state["exported"] = True
        self._log.say(f"Exported {path}.")

    def pauses(self) -> dict[str, float]:
        """Return the metric of how long saves and exports have held up training since the last call, if at all."""
        paused, self._paused = self._paused, {}
        return paused

    @contextmanager
    def _pausing(self, what: str) -> Iterator[None]:
        with self.interrupts.protected(), timed(what, self._paused, "time/save"):
            yield

    def _save(self, reached: _Reached, *, wait: bool, **options: Any) -> None:
        self._finish_writing()
        started, self._unsaved = time.monotonic(), None  # a save that fails is not tried again on the way out
        save = partial(self._checkpoints.save, reached.step, self._learner.trained, reached.state, **options)
        with self._pausing(f"Saving step {reached.step}"):
            self._log.wait_for_transcripts()  # so that no checkpoint is ahead of them
            if not wait:
                try:
                    path = save(wait=False)
                    self._writing, self._unsaved = (path, reached), reached  # if the write fails, it is tried again
                except InputError as error:  # such as too little free memory just now
                    self._log.say(f"{error}\nThis checkpoint is written while training waits.")
            if not self._writing:
                path = save()
        self._saved_at = time.monotonic()
        if self._writing:
            self._log.say(f"Writing {path} in the background, after a pause of {self._saved_at - started:.1f} s.")
        else:
            self._has_saved, self._failed_to_save = True, False
            self._log.say(f"Saved {path} in {self._saved_at - started:.1f} s.")

    def _finish_writing(self) -> None:
        if self._writing:
            (path, reached), self._writing = self._writing, None
            with self._pausing("Waiting for the last save"):
                self._checkpoints.wait()
            self._has_saved, self._unsaved = True, None if self._unsaved is reached else self._unsaved
            self._log.say(f"Saved {path}.")

    def _rescue(self, reached: _Reached, error: BaseException) -> None:
        """Remove no earlier checkpoint, since what led to the error may be in this one. The time limit is no error."""
        with self.interrupts.protected():
            if self._learner.versions() != reached.versions:  # the next step ends with the updates that it took
                reached = self._reached(reached.step + 1)
                self._log.write(self.phase_of(reached.step), {"cut_short": 1})
            self._log.say(f"Saving step {reached.step} before the run ends.")
            self._learner.actor.reload_to_gpu()
            self._learner.actor.zero_grad()  # a background save's failure may have come just before an optimizer step
            is_time_limit = self.interrupts.is_out_of_time and isinstance(error, KeyboardInterrupt)
            self._save(reached, wait=True, prune=is_time_limit)
        if not self.interrupts.is_out_of_time:
            self._log.say(self.how_to_resume)

    def _check_backend(self, saved: Saved) -> None:
        theirs = saved.state["config"].get("backend", "megatron")  # earlier releases had no other
        if theirs != self._config.backend:
            raise InputError(
                f"{saved.path} was saved with backend={theirs}, and resumes only on that backend. Set that option, "
                "or start a run from a saved model, with another output_dir."
            )

    def _restore(self, saved: Saved) -> None:
        config, state, say = self._config, saved.state, self._log.say
        supervised = saved.step - state["learner"]["rollouts"]
        if saved.step > config.total_steps or supervised != min(saved.step, config.sft_steps):
            raise InputError(
                f"{saved.path} has done {supervised} supervised and {saved.step - supervised} RL steps, which "
                f"sft.steps={config.sft_steps} and steps={config.steps} do not lead to. Change them, or output_dir."
            )
        say(f"Resuming from {saved.path}.")
        self.owes_evaluation = saved.step == config.total_steps and not state.get("evaluated", True)
        self.owes_export = not state.get("exported")
        if changed := list(_changes(config, state["config"])):
            say(f"Changed since that checkpoint: {', '.join(changed)}.")
        source = state["source"]
        if other_data := state["data"] != self._data.fingerprint:
            say(f"Warning: {config.data.name} is not the data of that checkpoint, so it is drawn from its beginning.")
            source = source | {"position": 0, "untrained": []}
        self._learner.restore(state["learner"])
        self._source.restore(source)
        if other_data or any(not f"{key}.".startswith(tuple(f"{one}." for one in _LOGISTICS)) for key in changed):
            for path in dict.fromkeys(one.path for one in (saved, self._checkpoints.best()) if one):
                self._checkpoints.keep(path)
                say(f"This is another experiment, so {path} is kept until you remove it.")


def _changes(section: Section, earlier: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield the options that differ. One that an earlier release did not have has changed unless it is the default."""
    dumped = section.model_dump(mode="json")
    for name, value in section:
        if isinstance(value, Section) and isinstance(earlier.get(name), dict):
            yield from _changes(value, earlier[name], f"{prefix}{name}.")
        elif name not in earlier:
            if value != type(section).model_fields[name].get_default(call_default_factory=True):
                yield prefix + name
        elif earlier[name] != dumped[name]:
            yield prefix + name
