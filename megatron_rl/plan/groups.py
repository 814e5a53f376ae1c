"""The worker groups of a run, and the bytes that one rank of each holds."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, NamedTuple, Self, TypeVar

from megatron_rl.bridges import register_family
from megatron_rl.bridges.auto_family import AutoFamily
from megatron_rl.bridges.registry import read_family
from megatron_rl.config import WorkerConfig
from megatron_rl.plan.activations import element_bytes, training_bytes, working_bytes
from megatron_rl.plan.parameters import Parameters, Share
from megatron_rl.plan.sharded import ShardedParameters
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.plugins import build_loss, find

Counted = TypeVar("Counted", Parameters, ShardedParameters)


class RankMemory(NamedTuple):
    """Bytes on the device in a training step."""

    weights: int
    gradients: int
    optimizer: int
    reference: int
    teacher: int
    activations: int

    @property
    def resident(self) -> int:
        return sum(self) - self.activations


@dataclass(frozen=True)
class Group(ABC, Generic[Counted]):
    """Attributes:
    name: Also the section of the config, unless it is the policy.
    teacher_layers: Where this group keeps them. It always keeps the teacher's output layer on the device.
    """

    name: Literal["policy", "teacher", "critic"]
    config: WorkerConfig
    model: Counted
    has_reference: bool = False
    teacher: Counted | None = None
    teacher_layers: Literal["device", "host", "nowhere"] = "nowhere"

    @property
    def stages(self) -> range:
        return range(self.config.parallel.pp)

    def changed(self, **sections: dict[str, object]) -> Self:
        new = {name: getattr(self.config, name).model_copy(update=values) for name, values in sections.items()}
        return replace(self, config=self.config.model_copy(update=new))

    @abstractmethod
    def on_device(self, stage: int) -> RankMemory: ...

    @abstractmethod
    def on_host(self, stage: int) -> int: ...

    def snapshot_bytes(self, stage: int) -> int:
        """Of the rank's part of a checkpoint. A checkpoint has no teacher, and under an adapter no base."""
        return 0 if self.name == "teacher" else self._saved_bytes(stage)

    @abstractmethod
    def _saved_bytes(self, stage: int) -> int: ...

    @abstractmethod
    def teacher_pass(self, stage: int) -> int:
        """Bytes on the device while a teacher on this group's ranks runs."""


class FSDPGroup(Group[ShardedParameters]):
    """The weights that are trained are their own fp32 master copies. The gathered weights count as activations."""

    def on_device(self, stage: int) -> RankMemory:
        config, model, size = self.config, self.model, element_bytes(self.config)
        if self.name == "teacher":
            return RankMemory(self._weight_bytes(), 0, 0, 0, 0, model.working_bytes(config))
        teacher = self.teacher.frozen_bytes(config) if self.teacher and self.teacher_layers == "device" else 0
        return RankMemory(
            weights=self._weight_bytes(),
            gradients=4 * self._trained(),
            optimizer=self._moment_bytes() * (not config.optimizer.offload),
            reference=(model.frozen_bytes(config) if config.lora is None else 4 * model.adapter) * self.has_reference,
            teacher=teacher + (size * self.teacher.output_layer if self.teacher else 0),
            activations=model.training_bytes(config, distills=self.teacher is not None),
        )

    def on_host(self, stage: int) -> int:
        return self._moment_bytes() * (self.name != "teacher" and self.config.optimizer.offload) + self._parked_bytes()

    def teacher_pass(self, stage: int) -> int:
        assert self.teacher is not None
        return self.on_device(stage).resident + self._parked_bytes() + self.teacher.working_bytes(self.config)

    def _saved_bytes(self, stage: int) -> int:
        held = self.on_device(stage)
        weights = held.weights if self.config.lora is None else 4 * self.model.adapter
        return weights + held.reference + self._moment_bytes()

    def _trained(self) -> int:
        return sum(self.model.held(self.config, only_trained=True)) if self.config.lora is None else self.model.adapter

    def _weight_bytes(self) -> int:
        if self.config.lora is not None:
            return self.model.frozen_bytes(self.config) + 4 * self.model.adapter
        widened = (4 - element_bytes(self.config)) * self.model.held(self.config, only_trained=True)[0]
        return self.model.frozen_bytes(self.config) + widened

    def _moment_bytes(self) -> int:
        return 4 * len(self.config.optimizer.moments) * self._trained()

    def _parked_bytes(self) -> int:
        return self.teacher.frozen_bytes(self.config) if self.teacher and self.teacher_layers == "host" else 0


class MegatronGroup(Group[Parameters]):
    def on_device(self, stage: int) -> RankMemory:
        config, size = self.config, element_bytes(self.config)
        base = self.model.base(config.parallel, stage, config.model.head)
        adapter, layers = self.model.adapter(config.parallel, stage), self.model.layers(config.parallel, stage)
        if self.name == "teacher":
            return RankMemory(size * base.total, 0, 0, 0, 0, working_bytes(config, self.model.family, layers, stage))
        trained = self._trained(stage).total
        teacher = self._teacher_bytes(stage) if self.teacher_layers == "device" else 0
        if self.teacher and stage == self.stages[-1]:
            teacher += size * self.teacher.vocabulary(config.parallel)
        return RankMemory(
            weights=size * (base.total + adapter.total) + 4 * self.model.adapter_scales(config.parallel, stage),
            gradients=4 * trained,
            optimizer=self._optimizer_bytes(stage)[0],
            reference=size * trained * self.has_reference,
            teacher=teacher,
            activations=training_bytes(config, self.model.family, layers, stage, distills=self.teacher is not None),
        )

    def on_host(self, stage: int) -> int:
        if self.name == "teacher":
            return 0
        return self._optimizer_bytes(stage)[1] + (self._teacher_bytes(stage) if self.teacher_layers == "host" else 0)

    def teacher_pass(self, stage: int) -> int:
        assert self.teacher is not None
        layers = self.teacher.layers(self.config.parallel, stage)
        loaded = self._teacher_bytes(stage) if self.teacher_layers == "host" else 0
        return self.on_device(stage).resident + loaded + working_bytes(self.config, self.teacher.family, layers, stage)

    def _saved_bytes(self, stage: int) -> int:
        config, trained = self.config, self._trained(stage)
        weights = self.model.base(config.parallel, stage, config.model.head) if config.lora is None else trained
        copies = element_bytes(config) * (1 + self.has_reference) * self._shard(weights)
        return copies + self._shard(trained) * self._state_bytes()

    def _trained(self, stage: int) -> Share:
        if self.config.lora is None:
            return self.model.trained(self.config.parallel, stage, self.config.model.head)
        return self.model.adapter(self.config.parallel, stage)

    def _teacher_bytes(self, stage: int) -> int:
        assert self.teacher is not None
        return element_bytes(self.config) * self.teacher.base(self.config.parallel, stage).total

    def _optimizer_bytes(self, stage: int) -> tuple[int, int]:
        """On the device and on the host."""
        shard, options = self._shard(self._trained(stage)), self.config.optimizer
        # On the host there is always a master copy, and a copy of the gradient.
        return (0, shard * (8 + 4 * len(options.moments))) if options.offload else (shard * self._state_bytes(), 0)

    def _state_bytes(self) -> int:
        """A parameter's moments, and its master copy if it needs one."""
        return 4 * (len(self.config.optimizer.moments) + (self.config.model.dtype == "bfloat16"))

    def _shard(self, share: Share) -> int:
        """The ranks that hold copies of a weight each keep, and save, an equal part of its state."""
        parallel = self.config.parallel
        copies = parallel.cp * parallel.dp
        return share.dense // copies + share.experts * parallel.ep * parallel.etp // (copies * parallel.tp)


def read_groups(run: RunConfig) -> list[Group]:
    """Return the groups that the trainer would start, the policy's first. Their layouts are not checked."""
    for name in run.families:
        register_family(find("families", name, {}))
    kind: type[Group] = FSDPGroup if run.backend == "fsdp" else MegatronGroup

    def count(path: str, head: str = "lm", lora: dict[str, Any] | str | None = None) -> Parameters | ShardedParameters:
        family = read_family(path, head, run.backend)
        return ShardedParameters(family, lora) if isinstance(family, AutoFamily) else Parameters(family, lora)

    policy, others = kind("policy", run.worker_config(), count(run.model.path, lora=run.lora)), []
    if run.advantage.kl_coef or "ref_logprobs" in build_loss(run.loss).requires:
        policy = replace(policy, has_reference=True)
    if (teacher := run.teacher) and teacher.path and not teacher.sglang:
        model = count(teacher.path)
        policy = replace(policy, teacher=model)
        if teacher.parallel:
            others.append(kind("teacher", run.worker_config(path=teacher.path, parallel=teacher.parallel), model))
        else:
            policy = replace(policy, teacher_layers="host" if teacher.offload else "device")
    if critic := run.critic:
        config = run.worker_config(path=critic.path, head="value", parallel=critic.parallel, optimizer=critic.optimizer)
        others.append(kind("critic", config, count(config.model.path, "value")))
    return [policy, *others]
