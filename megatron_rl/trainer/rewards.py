"""The `reward` section of a run's config, and the names that it knows."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from megatron_rl.config import Section
from megatron_rl.trainer.attempts import Attempt, label_number, last_number, math

__all__ = ["REWARDS", "Attempt", "RewardConfig", "label_number", "last_number", "math"]

REWARDS = {"last_number": last_number, "math": math, "none": None}


class RewardConfig(Section):
    name: str = "auto"
    """The [reward](data.md#rewards): `math`, `last_number`, `none` or `module:function`. `auto` is `math` if the rows
    have labels, and otherwise `none`."""
    timeout: Annotated[float, Field(gt=0, le=1_000_000)] | Literal["auto"] | None = "auto"
    """Seconds to grade one response, in a separate process. `auto` is 30 for a shipped reward and 600 for your own.
    `null` calls the function in the driver, with no deadline."""
    workers: int = Field(default=1, gt=0, le=1024)
    """Grading processes, given a timeout. Each imports the reward's module and has its own copy of any state."""
    concurrency: Annotated[int, Field(gt=0, le=10_000)] | Literal["auto"] = "auto"
    """For an [async reward](data.md#async-rewards), the attempts that each process grades at once. `auto` is 64."""
    max_failed_fraction: Annotated[float, Field(ge=0, lt=1)] | Literal["auto"] = "auto"
    """The run stops if the reward or the episode fails on more than this share of a batch. `auto` is 0.1 if `name` is
    `auto` or `math`, and otherwise 0."""

    @property
    def deadline(self) -> float | None:
        if self.timeout != "auto":
            return self.timeout
        return 600.0 if ":" in self.name else 30.0

    @property
    def at_once(self) -> int:
        return 64 if self.concurrency == "auto" else self.concurrency

    @property
    def tolerance(self) -> float:
        if self.max_failed_fraction != "auto":
            return self.max_failed_fraction
        return 0.1 if self.name in ("auto", "math") else 0.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.deadline is None and self.workers > 1:
            raise ValueError("With no timeout the driver grades, so workers has no effect. Set timeout, or remove it.")
        return self
