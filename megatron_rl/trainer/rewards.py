"""The `reward` section of a run's config, and the names that it knows."""

from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from megatron_rl.config import Section
from megatron_rl.trainer.attempts import Attempt, label_number, last_number, math

__all__ = ["REWARDS", "Attempt", "RewardConfig", "label_number", "last_number", "math"]

REWARDS = {"last_number": last_number, "math": math, "none": None}


class RewardConfig(Section):
    name: str = "auto"
    """`last_number`, `math`, `none`, or `module:function` from an `Attempt` to a number. `auto` is the first if the
    rows have labels, and otherwise `none`."""
    timeout: PositiveFloat | None = 30.0
    """Seconds for one response, in a process of its own. None calls the function in the driver, with no deadline."""
    workers: PositiveInt = 1
    """How many processes grade at once."""
    max_failed_fraction: float = Field(default=0.1, ge=0, lt=1)
    """The run stops if the reward fails on more than this share of a batch."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.timeout is None and self.workers > 1:
            raise ValueError("timeout=null grades in the driver, so workers has no effect. Remove one of them.")
        return self
