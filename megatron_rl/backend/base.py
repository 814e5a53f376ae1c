"""What a step needs of a training backend. The losses, metrics, references, teachers and export are written against it.

A backend only adds gradients up, in whatever layout. `step` reduces them and divides once, so no backend scales a loss.
"""

import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from torch import Tensor, nn

from megatron_rl.backend.offload import HostStore
from megatron_rl.bridges.family import Family
from megatron_rl.bridges.peft_targets import PeftTargets
from megatron_rl.bridges.pieces import Slots
from megatron_rl.bridges.pretrained import Pretrained
from megatron_rl.checkpoint.boxes import Box
from megatron_rl.config import WorkerConfig
from megatron_rl.device import Device
from megatron_rl.kernels.sets import KernelSet, choose_kernels
from megatron_rl.model.adapter import Adapter
from megatron_rl.model.head import OnOutput
from megatron_rl.model.routing import RouterCounts
from megatron_rl.packing.plan import RankBatch
from megatron_rl.ranks import ParallelInfo


class Backend(ABC):
    """This rank's part of one model: a policy, a critic, a reference or a teacher. Its methods are collectives.

    It starts without values in its weights. It gets gradients and an optimizer when it first needs them, so a model
    that only scores pays for neither.

    Attributes:
        slots: Where this rank holds the checkpoint's weights. A LoRA adapter has slots of its own.
        output_rows: The ids of this rank's rows of the output layer, or None if no output comes to this rank.
        shares_prefixes: Whether a micro-batch may compute a shared prefix once.
        longest_sample: The most tokens that the model has positions for.
    """

    slots: Slots
    output_rows: range | None
    shares_prefixes: bool
    longest_sample: float = math.inf

    def __init__(self, pretrained: Pretrained, config: WorkerConfig, device: Device, kernels: KernelSet) -> None:
        self.pretrained, self.config, self.device, self.kernels = pretrained, config, device, kernels
        self.family = pretrained.family

    @staticmethod
    @abstractmethod
    def check(config: WorkerConfig, family: Family, device: Device) -> None:
        """Refuse a layout or an option that cannot work. This is no collective, and comes before `joined`."""

    @staticmethod
    @abstractmethod
    def joined(config: WorkerConfig, device: Device, kernels: KernelSet) -> AbstractContextManager[ParallelInfo]:
        """Set up the process groups, in which all of a worker's models live."""

    def another(self, pretrained: Pretrained, config: WorkerConfig) -> "Backend":
        """Build a second model in the same layout, which is never trained."""
        kernels = choose_kernels(self.device.place, true_on_policy=config.needs_exact_kernels)
        return type(self)(pretrained, config, self.device, kernels)

    def logit_transform(self, family: Family) -> tuple[float, float]:
        """Return what a model multiplies its logits by, and its soft cap on them or 0."""
        return family.multipliers.logits, family.logit_cap or 0.0

    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """Return the tensors that hold `slots`, each once. No collective."""

    @abstractmethod
    def modules(self) -> list[nn.Module]:
        """Return the modules that this rank runs. No collective."""

    @abstractmethod
    def add_adapter(self, peft: PeftTargets) -> Adapter:
        """Freeze the loaded weights, and train only LoRA factors."""

    @abstractmethod
    def forward(self, batch: RankBatch, on_output: OnOutput, *, replay: bool = False) -> None:
        """Run the micro-batches without gradients. Without `replay`, the routers ignore the samples' routes."""

    @abstractmethod
    def record_routes(self, batch: RankBatch, on_output: OnOutput) -> list[Tensor]:
        """`forward` with `replay`, which also returns each sample's routes."""

    @abstractmethod
    def forward_backward(self, batch: RankBatch, on_output: OnOutput, *, last: bool) -> RouterCounts | None:
        """Add the gradient of each scalar that `on_output` returns. With `last`, `step` or `zero_grad` comes next."""

    @abstractmethod
    def step(self, denominator: int, lr: float | None, other_norm: float) -> dict[str, float]:
        """Apply the summed gradient over `denominator`. Return `grad_norm`, `lr` and `skipped_step`.

        Args:
            other_norm: That of gradients outside the model, which are clipped and skipped together with the model's.
        """

    @abstractmethod
    def finish_step(self) -> None:
        """Wait for the last step's weights. All that reads them does so first, except `forward_backward`."""

    @abstractmethod
    def zero_grad(self) -> None: ...

    @abstractmethod
    def reset_optimizer(self) -> None:
        """Forget the moments and the schedule's position."""

    @abstractmethod
    def optimizer_chunks(self) -> tuple[list[Box], int]:
        """Return views of this rank's moments and master weights, and the number of steps taken."""

    @abstractmethod
    def resume(self, steps_done: int) -> None:
        """Go on after the weights and the optimizer's chunks have been overwritten. No collective."""

    @abstractmethod
    def offload(self, host: HostStore, *, keep_weights: bool) -> None:
        """Park the gradients and the optimizer in `host`, and unless they are kept the weights. No collective."""
