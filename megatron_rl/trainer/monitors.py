"""The `log` section of a run's config, and the dashboards that it turns on."""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from megatron_rl.config import Section
from megatron_rl.errors import InputError
from megatron_rl.trainer.extras import import_extra


class LogConfig(Section):
    tensorboard: bool = False
    """Also log to TensorBoard, in `output_dir/tensorboard`. It needs the extra `tensorboard`."""
    wandb_project: str | None = Field(default=None, min_length=1)
    """Also log to this Weights & Biases project. It needs the extra `wandb`, and reads the `WANDB_*` variables."""
    wandb_samples: bool = False
    """Also send W&B each step's best and worst response, with its prompt and label."""
    transcripts: bool = False
    """Save [every attempt of each step and evaluation](data.md#transcripts), in `output_dir/transcripts`."""
    peak_tflops: PositiveFloat | None = None
    """One device's peak dense TFLOPS in the model's dtype. With it, the run reports `perf/mfu`."""
    profile_step: PositiveInt | None = None
    """Record a [torch profile](monitoring.md#profiling-a-step) of this step, in `output_dir/profile`."""
    profile_ranks: list[NonNegativeInt] | None = Field(default=None, min_length=1)
    """The ranks that record it. By default, one rank of each pipeline stage does."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.wandb_samples and not self.wandb_project:
            raise ValueError("wandb_samples has no effect without wandb_project.")
        if self.profile_ranks and not self.profile_step:
            raise ValueError("profile_ranks has no effect without profile_step.")
        return self


class Monitor(Protocol):
    """Making one checks that its package is there, and writes nothing."""

    def start(self, folder: Path, config: dict[str, Any], resumed_step: int | None) -> None: ...

    def write(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None: ...

    def close(self) -> None: ...


def make_monitors(config: LogConfig) -> list[Monitor]:
    monitors: list[Monitor] = [TensorBoard()] if config.tensorboard else []
    return [*monitors, WandB(config.wandb_project, config.wandb_samples)] if config.wandb_project else monitors


class TensorBoard:
    def __init__(self) -> None:
        import_extra("tensorboard", extra="tensorboard", needed_by="log.tensorboard")

    def start(self, folder: Path, config: dict[str, Any], resumed_step: int | None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        purged = None if resumed_step is None else resumed_step + 1
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=purged)

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        for name, text in texts.items():
            self._writer.add_text(name, "    " + text.replace("\n", "\n    "), step)  # as code, not as Markdown

    def close(self) -> None:
        self._writer.close()


class WandB:
    def __init__(self, project: str, sends_samples: bool) -> None:
        self._sends_samples = sends_samples
        self._project, self._wandb = project, import_extra("wandb", extra="wandb", needed_by="log.wandb_project")

    def start(self, folder: Path, config: dict[str, Any], resumed_step: int | None) -> None:
        if not (saved := folder / "wandb" / "run-id").exists():  # a new run has moved the last one's aside
            saved.parent.mkdir(exist_ok=True)
            saved.write_text(uuid.uuid4().hex[:12])
        # The terminal's warnings quote rows and responses, and W&B would upload those, and the code, by itself.
        settings = self._wandb.Settings(console="off", save_code=False, disable_git=True)
        try:
            self._run = self._wandb.init(
                project=self._project,
                dir=folder,
                config=config,
                id=saved.read_text(),
                resume="allow",
                settings=settings,
            )
        except self._wandb.Error as error:
            raise InputError(f"log.wandb_project={self._project!r} cannot be opened: {error}") from error
        # W&B's own step cannot go back, as a resumed run's does.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({**metrics, "step": step})

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        if self._sends_samples:
            table = self._wandb.Table(columns=list(texts), data=[list(texts.values())])
            self._run.log({"samples": table, "step": step})

    def close(self) -> None:
        self._run.finish()
