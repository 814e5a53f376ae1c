"""`MegatronWorker`: one rank of a model in training, and the verbs that a trainer calls on it."""

import gc
import os
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, cast, overload

import torch
from torch import Tensor

from megatron_rl import lockstep
from megatron_rl.ambient import torch_defaults
from megatron_rl.backend.choice import backend_class, backend_device
from megatron_rl.config import WorkerConfig
from megatron_rl.dispatch import World, dispatch_collect
from megatron_rl.dispatch.modes import Inputs
from megatron_rl.errors import InputError, LossError, RolloutError, WorkerError
from megatron_rl.losses import LossBase
from megatron_rl.losses.base import check_choice
from megatron_rl.packing.plan import RankBatch
from megatron_rl.ranks import ParallelInfo, gather
from megatron_rl.sample import Sample, TopK
from megatron_rl.weights.engine_update import update_engine
from megatron_rl.weights.export import BUCKET_BYTES
from megatron_rl.weights.sender import Report, WeightLoader, WeightReceiver, WeightSender

if TYPE_CHECKING:
    from megatron_rl.step.training import Training


class MegatronWorker:
    """Runs in one process, under torchrun, or in a `WorkerGroup`.

    Under torchrun every rank makes the same calls. The worker uses the default process group if there is one, and
    otherwise makes it.

    Args:
        inputs: With `global`, every rank passes all the samples, and gets all the results. With `local`, a rank passes
            its DP rank's share, and gets the results for that share. Metrics are always those of the whole call.

    Attributes:
        parallel_info: This rank's place in the layout.
    """

    def __init__(self, config: WorkerConfig, *, inputs: Inputs = "global") -> None:
        self.config = WorkerConfig.model_validate(config)
        check_choice("inputs", inputs, Inputs)
        lockstep.check()
        device, backend = backend_device(self.config), backend_class(self.config)
        from megatron_rl.checkpoint.background_save import BackgroundSave
        from megatron_rl.step.models import RankModels
        from megatron_rl.step.training import Training

        with torch_defaults(), torch.enable_grad():
            models = RankModels(self.config, backend, device)
        self._training: Training | None = Training(models)
        self.parallel_info: ParallelInfo = models.info
        self._world = World(self.config, gather(self.parallel_info), models.costs, inputs)
        self._dispatched = False
        self._save = BackgroundSave()

    @property
    def weight_version(self) -> int:
        """How many optimizer steps have changed the weights."""
        return self._check_open().models.version

    @property
    def model_chunks(self) -> list[torch.nn.Module]:
        """This rank's Megatron modules, for a subclass to inspect. Provisional.

        With `optimizer.overlap` every rank must ask, since this waits for the last step's weights.
        """
        with lockstep.watched():
            return self._ready().models.policy.modules()

    @overload
    def compute_logps(
        self,
        samples: Sequence[Sample],
        *,
        return_entropy: Literal[False] = False,
        return_routes: Literal[False] = False,
    ) -> list[Tensor]: ...

    @overload
    def compute_logps(
        self, samples: Sequence[Sample], *, return_entropy: bool = False, return_routes: bool = False
    ) -> tuple[list[Tensor], ...]: ...

    @dispatch_collect("samples", "_sample_lists")
    def compute_logps(
        self, samples: Sequence[Sample], *, return_entropy: bool = False, return_routes: bool = False
    ) -> Any:
        """Return one fp32 CPU tensor per sample, as long as its response, with 0 where `loss_mask` is 0.

        With either option, return a tuple of lists: those log-probs, then the entropies in the same form, and then the
        experts that were chosen, as `routed_experts`. The tuple has only what was asked for.
        """
        lists = self._ready().models.scores(_whole(samples), entropy=return_entropy, routes=return_routes)
        return lists if return_entropy or return_routes else lists[0]

    @dispatch_collect("_without_routes", "samples")
    def compute_ref_logps(self, samples: Sequence[Sample]) -> list[Tensor]:
        """Like `compute_logps`, under the reference: the starting weights, which are loaded when first needed."""
        return self._ready().models.reference.logprobs(_whole(samples))

    @dispatch_collect("samples", "samples")
    def compute_values(self, samples: Sequence[Sample]) -> list[Tensor]:
        """Like `compute_logps`, for a critic: entry `i` is the value of the state before `response[i]`."""
        return self._ready().models.values(_whole(samples))

    @dispatch_collect("_model_path", "first")
    def init_teacher_model(
        self, path: str | os.PathLike[str] | None = None, *, offload: bool = False, head_only: bool = False
    ) -> None:
        """Load a teacher in this worker's layout and dtype. It may be of another size or family.

        Args:
            path: A hub name or a folder, whose tokenizer must match. None makes the worker's own current weights the
                teacher, as in a group that serves as one. Samples that all have a `teacher_prompt` imply that.
            offload: Keep the teacher's layers in host memory between its passes.
            head_only: Load only the output layer, for samples that carry `teacher_hidden` from another group.
        """
        self._ready().models.init_teacher(
            None if path is None else os.fspath(path), offload=offload, head_only=head_only
        )

    @dispatch_collect("_without_routes", "samples")
    def compute_teacher_logps(self, samples: Sequence[Sample]) -> list[Tensor]:
        """Like `compute_logps`, under the teacher, which reads `teacher_prompt` where a sample has one."""
        batch = _whole(samples)
        return self._ready().models.teacher_for(batch).logprobs(batch)

    @dispatch_collect("_without_routes", "samples")
    def compute_teacher_hidden(self, samples: Sequence[Sample]) -> list[Tensor]:
        """Return each sample's `teacher_hidden`, from which a student recovers the teacher's exact distribution."""
        batch = _whole(samples)
        return self._ready().models.teacher_for(batch).hidden_states(batch)

    @dispatch_collect("_without_routes", "samples")
    def compute_teacher_topk(self, samples: Sequence[Sample], k: int, *, temperature: float = 1.0) -> list[TopK]:
        """Return each sample's `teacher_topk`. Give the temperature of the loss that will read it."""
        batch = _whole(samples)
        return self._ready().models.teacher_for(batch).top_k(batch, k, temperature)

    @dispatch_collect("samples", "first")
    def train_step(self, samples: Sequence[Sample], loss: LossBase) -> dict[str, float]:
        """Run `forward_backward` and then `optimizer_step`, and return the step's metrics."""
        training = self._check_open()
        training.step_follows = True
        try:
            self.forward_backward(samples, loss)
        finally:
            training.step_follows = False
        return self.optimizer_step()

    @dispatch_collect("samples", "first")
    def forward_backward(self, samples: Sequence[Sample], loss: LossBase) -> dict[str, float]:
        """Add to the next step's gradient, and return this call's metrics.

        Several calls equal one call on all their samples. The reference and teacher run here if the loss needs them.
        """
        return self._ready(settle=False).forward_backward(cast(RankBatch, samples), loss)

    @dispatch_collect("broadcast", "first")
    def optimizer_step(self, lr: float | None = None) -> dict[str, float]:
        """Apply the gradient, at `lr` or the schedule's rate, and return the metrics of all calls since the last step.

        They include `loss`, `grad_norm` (before clipping), `lr` and `skipped_step`. The last is 1 if the gradient was
        not finite, in which case nothing changed.
        """
        return self._ready().optimizer_step(lr)

    @dispatch_collect("broadcast", "first")
    def zero_grad(self) -> None:
        """Drop the gradient and the metrics of all calls since the last optimizer step, if there are any."""
        self._ready().zero_grad()

    @dispatch_collect("_every_sample", "first")
    def evaluate(self, samples: Sequence[Sample], loss: LossBase) -> dict[str, float]:
        """Return the loss and its metrics over all the samples, with no backward pass and no effect on any step."""
        return self._ready().evaluate(_whole(samples), loss)

    @dispatch_collect("broadcast", "first")
    def get_metric_reductions(self) -> dict[str, tuple[str, float]]:
        """Return how each metric of the last optimizer step was reduced, so that several steps can be merged.

        Each has `mean`, `sum`, `max` or `min`, and a count: for a mean what it is over, and otherwise 0.
        """
        return dict(self._check_open().reductions)

    @dispatch_collect("broadcast", "first")
    def get_loss_parameters(self) -> dict[str, Tensor]:
        """Return CPU copies of the losses' own parameters as trained so far, under names such as `FlowLoss.log_z`."""
        return {name: value.clone() for name, value in self._check_open().loss_parameters().items()}

    @dispatch_collect("broadcast", "first")
    def reset_reference(self) -> None:
        """Make the current weights the reference."""
        self._ready().models.reference.reset()

    @dispatch_collect("broadcast", "first")
    def reset_optimizer(self) -> None:
        """Forget the optimizer's moments, and start its schedule again."""
        self._ready().reset_optimizer()

    def export_weights(
        self, *, bucket_bytes: int = BUCKET_BYTES, adapter_only: bool = False
    ) -> Generator[dict[str, Tensor], None, None]:
        """Yield copies of the weights under their Hugging Face names, at most `bucket_bytes` at a time.

        Tensors that Megatron stores as one share a bucket, and go alone if they exceed the limit. Under torchrun every
        rank iterates; any of them may stop early. A LoRA adapter is merged, or with `adapter_only` is all that is
        yielded, under peft's names.
        """
        with lockstep.watched(), torch_defaults():
            if not self._dispatched:
                self._begin_call("export_weights")
            return self._ready("weights").models.outputs.stream(bucket_bytes, adapter_only)

    def update_weights(
        self, engine: WeightLoader | WeightReceiver, adapter_only: bool = False, *, interrupt: bool = False
    ) -> dict[str, float]:
        """Give a rollout engine the current weights, and return the `sync/*` metrics.

        A LoRA adapter is merged in, or with `adapter_only` is all that an SGLang server gets. The update waits for
        the requests that are running. With `interrupt` it does not, and they go on under the new weights.
        """
        self.is_saving()  # a failed save is raised before the engine is touched
        return update_engine(self, engine, adapter_only, interrupt)

    @dispatch_collect("broadcast", "first")
    def _run_sender(self, sender: WeightSender) -> Report:
        with lockstep.watched(sends=True):
            outputs = self._ready("weights").models.outputs
            return outputs.send(sender, self.weight_version, self._world.ranks, self._world.costs)

    @dispatch_collect("broadcast", "first")
    def offload_to_cpu(self, *, keep_weights: bool = False) -> None:
        """Free the device: move the weights, gradients, optimizer, reference and teacher to host memory.

        With `keep_weights` the weights stay, so that they can still be exported or sent. Safe to call twice.
        """
        self._ready("nothing").models.offload(keep_weights)

    @dispatch_collect("broadcast", "first")
    def reload_to_gpu(self) -> None:
        """Undo `offload_to_cpu`. Safe to call twice."""
        self._ready("nothing").models.reload()

    @dispatch_collect("_path", "first")
    def save_hf(self, path: str | os.PathLike[str], *, stop_token_ids: Sequence[int] = ()) -> None:
        """Write a folder that transformers loads, in the worker's dtype and with the tokenizer files.

        The saved model stops at the source's stop tokens, at its tokenizer's EOS, and at `stop_token_ids`.
        """
        self._ready("weights").models.outputs.save_hf(Path(path).expanduser(), stop_token_ids)

    @dispatch_collect("_path", "first")
    def save_adapter(self, path: str | os.PathLike[str]) -> None:
        """Have rank 0 write the LoRA adapter as a folder that peft loads, and that the `lora` option accepts."""
        self._ready("weights").models.outputs.save_adapter(Path(path).expanduser())

    @dispatch_collect("_path", "first")
    def save_checkpoint(self, path: str | os.PathLike[str], *, user_state: Any = None, wait: bool = True) -> None:
        """Write all that training needs to go on, in any layout, with `user_state`. The folder is whole or absent.

        With `wait=False`, return once all of it is copied to host memory, and write it in the background. If that
        fails, the next call raises `InputError` and does nothing else. A save first waits for the one in progress.
        """
        from megatron_rl.checkpoint.snapshot import write

        training = self._ready()
        self._save.make_way()
        (write if wait else self._save.start)(training.snapshot(user_state), Path(path).expanduser())

    @dispatch_collect("broadcast", "first")
    def wait_for_checkpoint(self) -> None:
        """Wait until the last save with `wait=False` is whole, or raise its error, even if another call already has."""
        self._save.wait()

    @dispatch_collect("broadcast", "first")
    def is_saving(self) -> bool:
        """Return whether any rank is still writing a save with `wait=False`, without waiting for it."""
        self._save.poll()
        return self._save.is_running

    @dispatch_collect("_path", "first")
    def load_checkpoint(self, path: str | os.PathLike[str]) -> Any:
        """Go on from a checkpoint of the same model, saved in any layout, and return its `user_state`."""
        training = self._ready()
        self._save.join()
        self._save.poll()
        return training.load_checkpoint(Path(path).expanduser())

    @dispatch_collect("_path", "first")
    def start_profile(self, path: str | os.PathLike[str], *, ranks: Sequence[int] | None = None) -> None:
        """Record the calls until `stop_profile` in a torch profile, on `ranks` or one rank of each pipeline stage."""
        self._check_open().models.profiler.start(Path(path), ranks)

    @dispatch_collect("broadcast", "first")
    def stop_profile(self) -> None:
        """Have each recording rank write its trace, as `rank-N.json.gz` in the folder that `start_profile` got."""
        self._check_open().models.profiler.stop()

    @dispatch_collect("broadcast", "all")
    def get_parallel_info(self) -> ParallelInfo:
        """Return a list with every rank's place in the layout."""
        return self.parallel_info

    def shutdown(self) -> None:
        """Wait for a save in progress, free the models, and destroy Megatron's process groups. Safe to call twice."""
        self._join_save()
        training, self._training = self._training, None
        if training is not None:
            training.models.close()
            del training
            # The models are in reference cycles, with their groups' threads and sockets. Some come loose only after
            # a first pass has freed their owners.
            gc.collect()
            gc.collect()
        self._save.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: object) -> None:
        # If this rank failed alone, its peers are in a collective, and destroying NCCL groups would wait for them.
        is_shared = error is None or isinstance(error, InputError | LossError | RolloutError)
        if (is_shared and lockstep.position() != lockstep.LOST) or self.parallel_info.world_size == 1:
            try:
                self.shutdown()
            except InputError as later:
                if error is None:
                    raise
                error.add_note(f"While the worker was shut down: {later}")

    def _join_save(self) -> None:
        self._save.join()

    def _begin_call(self, name: str) -> None:
        """All ranks run this before a call from outside. A sender is in the middle of an update, which must go on."""
        if name not in ("wait_for_checkpoint", "_run_sender"):
            self._save.poll()

    def _check_open(self) -> "Training":
        if self._training is None:
            raise WorkerError("The worker has been shut down.")
        if self._training.models.failure is not None:
            raise WorkerError(self._training.models.failure)
        return self._training

    def _ready(self, on_device: Literal["all", "weights", "nothing"] = "all", *, settle: bool = True) -> "Training":
        """Refuse a call whose tensors are offloaded. With `settle`, wait for the last step's weights."""
        training = self._check_open()
        if (gone := training.models.offloaded) and (on_device == "all" or (on_device, gone) == ("weights", "all")):
            raise InputError("The worker is offloaded to the CPU. Call reload_to_gpu() first.")
        if settle:
            training.settle()
        return training


def _whole(samples: Sequence[Sample]) -> RankBatch:
    batch = cast(RankBatch, samples)
    if not batch.summary.complete:
        raise InputError(
            "These samples were packed for a loss that skips some of them, so they cannot all be scored. "
            "Give your method the dispatch mode 'broadcast'."
        )
    return batch
