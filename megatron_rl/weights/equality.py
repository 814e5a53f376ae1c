"""What True On-Policy mode demands of a weight update: the mode on both sides, one dtype, and equal log-probs.

An engine with a sender proves the log-probs in that sender. This file has the proof for an engine that takes a stream.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from megatron_rl.config import WorkerConfig
from megatron_rl.errors import InputError, RolloutError
from megatron_rl.weights.connections import Connections
from megatron_rl.weights.sender import Report, WeightSender
from megatron_rl.weights.source import WeightSource

_PROMPT, _DRAWN_TOKENS = (0, 1, 2, 3), 12


class ExactLoader(Protocol):
    generator: torch.Generator

    def generate(self, prompts: Sequence[Sequence[int]], **options: Any) -> Any: ...


_PROVEN: "weakref.WeakSet[ExactLoader]" = weakref.WeakSet()


def check_same_mode(config: WorkerConfig, engine: Any) -> None:
    name, is_exact = type(engine).__name__, getattr(engine, "true_on_policy", False)  # a user's engine need not have it
    if config.true_on_policy != is_exact:
        raise InputError(
            f"The worker has true_on_policy={config.true_on_policy} and the {name} has true_on_policy={is_exact}, so "
            "their log-probs would differ. Give both the same value."
        )
    if is_exact and engine.dtype != config.model.dtype:
        raise InputError(
            f"True On-Policy mode needs one dtype, but the worker has {config.model.dtype} and the {name} has "
            f"{engine.dtype}. Start the engine with the worker's dtype."
        )


def inequality(ours: Tensor, theirs: Tensor) -> str | None:
    """Say how two lists of log-probs differ, if they do."""
    if torch.equal(ours, theirs):
        return None
    gap = float((ours - theirs).abs().max())
    return f"{int((ours != theirs).sum())} of {len(ours)} log-probs differ, by up to {gap:.3g}"


def prove_equal(engine: ExactLoader, run_sender: Callable[[WeightSender], Report], max_tokens: int) -> None:
    """After an engine's first update, the worker must give a response of that engine the engine's own log-probs."""
    comparison = _Comparison([], [])
    if engine not in _PROVEN:
        prompt, state = _PROMPT[: max_tokens // 2 or 1], engine.generator.get_state()
        count = min(_DRAWN_TOKENS, max(max_tokens - len(prompt), 1))
        try:
            [[drawn]] = engine.generate([prompt], max_new_tokens=count, temperature=1.0, stop_token_ids=[])
        finally:
            engine.generator.set_state(state)  # a resumed run must draw what an unbroken run draws
        comparison = _Comparison([*prompt, *drawn.tokens], drawn.logprobs)
    run_sender(comparison)  # under torchrun rank 0's engine decides, so every rank takes part each time
    _PROVEN.add(engine)


@dataclass(frozen=True)
class _Comparison:
    """A sender that sends nothing. `logprobs` are the engine's, of the last of the `tokens`."""

    tokens: list[int]
    logprobs: list[float]

    def send(self, source: WeightSource, connections: Connections, version: int) -> Report:
        if self.tokens and source.scorer:
            ours = source.scorer.logprobs(self.tokens)[-len(self.logprobs) :]
            if how := inequality(ours, torch.tensor(self.logprobs, dtype=torch.float32)):
                raise RolloutError(
                    f"True On-Policy mode needs the engine's log-probs to equal the worker's, but {how}. Check that "
                    "both have the same config.json, and run on the same kind of device."
                )
        return Report(urls=[], sent_bytes=0)
