"""`check_loss`: does a loss have the same gradient under every packing and layout, and if not, why?"""

import contextlib
import copy
import io
import math
import tempfile
import traceback
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_rl.ambient import torch_defaults
from megatron_rl.config import WorkerConfig
from megatron_rl.errors import InputError
from megatron_rl.losses import LossBase
from megatron_rl.packing.validate import check_loss_inputs, check_samples
from megatron_rl.sample import Sample
from megatron_rl.testing import fixtures, reference
from megatron_rl.testing.ranks import PROBE_OPTIMIZER, Job, run_jobs
from megatron_rl.testing.reference import largest_error

TOLERANCE = 1e-4
_MICRO_BATCH = (
    "a token's value depends on which other samples are in its micro-batch. Look for a mean, sum, std, max or len over "
    "the batch. Return unreduced values, use batch.sequence_mean or batch.group_sum, and find statistics in prepare."
)
_UNEQUAL = "The groups have 2 to 4 samples. If the loss works only on pairs, raise InputError for others in its check."
_RANK = "the loss depends on the rank that runs it. It must not read the rank, use a collective or draw random numbers."


class _Case(NamedTuple):
    name: str
    cause: str  # if this is the first to fail
    parallel: Mapping[str, int] = {}
    small: bool = False
    share: bool = True
    empty_masks: bool = False
    backend: str = "megatron"


_CASES = (
    _Case("one micro-batch", "the loss behaves otherwise on a worker. Does it use state that is not pickled with it?"),
    _Case("small micro-batches", _MICRO_BATCH, small=True),
    _Case("no prefix sharing", _MICRO_BATCH, small=True, share=False),
    _Case("empty masks", _MICRO_BATCH, small=True, empty_masks=True),
    _Case("tp=2", _RANK, {"tp": 2}),
    _Case("cp=2", _RANK, {"cp": 2}),
    _Case("pp=2", _RANK, {"pp": 2}, small=True),
    _Case("dp=2", _MICRO_BATCH, {"dp": 2}),
    _Case("fsdp, dp=2", _MICRO_BATCH, {"dp": 2}, small=True, backend="fsdp"),
)


@dataclass(frozen=True)
class LossReport:
    """True if the loss passed.

    Attributes:
        errors: For each case that ran, the largest relative error of any parameter's gradient.
        cause: The likely cause of a failure.
    """

    name: str
    errors: dict[str, float]
    cause: str | None

    def __bool__(self) -> bool:
        return self.cause is None

    def __str__(self) -> str:
        rows = [f"{case:22}{e:14.1e}  {'ok' if e <= TOLERANCE else 'FAILED'}" for case, e in self.errors.items()]
        table = [f"{'case':22}{'gradient error':>14}", *rows] if rows else []
        verdict = f"{self.name} passed." if self else f"{self.name} FAILED. Likely cause: {self.cause}"
        return "\n".join([*table, verdict])


def check_loss(loss: LossBase, *, samples: Sequence[Sample] | None = None) -> LossReport:
    """Run `loss` on a tiny model on the CPU, compare whole gradients with a one-process reference, and print a table.

    Args:
        samples: A few short ones, for a loss whose fields the built-in ones lack. Those have every numeric field, a
            `reward`, a number between 0 and 1 per token for each other required key of `extra`, and NaN in masked
            positions. Their groups have unequal sizes, or are pairs if the loss's `check` refuses that.
    """
    if not isinstance(loss, LossBase):
        raise InputError(f"check_loss needs an instance of a LossBase subclass, not {loss!r}.")
    with tempfile.TemporaryDirectory() as folder, torch_defaults(), torch.enable_grad():
        report = LossReport(type(loss).__name__, *_check(loss, samples, Path(folder)))
    print(report)
    return report


def _check(loss: LossBase, given: Sequence[Sample] | None, folder: Path) -> tuple[dict[str, float], str | None]:
    vocab_size = fixtures.VOCAB_SIZE
    if given is not None:
        check_samples(given, vocab_size=1 << 20)
        ids = [t for sample in given for t in (sample.prompt, sample.response, sample.teacher_prompt) if t is not None]
        vocab_size = max(vocab_size, int(torch.cat(ids).max()) + 1)
    with contextlib.redirect_stderr(io.StringIO()):  # transformers' progress bars
        model = fixtures.save_model(folder / "model", head=loss.head, vocab_size=vocab_size, seed=0)
        teacher = fixtures.save_model(folder / "teacher", head="lm", vocab_size=vocab_size, seed=1)
    samples = _built_in_samples(model, loss) if given is None else given
    check_loss_inputs(samples, loss)
    errors, cause = _compare(model, teacher, loss, samples, folder)
    is_unequal = given is None and len(set(Counter(sample.group for sample in samples).values())) > 1
    return errors, f"{cause}\n{_UNEQUAL}" if cause and is_unequal and (loss.whole_groups or loss._prepares) else cause


def _built_in_samples(model: Any, loss: LossBase) -> list[Sample]:
    samples = fixtures.make_samples(model, loss, fixtures.UNEQUAL_GROUPS)
    try:
        loss.check(samples)
    except InputError:  # a worker would refuse them too, so the loss may rely on pairs
        return fixtures.make_samples(model, loss, fixtures.PAIRS)
    return samples


def _compare(
    model: Any, teacher: Any, loss: LossBase, samples: Sequence[Sample], folder: Path
) -> tuple[dict[str, float], str | None]:
    batches = {False: samples, True: fixtures.with_empty_masks(samples)}
    try:
        check_loss_inputs(batches[True], loss)
    except InputError:  # a loss may refuse empty masks outright, as DPO does
        del batches[True]

    try:
        used = copy.deepcopy(loss)
        wanted = {key: reference.gradient(model, teacher, used, batch, skip=False) for key, batch in batches.items()}
        again, skipping = (reference.gradient(model, teacher, used, samples, skip=skip) for skip in (False, True))
    except Exception as error:
        return {}, str(error) if isinstance(error, InputError) else f"it raised.\n{traceback.format_exc()}"
    if cause := _fault_in_one_process(wanted[False], again):
        return {}, cause

    cases = [case for case in _CASES if case.empty_masks in batches]
    teacher_folder = folder / "teacher" if "teacher" in loss.requires else None
    jobs = [Job(_config(c, loss, samples, folder), batches[c.empty_masks], loss, teacher_folder) for c in cases]
    errors, causes = {}, []
    for case, result in zip(cases, run_jobs(jobs, folder), strict=True):
        errors[case.name] = math.inf if isinstance(result, str) else largest_error(result, wanted[case.empty_masks])[0]
        if not errors[case.name] <= TOLERANCE:
            causes.append(result if isinstance(result, str) else case.cause)
    if causes and largest_error(skipping, wanted[False])[0] > TOLERANCE:
        causes[0] = "the gradient changes when the samples for which adds_no_gradient is true are left out."
    return errors, causes[0] if causes else None


def _fault_in_one_process(first: dict[str, Tensor], second: dict[str, Tensor]) -> str | None:
    if not all(tensor.isfinite().all() for tensor in first.values()):
        return "the gradient is not finite. Look for an overflow, or a log, root or division at 0 behind torch.where."
    if not any(tensor.any() for tensor in first.values()):
        return "the gradient is zero on these samples, so nothing can be compared. Pass samples of your own."
    if largest_error(second, first)[0] > TOLERANCE:
        return "two runs on the same samples differ. The loss draws random numbers, or keeps state between calls."
    return None


def _config(case: _Case, loss: LossBase, samples: Sequence[Sample], folder: Path) -> WorkerConfig:
    sizes: Counter[Any] = Counter()
    for index, sample in enumerate(samples):
        prompt = max(len(sample.prompt), 0 if sample.teacher_prompt is None else len(sample.teacher_prompt))
        sizes[sample.group if loss.whole_groups else index] += prompt + len(sample.response)
    return WorkerConfig.model_validate(
        {
            "model": {"path": folder / "model", "dtype": "float32", "head": loss.head},
            "backend": case.backend,
            "parallel": case.parallel,
            "optimizer": PROBE_OPTIMIZER,
            "packing": {
                "max_tokens": max(sizes.values()) if case.small else sizes.total(),
                "share_prefixes": case.share,
            },
            "device": "cpu",
        }
    )
