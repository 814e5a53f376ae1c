"""What a trainer needs of a sampler."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from megatron_rl.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Completion:
    """Attributes:
    tokens: Exactly what was sampled. A stop token is included if it was drawn, and never added.
    logprobs: Of each token, under the distribution that it was drawn from.
    routed_experts: If asked for, the experts that the prompt and the response went to, as a `Sample` takes them.
    """

    tokens: list[int]
    logprobs: list[float]
    stop_reason: Literal["stop", "length"]
    weight_version: int
    routed_experts: Tensor | None = None


class RolloutEngine(ABC):
    """Samples from the whole distribution. Top-k or top-p would bias every ratio against the trainer's log-probs.

    Attributes:
        temperature: For calls that give none. `update_weights` sets it to the worker's.
    """

    temperature: float = 1.0

    @abstractmethod
    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        *,
        samples_per_prompt: int = 1,
        max_new_tokens: int,
        temperature: float = 1.0,
        stop_token_ids: Sequence[int] | None = None,
        return_routes: bool = False,
    ) -> list[list[Completion]]:
        """Return a list of completions for each prompt. The stop tokens default to the model's own."""

    async def complete(
        self,
        prompt: Sequence[int],
        *,
        max_new_tokens: int,
        temperature: float = 1.0,
        stop_token_ids: Sequence[int] | None = None,
        return_routes: bool = False,
        affinity: int | None = None,
    ) -> Completion:
        """One completion, for a coroutine. Unless an engine does better, these run one at a time.

        Args:
            affinity: Calls with the same number go to the same replica, and so find each other's prefixes cached.
        """
        return self.generate(
            [prompt],
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            stop_token_ids=stop_token_ids,
            return_routes=return_routes,
        )[0][0]

    async def _complete_with_later_routes(self, prompt: Sequence[int], known: int, **options: Any) -> Completion:
        """Like `complete` with `return_routes`, less the first `known` rows. An engine may spare itself those."""
        whole = await self.complete(prompt, return_routes=True, **options)
        if whole.routed_experts is None:
            return whole
        return replace(whole, routed_experts=torch.as_tensor(whole.routed_experts)[known:])

    @abstractmethod
    def load_weights(self, buckets: Iterable[Mapping[str, Tensor]], *, version: int) -> None:
        """Replace all the weights, from the stream that `export_weights` yields."""


def check_request(prompts: Sequence[Sequence[int]], vocab_size: int, **numbers: float) -> None:
    for name, value in numbers.items():
        if not 0 < value < math.inf:
            raise InputError(f"{name}={value} must be positive.")
    for index, prompt in enumerate(prompts):
        ids = np.asarray(prompt.cpu() if isinstance(prompt, Tensor) else prompt)
        if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iuf" or not 0 <= ids.min() <= ids.max() < vocab_size:
            raise InputError(f"prompts[{index}] must hold at least one token id, all from 0 to {vocab_size - 1}.")
