"""What one rank holds between calls: its models, its optimizer, and the step in progress.

The reference and the optimizer are built when first needed, so a worker that only scores pays for neither. Every check
here gives the same answer on all ranks.
"""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from megatron_rl.backend.megatron.optimizer import Optimizer
from megatron_rl.backend.megatron.topology import joined
from megatron_rl.backend.offload import HostStore
from megatron_rl.bridges.checkpoint import HFCheckpoint, locate
from megatron_rl.bridges.companions import download_companions
from megatron_rl.bridges.layout import check_layout
from megatron_rl.bridges.peft_targets import PeftTargets
from megatron_rl.bridges.registry import read_family
from megatron_rl.checkpoint.contents import Contents, Progress
from megatron_rl.compat.megatron import free_gather_buffer
from megatron_rl.config import WorkerConfig
from megatron_rl.device import select_device
from megatron_rl.errors import InputError, LossError
from megatron_rl.losses import LossBase, WeightedSum
from megatron_rl.model.lora import LoraAdapter
from megatron_rl.model.model import Model
from megatron_rl.model.options import check_moe_options, choose_layers
from megatron_rl.model.routing import Routing
from megatron_rl.packing.plan import ModelCosts, RankBatch
from megatron_rl.packing.validate import Routers
from megatron_rl.ranks import on_first_rank, together
from megatron_rl.step.family_check import check_family
from megatron_rl.step.metrics import Totals
from megatron_rl.step.objective import accumulate_gradients
from megatron_rl.step.outputs import Outputs
from megatron_rl.step.policy import Lessons
from megatron_rl.step.reference import AdapterReference, CopiedReference
from megatron_rl.step.scoring import compute_logprobs, compute_values
from megatron_rl.step.teacher import BaseTeacher, LoadedTeacher, Teacher


class RankState:
    def __init__(self, config: WorkerConfig) -> None:
        self.config, self.version = config, 0
        self.failure: str | None = None
        self.offloaded: Literal["all", "all but the weights"] | None = None
        self.step_follows = False  # whether the optimizer steps right after the next forward_backward
        self.reductions: dict[str, tuple[str, float]] = {}  # of the last step's metrics
        self._spoiled = False  # whether the gradient buffers hold part of a failed call
        self._calls = 0  # of forward_backward; it seeds the random numbers that a loss draws
        self._edits = 0  # to the weights; unlike the version, a checkpoint does not set it back
        self._step: Totals | None = None
        self._step_loss: LossBase | None = None
        self._teacher: Teacher | None = None
        family, device = read_family(config.model.path, config.model.head), select_device(config.device)
        check_layout(config.parallel, family)
        check_moe_options(config, family)
        choose_layers(config, device.place.type)
        peft = None if config.lora is None else PeftTargets(config.lora, family)
        with ExitStack() as cleanup:
            self.info = cleanup.enter_context(joined(config.parallel, device))
            with together():
                checkpoint = HFCheckpoint(config.model.path)
            on_first_rank(lambda: download_companions(checkpoint.name, checkpoint.folder))  # for save_hf
            check_family(family, config, device)
            self.policy = Model(family, checkpoint, config, device, untie=bool(peft and peft.adapts_vocabulary))
            self.policy.load()
            self.adapter = None if peft is None else LoraAdapter(self.policy, peft)
            self._cleanup = cleanup.pop_all()
        self._reference = AdapterReference(self.policy, self.adapter) if self.adapter else CopiedReference(self.policy)
        self.outputs = Outputs(self.policy, self.adapter, self._readable_version)
        self._contents = Contents(self.policy, self.adapter, self._reference)
        self._host = HostStore(device)

    def close(self) -> None:
        self._cleanup.close()

    def _readable_version(self) -> int:
        """An export asks before each bucket."""
        if self.offloaded == "all":
            raise InputError("The worker was offloaded in the middle of an export.")
        return self._edits

    @property
    def costs(self) -> ModelCosts:
        family, hf = self.policy.family, self.policy.family.hf
        return ModelCosts(
            vocab_size=hf.vocab_size,
            attention_pair=family.attention_width * hf.num_hidden_layers / family.active_parameters,
            head_token=hf.hidden_size * hf.vocab_size / family.active_parameters,
            routers=Routers(family.sparse_layers, family.experts, family.top_k) if family.experts else None,
        )

    @cached_property
    def _optimizer(self) -> Optimizer:
        return Optimizer(self.policy)

    def finish_step(self) -> None:
        """Wait for the last step's weights. All that reads or replaces them does so first, but `forward_backward`."""
        if "_optimizer" in vars(self):
            self._drop_spoiled_gradients()
            self._optimizer.finish_step()

    def _drop_spoiled_gradients(self) -> None:
        """With overlap this waits for collectives, so it is left until the ranks are known to be in step."""
        if self._spoiled and "_optimizer" in vars(self):
            self._optimizer.zero_grad()
        self._spoiled = False

    def offload(self, keep_weights: bool) -> None:
        keep_weights &= self.offloaded != "all"
        weights = self.policy.tensors() + [one for chunk in self.policy.chunks for one in chunk.parameters()]
        rest = self._reference.tensors() + (self._teacher.tensors() if self._teacher else [])
        self.offloaded = "all but the weights" if keep_weights else "all"
        free_gather_buffer()
        with together():
            if "_optimizer" in vars(self):
                self._host.park(self._optimizer.gradient_buffers(), are_zero=self._step is None)
                rest += self._optimizer.tensors()
            kept = {tensor.untyped_storage() for tensor in weights}
            self._host.park([tensor for tensor in rest if tensor.untyped_storage() not in kept])
            if not keep_weights:
                self._host.park(weights)

    def reload(self) -> None:
        with together():
            self._host.restore()
        self.offloaded = None

    def logprobs(self, batch: RankBatch) -> list[Tensor]:
        self._check_head("lm", "compute_logps")
        return compute_logprobs(self.policy, batch, Routing(self.policy, batch) if batch.summary.has_routes else None)

    def logprobs_and_routes(self, batch: RankBatch) -> tuple[list[Tensor], list[Tensor]]:
        self._check_head("lm", "compute_logps")
        if not self.policy.family.experts:
            raise InputError("return_routes=True needs a model with experts.")
        if not batch.summary.read_all:
            raise InputError("These samples were not packed for return_routes. Give your method that keyword too.")
        routing = Routing(self.policy, batch, keep=True)
        return compute_logprobs(self.policy, batch, routing), routing.routes()

    def values(self, batch: RankBatch) -> list[Tensor]:
        self._check_head("value", "compute_values")
        return compute_values(self.policy, batch)

    def reference_logprobs(self, batch: RankBatch) -> list[Tensor]:
        self._check_head("lm", "The reference")
        return self._reference.logprobs(batch)

    def reset_reference(self) -> None:
        self._check_head("lm", "The reference")
        self._reference.reset()

    def init_teacher(self, path: str | None, *, offload: bool, head_only: bool) -> None:
        self._check_head("lm", "A teacher")
        if path is None and (offload or head_only):
            raise InputError("offload and head_only need the path of a teacher other than the worker's own model.")
        with together():
            is_base = path and locate(path, ["config.json"]).resolve() == self.policy.checkpoint.folder.resolve()
        if path is None:
            self._teacher = Teacher(self.policy)
        elif self.adapter and is_base:
            self._teacher = BaseTeacher(self.policy, self.adapter)
        else:
            self._teacher = LoadedTeacher(self.policy, path, offload, head_only)

    def teacher_for(self, batch: RankBatch) -> Teacher:
        self._check_head("lm", "A teacher")
        if self._teacher is None and batch.summary.teacher_prompts < batch.summary.samples:
            raise InputError("There is no teacher. Call init_teacher_model, or give every sample a teacher_prompt.")
        return self._teacher or Teacher(self.policy)

    def _check_head(self, head: str, what: str) -> None:
        if self.config.model.head != head:
            raise InputError(f"{what} needs model.head={head!r}, but this worker's is {self.config.model.head!r}.")

    def forward_backward(self, batch: RankBatch, loss: LossBase) -> dict[str, float]:
        self._check_step(batch, loss)
        self._drop_spoiled_gradients()
        # A rank that fails here must end up as one does that fails in the passes below.
        with self._dropping_the_step(unless=(InputError,)):
            if "ref_logprobs" in batch.summary.missing or "teacher" in loss.requires:
                self.finish_step()
            if "ref_logprobs" in batch.summary.missing:
                batch = self._with_reference(batch)
            lessons = self._lessons(batch) if "teacher" in loss.requires else None
            optimizer, overlap = self._optimizer, self._optimizer.overlap
        if overlap and overlap.closed:
            raise InputError("With optimizer.overlap, train_step can call forward_backward only once.")
        passes = overlap.passes(len(batch.micro_batches), last=self.step_follows) if overlap else nullcontext()
        step = self._step or Totals()
        with self._dropping_the_step():  # part of a failed call is mixed into the buffers and cannot be taken out
            with passes:
                totals = accumulate_gradients(
                    self.policy, optimizer.wrapped, batch, loss, lessons, self.info, self._calls
                )
            step.merge(totals)
        self._step, self._step_loss, self._calls = step, loss, self._calls + 1
        return totals.result()

    @contextmanager
    def _dropping_the_step(self, unless: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        try:
            yield
        except unless:
            raise
        except BaseException as error:
            self._step, self._spoiled = None, True
            if isinstance(error, LossError):
                self._drop_spoiled_gradients()
            error.add_note("All gradients since the last optimizer step were dropped.")
            raise

    def _with_reference(self, batch: RankBatch) -> RankBatch:
        samples = [
            sample.replace(ref_logprobs=logprobs) if sample.ref_logprobs is None else sample
            for sample, logprobs in zip(batch, self.reference_logprobs(batch), strict=True)
        ]
        return dataclasses.replace(batch, samples=samples)

    def _lessons(self, batch: RankBatch) -> Lessons:
        if batch.summary.teacher_data == "teacher_topk":
            return Lessons(batch)
        if batch.summary.teacher_data == "teacher_hidden" and self._teacher is None:
            raise InputError(
                "teacher_hidden needs the teacher's output layer: init_teacher_model(path, head_only=True)."
            )
        return self.teacher_for(batch).lessons(batch)

    def _check_step(self, batch: RankBatch, loss: LossBase) -> None:
        name = type(loss).__name__
        if not isinstance(loss, LossBase):
            raise InputError(f"loss must be an instance of a LossBase subclass, such as GRPOLoss(), not {loss!r}.")
        if loss is not batch.loss:
            raise InputError(f"These samples were not packed for this {name}. Make it an argument of your method.")
        self._check_head(loss.head, name)
        if self._step is not None and (earlier := self._step_loss) is not None:
            if any(isinstance(one, WeightedSum) and one.has_two_denominators for one in (earlier, loss)):
                raise InputError("A sum of a token mean and a sequence reduction needs the whole step in one call.")
            if loss.reduction != earlier.reduction:
                raise InputError(
                    f"{name} uses {loss.reduction}, but this step's earlier calls used {earlier.reduction}. "
                    "The calls of one step share a reduction."
                )
        for version, index in batch.summary.on_policy_versions.items():
            if loss.uses_old_logprobs and version != self.version:
                raise InputError(
                    f"samples[{index}] was drawn at weight_version {version}, the worker is at {self.version}, and the "
                    "sample has no old_logprobs, so clipping would do nothing. Attach the result of compute_logps."
                )

    def optimizer_step(self, lr: float | None) -> dict[str, float]:
        if lr is not None and not 0 <= lr < math.inf:
            raise InputError(f"lr={lr} must be finite and not negative.")
        if self._step is None:
            raise InputError("There is no gradient to apply. Call forward_backward first.")
        step, self._step = self._step, None
        try:
            outcome = self._optimizer.step(step.denominator, lr)
        except BaseException as error:
            self.failure = f"An optimizer step failed part of the way, so the weights cannot be trusted: {error!r}"
            raise
        self.version += not outcome["skipped_step"]
        self._edits += not outcome["skipped_step"]
        self.reductions = step.reductions() | {"grad_norm": ("mean", 1.0), "lr": ("mean", 1.0)}
        self.reductions["skipped_step"] = ("sum", 0.0)
        return {**step.result(), **outcome}

    def reset_optimizer(self) -> None:
        self._check_between_steps("Resetting would drop")
        self._optimizer.reset()

    def save_checkpoint(self, path: Path, user_state: Any) -> None:
        self._check_between_steps("A checkpoint would lack")
        self._contents.save(path, self._optimizer, Progress(self.version, self._calls), user_state)

    def load_checkpoint(self, path: Path) -> Any:
        self._check_between_steps("Loading would drop")
        saved = self._contents.check(path, self._optimizer)
        self._edits += 1
        try:
            self.version, self._calls = self._contents.load(saved, self._optimizer)
        except BaseException as error:
            self.failure = f"Loading {path} failed part of the way, so the weights cannot be trusted: {error!r}"
            raise
        return saved.user_state

    def _check_between_steps(self, consequence: str) -> None:
        if self._step is not None:
            raise InputError(f"{consequence} this step's gradient. Call optimizer_step first.")
