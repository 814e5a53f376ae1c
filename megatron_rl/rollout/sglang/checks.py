"""Proof that an update fits a server, and that the server took it.

A wrong shape kills a server, and a name that it does not know is dropped with a reply of 200.
"""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_rl.bridges.served_names import NEVER_SENT
from megatron_rl.compat.sglang.later_stages import LATER_STAGES
from megatron_rl.errors import InputError, RolloutError
from megatron_rl.rollout.base import RolloutEngine
from megatron_rl.rollout.sglang.completions import sampling_params
from megatron_rl.rollout.sglang.server import Refused, Server
from megatron_rl.weights.equality import inequality

_PROBE_TOKENS = 32
Checksums = dict[str, str]


def check_server(server: Server) -> None:
    if server.facts["dp_size"] != 1:
        raise InputError(f"{server.url} has dp_size above 1, which takes no weights. Start one server per replica.")
    if server.facts["quantization"]:
        raise InputError(
            f"{server.url} is quantized ({server.facts['quantization']}), and so takes no weights. "
            "Serve a bf16, fp32 or block-FP8 copy of the model, without a flag that quantizes it, or launch the server "
            "with load_format=dummy, so that it starts unquantized and without weights."
        )


def check_exact_server(server: Server) -> None:
    if not server.facts["true_on_policy"]:
        raise InputError(
            f"{server.url} runs SGLang's own kernels, so its log-probs cannot equal the trainer's. Start it with "
            "megatron_rl/compat/sglang/serve.py --true-on-policy, or have the engine launch it."
        )


def check_provable(server: Server) -> None:
    if server.facts["pp_size"] > 1 and not server.facts["megatron_rl_plugin"]:
        raise InputError(
            f"{server.url} has pp_size above 1, and only its first stage gives the checksums that verify='all' needs. "
            "Start it with megatron_rl/compat/sglang/serve.py, or set verify='logprobs'."
        )


def checksums(server: Server) -> Checksums:
    """Return one for each tensor of each of the server's ranks, under SGLang's own names."""
    try:
        ranks = server.call("/weights_checker", {"action": "checksum", "selector": "target"})["ranks"]
        if ranks[0]["parallelism_info"][0]["pp_size"] > 1:
            ranks += server.call("/weights_checker", {"action": LATER_STAGES})["ranks"]
    except Refused as error:
        if error.status not in (400, 404):
            raise
        raise RolloutError(f"{error} For a server that gives no checksums, set verify='logprobs'.") from None
    # Groups of attention DP may answer in any order.
    by_rank = {rank["parallelism_info"][0]["rank"]: rank["checksums"] for rank in ranks}
    return {f"{name} of rank {at}": digest for at in sorted(by_rank) for name, digest in by_rank[at].items()}


def scramble(server: Server) -> None:
    """Fill the weights with noise, which is new each time. What no update holds is left alone, as is a draft model."""
    server.call("/weights_checker", {"action": "reset_tensors", "selector": "target", "skip_tensor_list": NEVER_SENT})


def check_same(url: str, first: Checksums, second: Checksums) -> None:
    if missed := [name for name in first if first[name] != second[name]]:
        raise RolloutError(
            f"{url} accepted the update, but {len(missed)} of its tensors were not wholly written: "
            f"{missed[:4]}. They now hold noise. Its model takes other names than the checkpoint's."
        )


def push_with_proof(push: Callable[[], object], on_unproven: Callable[[Callable[[Server], Any]], list[Any]]) -> None:
    """If pushing onto noise gives the checksums that a server had before, the push has written every element.

    At the start of a run, those are the checksums of its own load. Otherwise a second push must repeat the first's.

    Args:
        on_unproven: Runs an action on each server that has to give the proof, and returns the results.
    """
    earlier = on_unproven(checksums)
    on_unproven(scramble)
    push()
    if (first := on_unproven(checksums)) != earlier:
        on_unproven(scramble)
        push()
        urls = on_unproven(lambda server: server.url)
        for url, *both in zip(urls, first, on_unproven(checksums), strict=True):
            check_same(url, *both)


def probe_tokens(vocab_size: int, most: int) -> list[int]:
    return random.Random(0).choices(range(vocab_size), k=min(_PROBE_TOKENS, most))


class Probe(NamedTuple):
    """The trainer's log-probs of all of `tokens` but the first, in its `dtype`.

    With `true_on_policy` a server must give the same bits, and otherwise it may differ by rounding.
    """

    tokens: list[int]
    logprobs: Tensor
    dtype: str
    adapter: str | None
    true_on_policy: bool = False

    def check(self, server: Server) -> None:
        theirs = self._score(server, self.tokens)
        if self.true_on_policy:
            _check_equal(server, "its prefill and the trainer", theirs, self.logprobs)
            self._check_decoding(server)
            return
        share = RolloutEngine.gap_share(self.dtype, "fp8" if server.facts.get("fp8") else server.facts["dtype"])
        gap, limit = float((theirs - self.logprobs).abs().mean()), share * float(self.logprobs.std(correction=0)) + 1e-4
        if not gap <= limit:
            raise Refused(
                f"{server.url} accepted the update, but its log-probs differ from the trainer's by {gap:.3g} on "
                f"average, where {limit:.3g} would be rounding. Check that it serves the same model and config.json.",
                status=200,
            )

    def _score(self, server: Server, tokens: list[int]) -> Tensor:
        body = {"input_ids": tokens, "sampling_params": {"max_new_tokens": 0}, "lora_path": self.adapter}
        reply = server.call("/generate", {**body, "return_logprob": True, "logprob_start_len": 0}, admin=False)
        return _logprobs(reply["meta_info"]["input_token_logprobs"][1:])

    def _check_decoding(self, server: Server) -> None:
        """The trainer may have left a shared GPU by now, so the prefill that has just equalled it stands in for it."""
        prompt = self.tokens[: len(self.tokens) // 2]
        params = sampling_params(1, len(self.tokens) - len(prompt), 1.0, None, stops=[])
        body = {"input_ids": prompt, "sampling_params": params, "return_logprob": True}
        reply = server.call("/generate", body, admin=False)
        scored = self._score(server, prompt + reply["output_ids"])[len(prompt) - 1 :]
        _check_equal(
            server, "its decoding and its prefill", _logprobs(reply["meta_info"]["output_token_logprobs"]), scored
        )


def _logprobs(entries: list[list[Any]]) -> Tensor:
    return torch.tensor([torch.nan if logprob is None else logprob for logprob, *_ in entries], dtype=torch.float32)


def _check_equal(server: Server, sides: str, first: Tensor, second: Tensor) -> None:
    if how := inequality(first, second):
        raise Refused(
            f"{server.url} accepted the update, but between {sides}, {how}. True On-Policy mode needs them equal. "
            "Check that the server has the trainer's config.json, kind of device and release of megatron-rl.",
            status=200,
        )
