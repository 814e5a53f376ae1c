"""A run on some hardware: the GPUs that it takes, and its peak memory in each phase."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from megatron_rl.bridges.costs import cache_entries
from megatron_rl.losses import LossBase
from megatron_rl.plan.activations import element_bytes
from megatron_rl.plan.groups import Group, read_groups
from megatron_rl.plan.samplers import GIB, Replica
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.plugins import build_loss
from megatron_rl.trainer.signals import needs_engine
from megatron_rl.weights.export import BUCKET_BYTES

# On each GPU, and not measured: the CUDA context and a released server's, fragmentation, and about half a GiB for each
# of a rank's NCCL groups.
RESERVE = 8 * GIB
_BUCKET_COPIES = 2  # as received, and under Hugging Face's names
_DELTA_COPIES = 3  # to compare a bucket with the last one sent, and to encode the changes


class Hardware(NamedTuple):
    gpu_gib: float = 80
    gpus_per_node: int = 8
    nodes: int | None = None
    host_gib: float | None = None


class Phase(NamedTuple):
    """`gpu` is the bytes of the fullest GPU."""

    name: str
    gpu: int


@dataclass(frozen=True)
class Job:
    """Attributes:
    samples: Whether the run starts a rollout engine.
    replica: One of the servers that the run launches, if it launches any.
    """

    run: RunConfig
    hardware: Hardware
    groups: list[Group]
    loss: LossBase
    samples: bool
    replica: Replica | None

    @classmethod
    def read(cls, run: RunConfig, hardware: Hardware) -> Self:
        groups, loss, servers, replica = read_groups(run), build_loss(run.loss), run.rollout.sglang, None
        if (samples := needs_engine(run, loss)) and servers and not servers.urls:
            replica = Replica(servers, run.model.path, groups[0].model.served, element_bytes(run), hardware.gpu_gib)
        return cls(run, hardware, groups, loss, samples, replica)

    @property
    def policy(self) -> Group:
        return self.groups[0]

    @property
    def longest_sample(self) -> int:
        """Only a rollout function makes a sample longer than one prompt and one response."""
        run = self.run
        prompt = None if run.rollout.function else run.data.max_prompt_tokens
        return min(run.token_budget, (prompt or run.token_budget) + run.max_response_tokens)

    @property
    def longest_sequence(self) -> int:
        """That the engine is asked for. An evaluation's is not trained on, and so may pass the token budget."""
        run = self.run
        own = filter(None, (one.max_new_tokens or run.rollout.max_new_tokens for one in run.eval_sets.values()))
        return max([self.longest_sample, *((run.data.max_prompt_tokens or 1) + tokens for tokens in own)])

    @property
    def gpus(self) -> int:
        servers = self.replica.config if self.replica else None
        apart = servers.replicas * servers.tp if servers and not servers.colocate else 0
        return apart + sum(group.config.parallel.world_size for group in self.groups)

    @property
    def nodes(self) -> int:
        return -(-self.gpus // self.hardware.gpus_per_node)

    def fits(self, phase: Phase) -> bool:
        return phase.gpu + RESERVE <= self.hardware.gpu_gib * GIB

    def phases(self) -> list[Phase]:
        return [phase for group in self.groups for phase in self.phases_of(group)]

    def phases_of(self, group: Group) -> Iterator[Phase]:
        held = [group.on_device(stage) for stage in group.stages]
        if group.name != "policy" or not self.samples:
            yield Phase("train" if group.name == "policy" else f"{group.name}'s group", max(map(sum, held)))
            return
        servers, resident = self.run.rollout.sglang, max(memory.resident for memory in held)
        # The embedded engine keeps the whole model on the driver's GPU, which a rank uses too.
        embedded = 0 if servers else element_bytes(self.run) * group.model.total
        generate = resident + (0 if servers else embedded + self._cache_bytes())
        copies = _BUCKET_COPIES + _DELTA_COPIES * bool(servers and servers.delta)
        buckets = copies * ((servers.bucket_bytes if servers else None) or BUCKET_BYTES)
        update = resident + embedded + buckets
        if (replica := self.replica) and replica.config.colocate:  # the ranks offload
            generate = replica.static_bytes
            update = max(memory.weights for memory in held) + replica.weight_bytes + buckets
        elif replica:
            generate = max(resident, replica.static_bytes)
        yield Phase("generate", generate)
        if group.teacher_layers != "nowhere":
            yield Phase("teacher pass", max(map(group.teacher_pass, group.stages)) + embedded)
        yield Phase("train", max(map(sum, held)) + embedded)
        yield Phase("update the sampler", update)

    def engine_bytes(self) -> int:
        """Of all the engines that the run starts on a CPU."""
        if replica := self.replica:
            return replica.config.replicas * replica.config.tp * replica.weight_bytes
        embeds = self.samples and self.run.rollout.sglang is None
        return element_bytes(self.run) * self.policy.model.total + self._cache_bytes() if embeds else 0

    def _cache_bytes(self) -> int:
        each = cache_entries(self.policy.model.family, self.run.max_generated_tokens)
        return element_bytes(self.run) * self.run.rollout.batch_size * each
