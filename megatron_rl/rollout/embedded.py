"""A rollout engine on transformers, in the caller's process: no server and no extra dependency, for small models."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from megatron_rl.bridges.checkpoint import HFCheckpoint
from megatron_rl.bridges.placeholders import read_placeholders_as_text
from megatron_rl.bridges.registry import read_config
from megatron_rl.compat.exact_transformers import use_exact_sampling
from megatron_rl.device import resolve
from megatron_rl.errors import InputError
from megatron_rl.kernels.exact.interface import ExactKernels
from megatron_rl.kernels.exact_coverage import check_coverage
from megatron_rl.kernels.sets import choose_kernels
from megatron_rl.progress import counting
from megatron_rl.rollout.base import Completion, RolloutEngine, Truncation, check_count, check_request
from megatron_rl.rollout.embedded_access import ModelAccess
from megatron_rl.rollout.embedded_decoding import Decoding, Row, Sampling, forward
from megatron_rl.rollout.embedded_rounds import Report, Rounds
from megatron_rl.rollout.embedded_weights import load_model, update_model
from megatron_rl.rollout.routes import RouteRecorder
from megatron_rl.rollout.stops import Stop, StopStrings
from megatron_rl.weights.sender import Interruptible

_SEEDED: "ContextVar[tuple[EmbeddedEngine, torch.Generator] | None]" = ContextVar("seeded", default=None)


class EmbeddedEngine(RolloutEngine, Interruptible):
    """Ignores the sampling settings of generation_config.json, and draws from a random generator of its own.

    It is safe to use from several threads.

    Args:
        path: A hub name or a folder.
        batch_size: How many responses are decoded at once.
        true_on_policy: Run the forward kernels of a worker that has this option, so that the log-probs are equal.

    Attributes:
        dtype: Of the weights and activations.
        true_on_policy: As given.
        generator: Every draw comes from it, so its state is all that a checkpoint needs of the engine. Provisional.
    """

    def __init__(
        self,
        path: str,
        *,
        dtype: Literal["bfloat16", "float32"] = "bfloat16",
        device: Literal["auto", "cpu", "cuda"] = "auto",
        batch_size: int = 64,
        seed: int = 0,
        true_on_policy: bool = False,
    ) -> None:
        self._batch_size, self.dtype = check_count("batch_size", batch_size), dtype
        seed = check_count("seed", seed, 2**64 - 1, least=-(2**63))
        self._device = torch.device(resolve(device, has_gpu=torch.cuda.is_available()))
        config = read_config((checkpoint := HFCheckpoint(str(path))).folder)
        if true_on_policy:
            check_coverage(config)
        read_placeholders_as_text(config)
        model = load_model(checkpoint, config, getattr(torch, dtype))
        self._model = model.to(self._device).eval().requires_grad_(False)
        self._text_config = model.config.get_text_config(decoder=True)
        self.true_on_policy = true_on_policy
        self._exact: ExactKernels | None = None
        if true_on_policy:
            kernels = choose_kernels(self._device, true_on_policy=True)
            use_exact_sampling(self._model, kernels)
            self._exact = kernels.exact
        self.generator = torch.Generator(self._device).manual_seed(seed)
        self._version: int | None = 0
        self._loads = 0
        self._stop_strings = StopStrings(str(checkpoint.folder if os.path.isdir(os.path.expanduser(path)) else path))
        self._access, self._rounds = ModelAccess(), Rounds(self._batch_size)

    @property
    def stop_token_ids(self) -> list[int]:
        """The model's own end-of-sequence tokens."""
        ids = self._model.generation_config.eos_token_id
        return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)

    @property
    def context_tokens(self) -> int:
        """The most tokens that the model is made for, in a prompt and its response together. It is not enforced."""
        config = self._text_config
        if (positions := getattr(config, "max_position_embeddings", None)) is None:
            return sys.maxsize
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") not in ("linear", "dynamic", "yarn"):  # with the others, the config states the result
            return positions
        unscaled = rope.get("original_max_position_embeddings") or positions
        return max(positions, int(unscaled * (rope.get("factor") or 1)))

    @cached_property
    def can_return_routes(self) -> bool:
        with self._access.request(), self._access.turn():
            try:
                with RouteRecorder(self._model) as recorder:
                    forward(self._model, torch.tensor([[0]], device=self._model.device))
                    recorder.take(1, 1)
            except InputError:
                return False
        return True

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        *,
        samples_per_prompt: int = 1,
        max_new_tokens: int | Sequence[int],
        temperature: float | None = None,
        stop_token_ids: Sequence[int] | None = None,
        stop: str | Sequence[str] | None = None,
        return_routes: bool = False,
        truncation: Truncation | None = None,
    ) -> list[list[Completion]]:
        options = temperature, stop_token_ids, stop, return_routes, truncation
        rows = self._rows(prompts, samples_per_prompt, max_new_tokens, *options)
        drawn: dict[Row, Completion] = {}
        with (
            counting("responses", lambda: len(drawn), len(rows)),
            counting("tokens", lambda: sum(len(row.tokens) for row in rows)),
        ):
            self._decode(rows, drawn.update)
        flat = [drawn[row] for row in rows]
        return [flat[start : start + samples_per_prompt] for start in range(0, len(flat), samples_per_prompt)]

    async def complete(
        self,
        prompt: Sequence[int],
        *,
        max_new_tokens: int,
        temperature: float | None = None,
        stop_token_ids: Sequence[int] | None = None,
        stop: str | Sequence[str] | None = None,
        return_routes: bool = False,
        affinity: int | None = None,
        truncation: Truncation | None = None,
    ) -> Completion:
        """One completion, for a coroutine. The calls of one event loop are decoded in batches, in another thread."""
        options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": temperature, "stop": stop}
        options |= {"stop_token_ids": stop_token_ids, "return_routes": return_routes, "truncation": truncation}
        if type(self).generate is not EmbeddedEngine.generate:  # a subclass's own must see every turn
            return await super().complete(prompt, **options)
        return (await self._complete_group(prompt, 1, **options))[0]

    async def _complete_group(
        self, prompt: Sequence[int], count: int, *, affinity: int | None = None, **options: Any
    ) -> list[Completion]:
        """Like `complete`, for `count` samples that share their prefill."""
        return await self._rounds.complete(self._rows([prompt], count, **options), self._decode)

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        """Calls from this context draw from a generator of their own, in batches of their own."""
        earlier = _SEEDED.set((self, torch.Generator(self._model.device).manual_seed(seed)))
        try:
            yield
        finally:
            _SEEDED.reset(earlier)

    def _rows(
        self,
        prompts: Sequence[Sequence[int]],
        count: int,
        max_new_tokens: int | Sequence[int],
        temperature: float | None = None,
        stop_token_ids: Sequence[int] | None = None,
        stop: Stop = None,
        return_routes: bool = False,
        truncation: Truncation | None = None,
    ) -> list[Row]:
        temperature = self._or_default(temperature)
        limits = check_request(prompts, self._text_config.vocab_size, count, max_new_tokens, temperature)
        for at, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
            if self._exact and len(prompt) + limit > self._exact.longest:
                raise InputError(
                    f"prompts[{at}] and its response may have {len(prompt) + limit} tokens, but on this device "
                    f"true_on_policy covers up to {self._exact.longest}. Shorten the prompt, or lower max_new_tokens."
                )
        stops = set(map(int, self.stop_token_ids if stop_token_ids is None else stop_token_ids))
        new_matcher, seeded = self._stop_strings.matchers(stop), _SEEDED.get()
        generator = seeded[1] if seeded and seeded[0] is self else self.generator
        sampling = Sampling(temperature, truncation, generator, bool(return_routes))
        return [
            Row(prompt, limit, stops, new_matcher(), sampling)
            for prompt, limit in zip((tuple(map(int, prompt)) for prompt in prompts), limits, strict=True)
            for _ in range(count)
        ]

    def _decode(self, rows: Sequence[Row], report: Report) -> None:
        """After each token, report the rows that it has ended."""
        device = self._model.device  # each thread has its own current GPU, on which Triton launches
        with self._access.request(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            for start in range(0, len(rows), self._batch_size):
                self._decode_batch(rows[start : start + self._batch_size], report)

    def _decode_batch(self, rows: Sequence[Row], report: Report) -> None:
        decoding, loads = None, None
        while rows := [row for row in rows if not row.is_over]:
            with self._access.turn():
                if self._version is None:
                    raise InputError(
                        "The last weight update did not finish, so the weights are mixed. Update them again."
                    )
                if decoding is None or loads != self._loads:  # the old weights made the cache
                    decoding, loads = Decoding(self._model, self._exact, rows, self._version), self._loads
                decoding.step()
            if ended := {row: row.completion() for row in rows if row.stop_reason}:
                report(ended)

    def _held(self, interrupt: bool) -> AbstractContextManager[None]:
        return self._access.update(interrupt, is_mixed=lambda: self._version is None)

    def load_weights(self, buckets: Iterable[Mapping[str, Tensor]], *, version: int) -> None:
        with self._held(interrupt=False):
            self._version, self._loads = None, self._loads + 1
            update_model(self._model, buckets)
            self._version = version

    def shutdown(self) -> None:
        """End every generation at its next token, wait for the threads that run them, and refuse later ones."""
        self._access.close()
        self._rounds.close()
