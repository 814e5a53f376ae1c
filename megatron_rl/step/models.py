"""One rank's models: the policy with any adapter, the reference and the teacher, on the device or in host memory.

Every check here gives the same answer on all ranks.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from megatron_rl.backend.base import Backend
from megatron_rl.backend.offload import HostStore
from megatron_rl.bridges.checkpoint import HFCheckpoint, locate
from megatron_rl.bridges.companions import download_companions
from megatron_rl.bridges.costs import attention_widths
from megatron_rl.bridges.peft_targets import PeftTargets
from megatron_rl.bridges.pretrained import Pretrained
from megatron_rl.bridges.registry import read_family
from megatron_rl.config import WorkerConfig
from megatron_rl.device import Device
from megatron_rl.errors import InputError
from megatron_rl.kernels.exact_coverage import check_coverage
from megatron_rl.kernels.sets import choose_kernels
from megatron_rl.packing.plan import ModelCosts, RankBatch
from megatron_rl.packing.validate import Routers
from megatron_rl.ranks import on_first_rank, together
from megatron_rl.step.checkpoints import Contents
from megatron_rl.step.family_check import check_family
from megatron_rl.step.loss_parameters import LossParameters
from megatron_rl.step.outputs import Outputs
from megatron_rl.step.profiling import Profiler
from megatron_rl.step.reference import AdapterReference, CopiedReference
from megatron_rl.step.scoring import compute_scores, compute_values
from megatron_rl.step.teacher import BaseTeacher, LoadedTeacher, Teacher


class RankModels:
    """Attributes:
    version: The optimizer steps that have changed the weights.
    edits: The changes to the weights. Unlike the version, a checkpoint does not set it back.
    failure: Why the weights cannot be trusted, if they cannot.
    """

    def __init__(self, config: WorkerConfig, backend: type[Backend], device: Device) -> None:
        self.config, self.version, self.edits = config, 0, 0
        self.failure: str | None = None
        self.offloaded: Literal["all", "all but the weights"] | None = None
        self.teacher: Teacher | None = None
        family = read_family(config.model.path, config.model.head, config.backend)
        kernels = choose_kernels(device.place, true_on_policy=config.needs_exact_kernels)
        if kernels.exact:
            check_coverage(family.whole_config, config, kernels.exact.longest)
        backend.check(config, family, device)
        peft = None if config.lora is None else PeftTargets(config.lora, family)
        with ExitStack() as cleanup:
            self.info = cleanup.enter_context(backend.joined(config, device, kernels))
            with together():
                checkpoint = HFCheckpoint(config.model.path)
            on_first_rank(lambda: download_companions(checkpoint.name, checkpoint.folder))  # for save_hf
            check_family(family, config, partial(backend, device=device, kernels=kernels), self.info)
            pretrained = Pretrained(family, checkpoint, config, untie=bool(peft and peft.adapts_vocabulary))
            self.policy = policy = backend(pretrained, config, device, kernels)
            pretrained.load(policy.slots)
            self.adapter = adapter = None if peft is None else policy.add_adapter(peft)
            self._cleanup = cleanup.pop_all()
        self._reference = AdapterReference(policy, adapter) if adapter else CopiedReference(policy)
        self.outputs = Outputs(policy, adapter, self._readable_version)
        self.loss_parameters = LossParameters(config.optimizer)
        self.contents = Contents(policy, adapter, self._reference, self.loss_parameters)
        self._host, self.profiler = HostStore(device), Profiler(self.info, device)

    def close(self) -> None:
        self.profiler.drop()
        self.outputs.close()
        self._cleanup.close()

    @contextmanager
    def changing_weights(self, action: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.failure = f"{action} failed part of the way, so the weights cannot be trusted: {error!r}"
            raise

    def _readable_version(self) -> int:
        """An export asks before each bucket."""
        if self.offloaded == "all":
            raise InputError("The worker was offloaded in the middle of an export.")
        return self.edits

    @property
    def costs(self) -> ModelCosts:
        family, hf = self.policy.family, self.policy.family.hf
        pairs = {keys: width / family.active_parameters for keys, width in attention_widths(family).items()}
        return ModelCosts(
            vocab_size=hf.vocab_size,
            attention_pair=pairs[None],
            windows=tuple((keys, pair) for keys, pair in pairs.items() if keys),
            head_token=hf.hidden_size * hf.vocab_size / family.active_parameters,
            routers=Routers(family.sparse_layers, family.experts, family.top_k) if family.experts else None,
            placeholders=family.placeholders,
            shares_prefixes=self.policy.shares_prefixes,
            enough_tokens=self.policy.kernels.enough_tokens,
            longest_sample=self.policy.longest_sample,
        )

    def offload(self, keep_weights: bool) -> None:
        keep_weights &= self.offloaded != "all"
        self.offloaded = "all but the weights" if keep_weights else "all"
        with together():
            self.policy.offload(self._host, keep_weights=keep_weights)
            self._host.park(self._reference.tensors() + (self.teacher.tensors() if self.teacher else []))
            if self.policy.device.place.type == "cuda":
                torch.cuda.empty_cache()

    def reload(self) -> None:
        with together():
            self._host.restore()
        self.offloaded = None

    def scores(self, batch: RankBatch, *, entropy: bool, routes: bool = False) -> tuple[list[Tensor], ...]:
        self.check_head("lm", "compute_logps")
        if routes and self.config.backend == "megatron" and not self.policy.family.experts:
            raise InputError("return_routes=True needs a model with experts.")
        if routes and not batch.summary.read_all:
            raise InputError("These samples were not packed for return_routes. Give your method that keyword too.")
        return compute_scores(self.policy, batch, entropy=entropy, routes=routes)

    def values(self, batch: RankBatch) -> list[Tensor]:
        self.check_head("value", "compute_values")
        return compute_values(self.policy, batch)

    @property
    def reference(self) -> AdapterReference | CopiedReference:
        self.check_head("lm", "The reference")
        return self._reference

    def init_teacher(self, path: str | None, *, offload: bool, head_only: bool) -> None:
        self.check_head("lm", "A teacher")
        if path is None and (offload or head_only):
            raise InputError("offload and head_only need the path of a teacher other than the worker's own model.")
        with together():
            base = self.policy.pretrained.checkpoint.folder
            is_base = path and locate(path, ["config.json"]).resolve() == base.resolve()
        if path is None:
            self.teacher = Teacher(self.policy)
        elif self.adapter and is_base:
            self.teacher = BaseTeacher(self.policy, self.adapter)
        else:
            self.teacher = LoadedTeacher(self.policy, self.info, path, offload, head_only)

    def teacher_for(self, batch: RankBatch) -> Teacher:
        self.check_head("lm", "A teacher")
        if self.teacher is None and batch.summary.teacher_prompts < batch.summary.samples:
            raise InputError("There is no teacher. Call init_teacher_model, or give every sample a teacher_prompt.")
        return self.teacher or Teacher(self.policy)

    def check_head(self, head: str, what: str) -> None:
        if self.config.model.head != head:
            raise InputError(f"{what} needs model.head={head!r}, but this worker's is {self.config.model.head!r}.")
