"""The update that every system makes: on-policy GRPO as a mean over all response tokens, clipping, and AdamW.

Two of AdamW's numbers make that update checkable, and save none of its arithmetic. The learning rate is 0, so every
update starts from the checkpoint's weights. The first beta is 0, so afterwards the first moment is the very gradient
that the timed update applied.
"""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

LEARNING_RATE = 0.0
BETAS = (0.0, 0.999)
CLIP = 1.0


@dataclass(frozen=True)
class Setup:
    """Attributes:
    max_tokens: In a micro-batch of a system that packs. None leaves the worker its default.
    micro_batch: TRL's samples per forward pass.
    generation_batch: The samples whose prompts TRL pads to one length. None is the whole step.
    """

    model: str
    device: str = "cpu"
    dtype: str = "float32"
    max_tokens: int | None = None
    micro_batch: int = 1
    generation_batch: int | None = None


class Update(NamedTuple):
    seconds: float
    grad_norm: float


class System(ABC):
    """Takes the dicts of `make_workload`."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @abstractmethod
    def step(self, samples: list[dict]) -> float:
        """Make one update, and return the gradient's norm before clipping."""

    @abstractmethod
    def first_moments(self) -> dict[str, Tensor]:
        """Return AdamW's, under transformers' names."""

    def close(self) -> None:  # noqa: B027
        """Let go of all that another system in this process would need."""

    def update(self, samples: list[dict]) -> Update:
        started = time.perf_counter()
        norm = self.step(samples)
        torch.get_device_module(self.setup.device).synchronize()
        return Update(time.perf_counter() - started, norm)

    def gradient(self, last: Update) -> dict[str, Tensor]:
        """Return the last update's gradient as it was before clipping, which would hide a wrong scale."""
        return {name: moment * max(1, last.grad_norm / CLIP) for name, moment in self.first_moments().items()}


def surrogate(logprobs: Tensor, advantages: Tensor | float) -> Tensor:
    """Return the sum of GRPO's clipped objective over these tokens, for the systems that bring no loss."""
    ratio = (logprobs - logprobs.detach()).exp()
    return torch.maximum(-ratio * advantages, -ratio.clamp(0.8, 1.2) * advantages).sum()
