"""A rollout engine on transformers, in the caller's process: no server and no extra dependency, for small models."""

import inspect
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from megatron_rl.bridges.checkpoint import HFCheckpoint
from megatron_rl.bridges.placeholders import read_placeholders_as_text
from megatron_rl.bridges.registry import read_config
from megatron_rl.compat.exact_transformers import use_exact_sampling
from megatron_rl.device import resolve
from megatron_rl.errors import InputError, RolloutError
from megatron_rl.kernels.exact.interface import ExactKernels
from megatron_rl.kernels.exact.logprobs import apply_temperature, log_softmax
from megatron_rl.kernels.exact_coverage import check_coverage
from megatron_rl.kernels.sets import choose_kernels
from megatron_rl.rollout.base import Completion, RolloutEngine, Truncation, check_count, check_request
from megatron_rl.rollout.embedded_weights import load_model, update_model
from megatron_rl.rollout.routes import RouteRecorder


class _Reply(NamedTuple):
    limit: int
    tokens: list[int]
    logprobs: list[float]
    routes: list[Tensor]  # of each forward pass; the first starts with those of the padding


class EmbeddedEngine(RolloutEngine):
    """Ignores the sampling settings of generation_config.json, and draws from a random generator of its own.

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
        # transformers has renamed this argument. Its older releases ignore the new name, and its newer warn of the old.
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self.true_on_policy = true_on_policy
        self._exact: ExactKernels | None = None
        if true_on_policy:
            kernels = choose_kernels(self._device, true_on_policy=True)
            use_exact_sampling(self._model, kernels)
            self._exact = kernels.exact
        self.generator = torch.Generator(self._device).manual_seed(seed)
        self._version: int | None = 0
        self._is_shut_down = False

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
        try:
            with RouteRecorder(self._model) as recorder:
                self._forward(self._tensor([[0]]))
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
        return_routes: bool = False,
        truncation: Truncation | None = None,
    ) -> list[list[Completion]]:
        if self._version is None:
            raise InputError("The last weight update did not finish, so the weights are mixed. Update them again.")
        temperature = self._or_default(temperature)
        limits = check_request(prompts, self._text_config.vocab_size, samples_per_prompt, max_new_tokens, temperature)
        for at, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
            if self._exact and len(prompt) + limit > self._exact.longest:
                raise InputError(
                    f"prompts[{at}] and its response may have {len(prompt) + limit} tokens, but on this device "
                    f"true_on_policy covers up to {self._exact.longest}. Shorten the prompt, or lower max_new_tokens."
                )

        stops = set(self.stop_token_ids if stop_token_ids is None else stop_token_ids)
        rows = [tuple(map(int, prompt)) for prompt in prompts for _ in range(samples_per_prompt)]
        replies = [_Reply(limit, [], [], []) for limit in limits for _ in range(samples_per_prompt)]
        with RouteRecorder(self._model) if return_routes else nullcontext() as recorder:
            for start in range(0, len(rows), self._batch_size):
                batch = slice(start, start + self._batch_size)
                self._decode(rows[batch], replies[batch], temperature, truncation, stops, recorder)
        flat = [
            Completion(
                tokens=reply.tokens,
                logprobs=reply.logprobs,
                stop_reason="stop" if reply.tokens[-1] in stops else "length",
                weight_version=self._version,
                routed_experts=torch.cat(reply.routes)[1 - len(prompt) - len(reply.tokens) :]
                if return_routes
                else None,
            )
            for prompt, reply in zip(rows, replies, strict=True)
        ]
        return [flat[start : start + samples_per_prompt] for start in range(0, len(flat), samples_per_prompt)]

    def _forward(self, inputs: Tensor, **options: Any) -> Any:
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):  # whatever the caller has turned on
            return self._model(inputs, logits_to_keep=1, **options)

    def _decode(
        self,
        prompts: Sequence[tuple[int, ...]],
        replies: list[_Reply],
        temperature: float,
        truncation: Truncation | None,
        stops: set[int],
        recorder: RouteRecorder | None,
    ) -> None:
        """Fill the replies. Read each distinct prompt once, and drop each row from the batch when it stops."""
        distinct = list(dict.fromkeys(prompts))
        width = max(map(len, distinct))
        inputs = self._tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in distinct])
        mask = self._tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in distinct])
        active, cache = replies, None
        sources = [distinct.index(prompt) for prompt in prompts]  # each active reply's row in the model's batch
        for step in range(max(reply.limit for reply in replies)):
            if self._is_shut_down:
                raise RolloutError("The engine has been shut down.")
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -inputs.shape[1] :]
            caching = {"use_cache": True, self._cache_name: cache}
            output = self._forward(inputs, attention_mask=mask, position_ids=positions, **caching)
            if recorder is not None:
                routes = recorder.take(*inputs.shape)
                for reply, row in zip(active, sources, strict=True):
                    reply.routes.append(routes[row])
            logits, cache = output.logits[:, -1], output[self._cache_name]
            if step == 0:
                cache.reorder_cache(self._tensor(sources))
                logits, mask = logits[sources], mask[sources]
            inputs, logprobs = self._draw(logits.float(), temperature, truncation)
            for reply, token, logprob in zip(active, inputs[:, 0].tolist(), logprobs, strict=True):
                reply.tokens.append(token)
                reply.logprobs.append(logprob)
            going = [row for row, one in enumerate(active) if one.tokens[-1] not in stops and step + 1 < one.limit]
            if not going:
                break
            if len(going) < len(active):
                cache.reorder_cache(self._tensor(going))
                active, inputs, mask = [active[row] for row in going], inputs[going], mask[going]
            sources, mask = list(range(len(active))), torch.nn.functional.pad(mask, (0, 1), value=1)

    def _draw(self, logits: Tensor, temperature: float, truncation: Truncation | None) -> tuple[Tensor, list[float]]:
        """Return each row's next token, `[rows, 1]`, and its log-prob."""
        from transformers import TopKLogitsWarper, TopPLogitsWarper

        if truncation is None:
            if self._exact:
                logprobs = log_softmax(self._exact, apply_temperature(logits, temperature))
            else:
                logprobs = (logits / temperature).log_softmax(-1)
            tokens = torch.multinomial(logprobs.exp(), 1, generator=self.generator)
            return tokens, logprobs.gather(1, tokens)[:, 0].tolist()
        unknown = [math.nan] * len(logits)
        if truncation.top_k == 1:  # the warper would keep every token that ties for the first place
            return logits.argmax(-1, keepdim=True), unknown
        warpers: list[Any] = [TopKLogitsWarper(int(truncation.top_k))] if truncation.top_k > 0 else []
        warpers += [TopPLogitsWarper(truncation.top_p)] if truncation.top_p < 1 else []
        logits = logits / temperature
        for warper in warpers:
            logits = warper(None, logits)
        return torch.multinomial(logits.softmax(-1), 1, generator=self.generator), unknown

    def load_weights(self, buckets: Iterable[Mapping[str, Tensor]], *, version: int) -> None:
        self._version = None
        update_model(self._model, buckets)
        self._version = version

    def shutdown(self) -> None:
        """End a generation that another thread is running, at its next token, and refuse later ones."""
        self._is_shut_down = True

    def _tensor(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, device=self._device)
