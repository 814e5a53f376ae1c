"""The step in progress on one rank: the gradient and the metrics of the calls since the last optimizer step.

Every check here gives the same answer on all ranks.
"""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.profiler import record_function

from megatron_rl.checkpoint.snapshot import Snapshot
from megatron_rl.errors import InputError, LossError
from megatron_rl.losses import LossBase, WeightedSum
from megatron_rl.packing.plan import RankBatch
from megatron_rl.step.checkpoints import Progress
from megatron_rl.step.loss_parameters import CallParameters, Gradient, gradient_norm
from megatron_rl.step.metrics import Totals
from megatron_rl.step.models import RankModels
from megatron_rl.step.objective import Objective
from megatron_rl.step.policy import Lessons
from megatron_rl.step.prepare import prepare_step


@dataclasses.dataclass
class _Step:
    totals: Totals
    loss: LossBase
    is_last_call: bool
    gradients: dict[str, Gradient]  # of the losses' own parameters


class Training:
    """Attributes:
    step_follows: Whether the optimizer steps right after the next `forward_backward`.
    reductions: How each of the last step's metrics was reduced.
    """

    def __init__(self, models: RankModels) -> None:
        self.models, self.step_follows = models, False
        self.reductions: dict[str, tuple[str, float]] = {}
        self._step: _Step | None = None
        self._spoiled = False  # whether the gradient holds part of a failed call
        self._calls = 0  # of forward_backward; it seeds the random numbers that a loss draws

    def settle(self) -> None:
        """Wait for the last step's weights. All that reads or replaces them does so first, but `forward_backward`."""
        self._drop_spoiled_gradient()
        self.models.policy.finish_step()

    def _drop_spoiled_gradient(self) -> None:
        """With overlap this waits for collectives, so it is left until the ranks are known to be in step."""
        if self._spoiled:
            self.models.policy.zero_grad()
        self._spoiled = False

    def forward_backward(self, batch: RankBatch, loss: LossBase) -> dict[str, float]:
        self._check_call(batch, loss)
        self._check_joins_step(loss)
        self._drop_spoiled_gradient()
        # A rank that fails here must end up as one does that fails in the passes below.
        with self._dropping_the_step(unless=(InputError,)), record_function("reference_and_teacher"):
            objective = self._objective(batch, loss)
        earlier, gradients = (self._step.totals, self._step.gradients) if self._step else (Totals(), {})
        # Part of a failed call is mixed into the gradient and cannot be taken out.
        with self._dropping_the_step(), record_function("forward_backward"):
            totals = objective.accumulate(last=self.step_follows)
            earlier.merge(totals)
            for name, gradient in objective.parameter_gradients().items():
                gradients[name] = gradient.after(gradients.get(name))
        self._step, self._calls = _Step(earlier, loss, self.step_follows, gradients), self._calls + 1
        return totals.result()

    def evaluate(self, batch: RankBatch, loss: LossBase) -> dict[str, float]:
        self._check_call(batch, loss)
        return self._objective(batch, loss).measure().result()

    def zero_grad(self) -> None:
        self._step, self._spoiled = None, True
        self._drop_spoiled_gradient()

    def loss_parameters(self) -> dict[str, Tensor]:
        """A parameter that is new in this step is kept only if the step is taken."""
        in_step = self._step.gradients if self._step else {}
        return self.models.loss_parameters.values | {name: one.value for name, one in in_step.items()}

    def _objective(self, batch: RankBatch, loss: LossBase) -> Objective:
        """Run the passes that the loss needs before its own."""
        parameters = CallParameters(loss, self.loss_parameters(), self.models.policy, self.models.info)
        if "ref_logprobs" in batch.summary.missing or "teacher" in loss.requires or loss._prepares:
            self.settle()
        if "ref_logprobs" in batch.summary.missing:
            batch = self._with_reference(batch)
        lessons = self._lessons(batch) if "teacher" in loss.requires else None
        if loss._prepares:
            with parameters.lent(on_host=True):
                batch = prepare_step(self.models, batch, loss, self._calls)
        return Objective(self.models.policy, batch, loss, lessons, parameters, self.models.info, self._calls)

    @contextmanager
    def _dropping_the_step(self, unless: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        try:
            yield
        except unless:
            raise
        except BaseException as error:
            self._step, self._spoiled = None, True
            if isinstance(error, LossError):
                self._drop_spoiled_gradient()
            error.add_note("All gradients since the last optimizer step were dropped.")
            raise

    def _with_reference(self, batch: RankBatch) -> RankBatch:
        samples = [
            sample.replace(ref_logprobs=logprobs) if sample.ref_logprobs is None else sample
            for sample, logprobs in zip(batch, self.models.reference.logprobs(batch), strict=True)
        ]
        return dataclasses.replace(batch, samples=samples)

    def _lessons(self, batch: RankBatch) -> Lessons:
        if batch.summary.teacher_data == "teacher_topk":
            return Lessons(batch)
        if batch.summary.teacher_data == "teacher_hidden" and self.models.teacher is None:
            raise InputError(
                "teacher_hidden needs the teacher's output layer: init_teacher_model(path, head_only=True)."
            )
        return self.models.teacher_for(batch).lessons(batch)

    def _check_call(self, batch: RankBatch, loss: LossBase) -> None:
        name, models = type(loss).__name__, self.models
        if not isinstance(loss, LossBase):
            raise InputError(f"loss must be an instance of a LossBase subclass, such as GRPOLoss(), not {loss!r}.")
        if loss is not batch.loss:
            raise InputError(f"These samples were not packed for this {name}. Make it an argument of your method.")
        models.check_head(loss.head, name)
        for version, index in batch.summary.on_policy_versions.items():
            if loss.uses_old_logprobs and version != models.version:
                raise InputError(
                    f"{batch.summary.name(index)} was drawn at weight_version {version}, the worker is at "
                    f"{models.version}, and the sample has no old_logprobs, so clipping would do nothing. Attach the "
                    "result of compute_logps."
                )

    def _check_joins_step(self, loss: LossBase) -> None:
        if (step := self._step) is None:
            return
        if any(isinstance(one, WeightedSum) and one.has_two_denominators for one in (step.loss, loss)):
            raise InputError("A sum of a token mean and a sequence reduction needs the whole step in one call.")
        if preparing := next((one for one in (step.loss, loss) if one._prepares), None):
            raise InputError(
                f"{type(preparing).__name__}.prepare must see the whole step. Pass all of the step's samples in one "
                "call, which the worker cuts into micro-batches."
            )
        if loss.reduction != step.loss.reduction:
            raise InputError(
                f"{type(loss).__name__} uses {loss.reduction}, but this step's earlier calls used "
                f"{step.loss.reduction}. The calls of one step share a reduction."
            )
        if step.is_last_call and self.models.config.optimizer.overlap:
            raise InputError("With optimizer.overlap, train_step can call forward_backward only once.")

    def optimizer_step(self, lr: float | None) -> dict[str, float]:
        if lr is not None and not 0 <= lr < math.inf:
            raise InputError(f"lr={lr} must be finite and not negative.")
        if self._step is None:
            raise InputError("There is no gradient to apply. Call forward_backward first.")
        models, totals, gradients, self._step = self.models, self._step.totals, self._step.gradients, None
        with models.changing_weights("An optimizer step"), record_function("optimizer_step"):
            outcome = models.policy.step(totals.denominator, lr, gradient_norm(gradients, totals.denominator))
            models.loss_parameters.step(gradients, totals.denominator, outcome)
        models.version += not outcome["skipped_step"]
        models.edits += not outcome["skipped_step"]
        self.reductions = totals.reductions() | {"grad_norm": ("mean", 1.0), "lr": ("mean", 1.0)}
        self.reductions["skipped_step"] = ("sum", 0.0)
        return {**totals.result(), **outcome}

    def reset_optimizer(self) -> None:
        self._check_between_steps("Resetting would drop")
        self.models.policy.reset_optimizer()
        self.models.loss_parameters.reset_optimizer()

    def snapshot(self, user_state: Any) -> Snapshot:
        self._check_between_steps("A checkpoint would lack")
        return self.models.contents.snapshot(Progress(self.models.version, self._calls), user_state)

    def load_checkpoint(self, path: Path) -> Any:
        self._check_between_steps("Loading would drop")
        models, saved = self.models, self.models.contents.check(path)
        models.edits += 1
        with models.changing_weights(f"Loading {path}"):
            models.version, self._calls = models.contents.load(saved)
        return saved.common["user_state"]

    def _check_between_steps(self, consequence: str) -> None:
        if self._step is not None:
            raise InputError(f"{consequence} this step's gradient. Call optimizer_step first, or zero_grad.")
