"""Refuse a bad batch before any rank starts on it, naming the sample and the field."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.losses.base import LossBase, check_declarations
from megatron_rl.sample import TOKEN_FIELDS, Sample, TopK

# The worker fills these in for a sample that lacks them.
_SUPPLIED = ("old_logprobs", "ref_logprobs", "teacher")
_ID_FIELDS = ("response", "prompt", "teacher_prompt")
_TESTED_TOGETHER = 64  # samples; few enough that a field of them stays in the CPU's cache


class Routers(NamedTuple):
    sparse_layers: list[bool]
    experts: int
    top_k: int


def check_samples(samples: Any, vocab_size: int, placeholders: Mapping[int, str] | None = None) -> None:
    """`placeholders` are a multimodal model's token ids for images and the like, each with what it stands for."""
    if not isinstance(samples, Sequence) or isinstance(samples, str):
        raise InputError(f"samples must be a list of Sample, not a {type(samples).__name__}.")
    if not samples:
        raise InputError("samples is empty. Pass at least one sample.")
    numbered = enumerate(samples)
    while block := {f"samples[{index}]": sample for index, sample in islice(numbered, _TESTED_TOGETHER)}:
        for where, sample in block.items():
            if not isinstance(sample, Sample):
                raise InputError(f"{where} is a {type(sample).__name__}, not a Sample.")
            _check_shapes(where, sample)
            _check_teacher_data(where, sample, vocab_size)
        _check_values(block, vocab_size)
    if placeholders:
        _check_text_only(samples, placeholders)


def _check_values(block: dict[str, Sample], vocab_size: int) -> None:
    """Test each field of all these samples in one call, and go through them one by one only if that fails."""

    def suspects(name: str, is_sound: Callable[[np.ndarray], Any]) -> list[tuple[str, Tensor, Sample]]:
        column = [value for sample in block.values() if (value := vars(sample)[name]) is not None]
        if not column or is_sound(torch.hstack(column).numpy()):
            return []
        return [
            (f"{where}.{name}", vars(one)[name], one) for where, one in block.items() if vars(one)[name] is not None
        ]

    for name in _ID_FIELDS:  # read as unsigned, a negative id is too large as well
        for where, ids, _ in suspects(name, lambda ids: ids.view(np.uint64).max(initial=0) < vocab_size):
            check_token_ids(where, ids, vocab_size)
    for where, mask, _ in suspects("loss_mask", lambda mask: ((mask == 0) | (mask == 1)).all()):
        if (bad := np.flatnonzero((mask != 0) & (mask != 1))).size:
            raise InputError(f"{where}[{bad[0]}] is {mask.numpy()[bad[0]]}. A mask holds only 0 and 1.")
    for name in TOKEN_FIELDS:
        for where, values, sample in suspects(name, lambda values: np.isfinite(values).all()):
            _check_finite(where, values.numpy(), sample)


def check_positions(numbered: Iterable[tuple[int, Sample]], longest: float, whose: str) -> None:
    for index, sample in numbered:
        if (length := len(sample.prompt) + len(sample.response)) > longest:
            raise InputError(f"samples[{index}] has {length} tokens, but the {whose} has only {longest} positions.")


def _check_text_only(samples: Sequence[Sample], placeholders: Mapping[int, str]) -> None:
    """Only prompts count. A policy may sample a placeholder, which is then a token like any other."""
    ids = list(placeholders)
    for index, sample in enumerate(samples):
        for name, prompt in (("prompt", sample.prompt), ("teacher_prompt", sample.teacher_prompt)):
            if prompt is not None and (found := np.flatnonzero(np.isin(prompt.numpy(), ids))).size:
                token = int(prompt[found[0]])
                raise InputError(
                    f"samples[{index}].{name}[{found[0]}] is token id {token}, which stands for {placeholders[token]}. "
                    "Only the language model is trained, so a prompt must be text."
                )


def check_route_shapes(samples: Sequence[Sample], routers: Routers | None, backend: str) -> None:
    have = [sample.routed_experts is not None for sample in samples]
    if not any(have):
        return
    if backend == "fsdp":
        raise InputError(
            f"samples[{have.index(True)}] has routed_experts, but backend='fsdp' does not support routing replay. "
            "Leave them out, or use backend='megatron'."
        )
    if routers is None:
        raise InputError(f"samples[{have.index(True)}] has routed_experts, but the model has no experts.")
    for index, sample in enumerate(samples):
        where = f"samples[{index}].routed_experts"
        if sample.routed_experts is None:
            raise InputError(f"{where} is missing, but samples[{have.index(True)}] has them. Give all samples or none.")
        shape = [len(sample.prompt) + len(sample.response) - 1, len(routers.sparse_layers), routers.top_k]
        if list(sample.routed_experts.shape) != shape:
            found = list(sample.routed_experts.shape)
            raise InputError(f"{where} has shape {found}, not {shape}: every token but the last, every layer, top k.")


def check_route_values(where: str, routed_experts: Tensor, routers: Routers) -> None:
    """This reads every route, which takes longer than all else in a plan. So the ranks do it, a few samples each."""
    layers = np.flatnonzero(routers.sparse_layers)
    # [top k, tokens, layers]: NumPy is many times quicker along a long last axis.
    routes = np.ascontiguousarray(routed_experts.numpy().take(layers, 1).transpose(2, 0, 1))
    repeats = np.zeros(routes.shape[1:], dtype=bool)
    for rank in range(1, routers.top_k):
        repeats |= (routes[:rank] == routes[rank]).any(0)
    outside = (routes.min(0) < 0) | (routes.max(0) >= routers.experts)
    faults = {f"is outside the model's {routers.experts} experts": outside, "repeats an expert": repeats}
    for fault, bad in faults.items():
        if bad.any():
            token, layer = np.argwhere(bad)[0]
            chosen = sorted(routes[:, token, layer].tolist())
            raise InputError(f"{where}[{token}, {layers[layer]}] is {chosen}, which {fault}.")


def check_loss_inputs(samples: Sequence[Sample], loss: LossBase, *, is_share: bool = False) -> None:
    name = type(loss).__name__
    check_declarations(loss)
    required = [field for field in loss._required_inputs if field not in _SUPPLIED] + ["group"] * loss.whole_groups
    for index, sample in enumerate(samples):
        for field in required:
            own = field not in vars(sample)
            where = f"samples[{index}]" + (f".extra[{field!r}]" if own else f".{field}")
            value = sample.extra.get(field) if own else getattr(sample, field)
            if value is None and field != "loss_mask":
                raise InputError(f"{where} is missing, and {name} requires it.")
            if own and not isinstance(value, Tensor | int | float):
                raise InputError(f"{where} is a {type(value).__name__}, but {name} needs numbers.")
            if own:
                _check_finite(where, np.asarray(value), sample)
    if "teacher" in loss.requires:
        kinds = [carried_teacher_data(sample) or "no teacher data" for sample in samples]
        if (odd := next((index for index, kind in enumerate(kinds) if kind != kinds[0]), None)) is not None:
            raise InputError(f"{name} needs one kind: samples[0] has {kinds[0]}, but samples[{odd}] has {kinds[odd]}.")
    if not (is_share and loss._prepares):  # such a loss checks the samples that are gathered for it
        loss.check(samples)


def carried_teacher_data(sample: Sample) -> str | None:
    return next((name for name in ("teacher_hidden", "teacher_topk") if getattr(sample, name) is not None), None)


def check_token_ids(where: str, ids: Tensor, vocab_size: int) -> None:
    array = ids.numpy()
    if (bad := np.flatnonzero((array < 0) | (array >= vocab_size))).size:
        at = bad[0]
        raise InputError(f"{where}[{at}] is token id {array[at]}, outside the model's vocabulary of {vocab_size}.")


def _check_shapes(where: str, sample: Sample) -> None:
    own, length = vars(sample), sample.response.numel()
    for name in _ID_FIELDS:
        if (ids := own[name]) is not None:
            if ids.ndim != 1:
                raise InputError(f"{where}.{name} has shape {list(ids.shape)}. Give a flat list of token ids.")
            if name != "response" and not ids.numel():
                raise InputError(f"{where}.{name} is empty. The first response token needs one to follow.")
    for name in ("loss_mask", *TOKEN_FIELDS):
        if (value := own[name]) is not None and (value.ndim or name != "advantages"):
            if value.ndim != 1:
                raise InputError(f"{where}.{name} has shape {list(value.shape)}. Give one entry per response token.")
            if value.numel() != length:
                raise InputError(f"{where}.{name} has {len(value)} entries but the response has {length} tokens.")
    for name, value in sample.extra.items():
        if isinstance(value, Tensor) and value.ndim and len(value) != length:
            raise InputError(f"{where}.extra[{name!r}] has {len(value)} entries but the response has {length} tokens.")


def _check_teacher_data(where: str, sample: Sample, vocab_size: int) -> None:
    length, hidden, top = sample.response.numel(), sample.teacher_hidden, sample.teacher_topk
    if hidden is not None:
        if hidden.ndim != 2 or len(hidden) != length:
            raise InputError(f"{where}.teacher_hidden has shape {list(hidden.shape)}, not [{length}, width].")
        _check_finite(f"{where}.teacher_hidden", hidden.sum(1, dtype=torch.float32).numpy(), sample)
    if top is None:
        return
    where += ".teacher_topk"
    if not isinstance(top, TopK):
        raise InputError(f"{where} is a {type(top).__name__}, not a TopK.")
    if top.ids.shape != top.logprobs.shape or top.ids.ndim != 2 or len(top.ids) != length or not top.ids.shape[1]:
        shapes = f"{list(top.ids.shape)} and {list(top.logprobs.shape)}"
        raise InputError(f"{where} has ids and logprobs of shapes {shapes}. Both must be [{length}, k].")
    _check_finite(f"{where}.logprobs", top.logprobs.numpy(), sample)
    faults = {
        f"has an id outside the model's vocabulary of {vocab_size}": ((top.ids < 0) | (top.ids >= vocab_size)).any(1),
        "repeats an id": (top.ids.sort(1).values.diff(dim=1) == 0).any(1),
        "has probabilities that add up to more than 1": top.logprobs.logsumexp(1) > 1e-2,
    }
    for fault, rows in faults.items():
        if len(bad := (rows & sample.trained).nonzero()):
            raise InputError(f"{where} {fault} at response token {int(bad[0])}.")


def _check_finite(where: str, values: np.ndarray, sample: Sample) -> None:
    """Masked positions may hold anything: they never reach a loss."""
    finite = np.isfinite(values)
    if np.count_nonzero(finite) == finite.size:
        return
    if not values.ndim:
        raise InputError(f"{where} is {values}. It must be finite.")
    trained = sample.trained.numpy()
    if (bad := np.flatnonzero(~finite.reshape(len(trained), -1).all(1) & trained)).size:
        hint = " What is drawn under a Truncation cannot be trained on." if where.endswith("rollout_logprobs") else ""
        raise InputError(f"{where}[{bad[0]}] is {values[bad[0]]} on a trained token. It must be finite.{hint}")
