"""The `reward` section of a run's config, and the names that it knows."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from megatron_rl.config import Section
from megatron_rl.trainer.attempts import Attempt, label_number, last_number, math

__all__ = ["REWARDS", "Attempt", "RewardConfig", "label_number", "last_number", "math"]

REWARDS = {"last_number": last_number, "math": math, "none": None}


class RewardConfig(Section):
    name: str = "auto"
    """`last_number`, `math`, `none`, or `module:function` from an `Attempt` to a number. `auto` is the first if the
    rows have labels, and otherwise `none`."""
    timeout: PositiveFloat | Literal["auto"] | None = "auto"
    """Seconds for one response, in a process of its own. None calls the function in the driver, with no deadline.
    `auto` is 30 for `math`, and otherwise None."""
    workers: PositiveInt = 1
    """How many processes grade at once."""
    max_failed_fraction: Annotated[float, Field(ge=0, lt=1)] | Literal["auto"] = "auto"
    """The run stops if the reward fails on more than this share of a batch. `auto` is 0.1 for `math`, otherwise 0."""

    @property
    def deadline(self) -> float | None:
        return self.timeout if self.timeout != "auto" else 30.0 if self.name == "math" else None

    @property
    def tolerance(self) -> float:
        return self.max_failed_fraction if self.max_failed_fraction != "auto" else 0.1 if self.name == "math" else 0.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.deadline is None and self.workers > 1:
            raise ValueError("With no timeout the driver grades, so workers has no effect. Set timeout, or remove it.")
        return self
