"""What a user's own estimator is given."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_rl.advantages import groups, tokens
from megatron_rl.sample import Sample


class AdvantageBatch:
    """All the samples of one step. Every list has one entry for each sample.

    Args:
        rewards: Each is one number, or one number for each response token.

    Attributes:
        episodes: An id that the samples of one attempt share.
    """

    def __init__(self, samples: Sequence[Sample], rewards: Sequence[Any], episodes: Sequence[Hashable]) -> None:
        self.samples, self.episodes, self.groups = tuple(samples), list(episodes), [one.group for one in samples]
        self._rewards, self._rewards_were_read = rewards, False

    @cached_property
    def rewards(self) -> list[float]:
        """Each sample's reward, less any KL penalty."""
        self._rewards_were_read = True
        return [torch.as_tensor(reward, dtype=torch.float64).sum().item() for reward in self._rewards]

    @cached_property
    def token_rewards(self) -> list[Tensor]:
        """For each response token: the sample's reward at the last trained token, less any KL penalty at each."""
        self._rewards_were_read = True
        return list(map(tokens.unmask, self.samples, tokens.token_rewards(self.samples, self._rewards)))

    def per_group(self, estimator: Callable[[np.ndarray], Any], values: Iterable[float] | None = None) -> list[float]:
        """Call `estimator` on each group, with one value for each episode, and give each sample its episode's result.

        Args:
            values: One for each sample, of which an episode has the mean. The default is `rewards`.
        """
        return groups.per_group(estimator, self.rewards if values is None else values, self.groups, self.episodes)
