"""The torch profile of `log.profile_step`. A profile that cannot be written does not cost the run its step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from megatron_rl import InputError, WorkerGroup
from megatron_rl.progress import timed
from megatron_rl.trainer.log import RunLog
from megatron_rl.trainer.monitors import LogConfig


@contextmanager
def profiling(step: int, options: LogConfig, actor: WorkerGroup, log: RunLog) -> Iterator[dict[str, float]]:
    """Record the block if this is the chosen step. What it yields has `time/profile` by the end."""
    times: dict[str, float] = {}
    if step != options.profile_step:
        yield times
        return
    folder = log.folder / "profile" / f"step-{step:06}"

    def succeeds(what: str, call: Callable[[], None]) -> bool:
        with timed(what, times, "time/profile"):
            try:
                call()
            except InputError as error:
                log.say(f"Warning: {error}")
                return False
        return True

    records = succeeds("Starting the profile", lambda: actor.start_profile(folder, ranks=options.profile_ranks))
    yield times
    if records and succeeds("Writing the profile", actor.stop_profile):
        log.say(f"Saved the profile of step {step} in {folder}.")
