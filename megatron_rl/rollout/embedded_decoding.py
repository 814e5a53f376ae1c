"""Decode a batch of responses on a transformers model, one token at a time."""

import inspect
import math
from collections.abc import Sequence, Set
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from megatron_rl.kernels.exact.interface import ExactKernels
from megatron_rl.kernels.exact.logprobs import apply_temperature, log_softmax
from megatron_rl.rollout.base import Completion, Truncation, version_fields
from megatron_rl.rollout.routes import RouteRecorder
from megatron_rl.rollout.stops import StopMatcher


class Sampling(NamedTuple):
    """What the rows of one batch have in common."""

    temperature: float
    truncation: Truncation | None
    generator: torch.Generator
    return_routes: bool


@dataclass(eq=False)
class Row:
    """One response. Another thread may set `is_cancelled`."""

    prompt: tuple[int, ...]
    limit: int
    stop_tokens: Set[int]
    matcher: StopMatcher
    sampling: Sampling
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    routes: list[Tensor] = field(default_factory=list)
    stop_reason: Literal["stop", "length"] | None = None
    is_cancelled: bool = False

    @property
    def is_over(self) -> bool:
        return self.is_cancelled or self.stop_reason is not None

    def add(self, token: int, logprob: float, version: int) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)
        if token in self.stop_tokens or self.matcher.feed([token]):
            self.stop_reason = "stop"
        elif len(self.tokens) == self.limit:
            self.stop_reason = "length"

    def completion(self) -> Completion:
        assert self.stop_reason
        return Completion(
            tokens=self.tokens,
            logprobs=self.logprobs,
            stop_reason=self.stop_reason,
            routed_experts=torch.cat(self.routes) if self.routes else None,
            **version_fields(enumerate(self.versions)),
        )


def forward(model: Any, inputs: Tensor, **options: Any) -> Any:
    with torch.no_grad(), torch.autocast(inputs.device.type, enabled=False):  # whatever the caller has turned on
        return model(inputs, logits_to_keep=1, **options)


class Decoding:
    """Goes on from the tokens that the rows have, and is valid until the weights change.

    It reads each distinct prefix once, and drops each row from the batch when the row is over.
    """

    def __init__(self, model: Any, exact: ExactKernels | None, rows: Sequence[Row], version: int) -> None:
        self._model, self._exact, self._rows, self._version = model, exact, list(rows), version
        self._sampling = rows[0].sampling
        # transformers has renamed this argument. Its older releases ignore the new name, and its newer warn of the old.
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self._cache: Any = None
        prefixes = [(*row.prompt, *row.tokens) for row in rows]
        distinct = {prefix: at for at, prefix in enumerate(dict.fromkeys(prefixes))}
        width = max(map(len, distinct))
        self._inputs = self._tensor([[0] * (width - len(prefix)) + list(prefix) for prefix in distinct])
        self._mask = self._tensor([[0] * (width - len(prefix)) + [1] * len(prefix) for prefix in distinct])
        self._sources = [distinct[prefix] for prefix in prefixes]  # each row's place in the model's batch

    def step(self) -> None:
        """Give each row a token."""
        is_prefill = self._cache is None
        if not is_prefill and not self._keep_unfinished():
            return
        logits = self._next_logits()
        if is_prefill:
            self._cache.reorder_cache(self._tensor(self._sources))
            logits, self._mask = logits[self._sources], self._mask[self._sources]
        self._inputs, logprobs = self._draw(logits.float())
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        for row, token, logprob in zip(self._rows, self._inputs[:, 0].tolist(), logprobs, strict=True):
            row.add(token, logprob, self._version)

    def _keep_unfinished(self) -> bool:
        going = [at for at, row in enumerate(self._rows) if not row.is_over]
        if 0 < len(going) < len(self._rows):
            self._cache.reorder_cache(self._tensor(going))
            self._rows = [self._rows[at] for at in going]
            self._inputs, self._mask = self._inputs[going], self._mask[going]
        self._sources = list(range(len(going)))
        return bool(going)

    def _next_logits(self) -> Tensor:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -self._inputs.shape[1] :]
        caching = {"use_cache": True, self._cache_name: self._cache}
        with RouteRecorder(self._model) if self._sampling.return_routes else nullcontext() as recorder:
            output = forward(self._model, self._inputs, attention_mask=self._mask, position_ids=positions, **caching)
        if recorder is not None:
            routes = recorder.take(*self._inputs.shape)
            for row, source in zip(self._rows, self._sources, strict=True):
                # A position that is computed again, after an update, keeps the routes that it was sampled under.
                row.routes.append(routes[source, -1:].clone() if row.tokens else routes[source, -len(row.prompt) :])
        self._cache = output[self._cache_name]
        return output.logits[:, -1]

    def _draw(self, logits: Tensor) -> tuple[Tensor, list[float]]:
        """Return each row's next token, `[rows, 1]`, and its log-prob."""
        from transformers import TopKLogitsWarper, TopPLogitsWarper

        temperature, truncation, generator, _ = self._sampling
        if truncation is None:
            if self._exact:
                logprobs = log_softmax(self._exact, apply_temperature(logits, temperature))
            else:
                logprobs = (logits / temperature).log_softmax(-1)
            tokens = torch.multinomial(logprobs.exp(), 1, generator=generator)
            return tokens, logprobs.gather(1, tokens)[:, 0].tolist()
        unknown = [math.nan] * len(logits)
        if truncation.top_k == 1:  # the warper would keep every token that ties for the first place
            return logits.argmax(-1, keepdim=True), unknown
        warpers: list[Any] = [TopKLogitsWarper(int(truncation.top_k))] if truncation.top_k > 0 else []
        warpers += [TopPLogitsWarper(truncation.top_p)] if truncation.top_p < 1 else []
        logits = logits / temperature
        for warper in warpers:
            logits = warper(None, logits)
        return torch.multinomial(logits.softmax(-1), 1, generator=generator), unknown

    def _tensor(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, device=self._model.device)
