"""A teacher on SGLang servers. It sends token ids, and checks the ids that come back."""

import operator
import os
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from megatron_rl.errors import InputError, RolloutError
from megatron_rl.packing.validate import check_samples
from megatron_rl.rollout.sglang.link import Link
from megatron_rl.rollout.sglang.replicas import Ask, Replicas, RequestOptions, describe, find_key
from megatron_rl.rollout.sglang.served_model import ServedModel
from megatron_rl.rollout.sglang.served_weights import check_served_weights
from megatron_rl.sample import Sample, TopK
from megatron_rl.weights.update import Seconds

_KEY_VARIABLE = "SGLANG_TEACHER_API_KEY"


class TeacherOptions(RequestOptions):
    timeout: Seconds = 1200.0
    """Seconds to wait for one reply. Time in the queue of a working server does not count."""


class SGLangTeacher:
    """Has the worker's methods of the same names, and reads `teacher_prompt` where a sample has one.

    The arguments are those of `SGLangEngine`. The options are `retries` and `max_requests`. `api_key` defaults to
    `$SGLANG_TEACHER_API_KEY`: a teacher may be someone else's, so it never gets the keys of the rollout servers.

    Attributes:
        model_path: Where the teacher's config and tokenizer are, for `check_tokenizers`.
    """

    def __init__(
        self,
        url: str | Sequence[str],
        *,
        api_key: str | None = None,
        model: str | os.PathLike[str] | None = None,
        timeout: float = 1200.0,
        **options: Any,
    ) -> None:
        checked, key = TeacherOptions(timeout=timeout, **options), find_key("api_key", api_key, _KEY_VARIABLE)
        servers = describe(
            url, timeout=checked.timeout, api_key=key, key_name=f"the teacher's api_key, ${_KEY_VARIABLE}"
        )
        if empty := next((server for server in servers if server.lacks_weights()), None):
            raise InputError(f"{empty.url} was started with load_format=dummy, and so has random weights.")
        served = ServedModel(servers, None if model is None else os.fspath(model))
        check_served_weights(servers, served, is_given=model is not None)
        self.model_path, self._vocab_size = served.path, served.text_config.vocab_size
        self._replicas = Replicas(servers, checked)

    def compute_teacher_logps(self, samples: Sequence[Sample], *, temperature: float) -> list[Tensor]:
        """Return the log-probs of the sampled tokens, with 0 where `loss_mask` is 0. Give the student's temperature."""
        found = self._score(samples, 0, temperature)
        return [logprobs.where(sample.trained, 0) for sample, (logprobs, _) in zip(samples, found, strict=True)]

    def compute_teacher_topk(self, samples: Sequence[Sample], k: int, *, temperature: float = 1.0) -> list[TopK]:
        """Return each sample's `teacher_topk`. Give the temperature of the loss that will read it."""
        if not 1 <= k <= self._vocab_size:
            raise InputError(f"k={k} must be from 1 to {self._vocab_size}.")
        return [TopK(ids=top[..., 1].long(), logprobs=top[..., 0]) for _, top in self._score(samples, k, temperature)]

    def _score(self, samples: Sequence[Sample], k: int, temperature: float) -> list[tuple[Tensor, Tensor]]:
        check_teacher_temperature("temperature", temperature)
        check_samples(samples, self._vocab_size)
        return self._replicas.ask_all([self._ask(index, sample, k) for index, sample in enumerate(samples)])

    def _ask(self, index: int, sample: Sample, k: int) -> Ask[tuple[Tensor, Tensor]]:
        prompt = (sample.prompt if sample.teacher_prompt is None else sample.teacher_prompt).tolist()
        response = sample.response.tolist()
        longest = min(server.facts["max_req_input_len"] for server in self._replicas.servers)
        if (length := len(prompt) + len(response)) > longest:
            raise InputError(f"samples[{index}] has {length} tokens, but the teacher takes at most {longest}.")
        # The first entry of a reply has no log-prob, so the prompt's last token is scored too, and dropped.
        scoring = {"return_logprob": True, "logprob_start_len": len(prompt) - 1, "top_logprobs_num": k}
        body = {"input_ids": prompt + response, "sampling_params": {"max_new_tokens": 0}, **scoring}
        # SGLang scores the vocabulary's last id rightly, but reports it as 0.
        ids = [(token, 0) if token == self._vocab_size - 1 else (token,) for token in response]

        async def ask(link: Link) -> tuple[Tensor, Tensor]:
            server, reply, reason = link.server, await link.generate(body), "its reply cannot be read"
            try:
                meta = reply["meta_info"]
                reason = meta["finish_reason"]
                sampled = _table(meta["input_token_logprobs"][1:]).view(len(response), 2)
                top = _table([entry for row in meta["input_top_logprobs"][1:] for entry in row] if k else [])
                if all(map(operator.contains, ids, sampled[:, 1].tolist())) and sampled.isfinite().all():
                    return sampled[:, 0].float(), top.view(len(response), k, 2)
            except (KeyError, TypeError, ValueError, RuntimeError):
                pass
            raise RolloutError(f"{server.url} did not score each token of samples[{index}]: {server.quote(reason)}.")

        return ask

    def shutdown(self) -> None:
        self._replicas.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.shutdown()


def check_teacher_temperature(name: str, temperature: float) -> None:
    if temperature != 1:
        raise InputError(
            f"{name}={temperature} cannot be honoured: SGLang scores given tokens at temperature 1, whatever it is "
            "asked. Use 1, or run the teacher on workers."
        )


def _table(entries: list[list[Any]]) -> Tensor:
    """From SGLang's `[logprob, id, text]` entries, to `[entries, 2]`."""
    return torch.tensor([entry[:2] for entry in entries], dtype=torch.float64)
