"""A run on some hardware: the GPUs that it takes, and its peak memory in each phase."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from megatron_rl.bridges.costs import cache_entries
from megatron_rl.plan.activations import element_bytes
from megatron_rl.plan.groups import Group
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.plugins import build_loss
from megatron_rl.trainer.signals import needs_engine
from megatron_rl.weights.export import BUCKET_BYTES

GIB = 1 << 30
# On each GPU, and not measured: the CUDA context and a released server's, fragmentation, and about half a GiB for each
# of a rank's NCCL groups.
RESERVE = 8 * GIB
_SERVER_SHARE = 0.85  # about what SGLang chooses without mem_fraction_static
_BUCKET_COPIES = 2  # as received, and under Hugging Face's names


class Hardware(NamedTuple):
    gpu_gib: float = 80
    gpus_per_node: int = 8
    nodes: int | None = None
    host_gib: float | None = None


class Phase(NamedTuple):
    """The bytes of the fullest GPU, and those of a node whose ranks all hold as much on the host as the fullest."""

    name: str
    gpu: int
    host: int


@dataclass(frozen=True)
class Job:
    run: RunConfig
    groups: list[Group]
    hardware: Hardware

    @property
    def policy(self) -> Group:
        return self.groups[0]

    @cached_property
    def samples(self) -> bool:
        """Whether the run starts a rollout engine."""
        return needs_engine(self.run, build_loss(self.run.loss))

    @property
    def longest_sample(self) -> int:
        """Only a rollout function makes a sample longer than one prompt and one response."""
        run = self.run
        prompt = None if run.rollout.function else run.data.max_prompt_tokens
        return min(run.token_budget, (prompt or run.token_budget) + run.max_response_tokens)

    @property
    def gpus(self) -> int:
        servers = self.run.rollout.sglang
        apart = servers.replicas * servers.tp if servers and not servers.urls and not servers.colocate else 0
        return apart + sum(group.config.parallel.world_size for group in self.groups)

    @property
    def nodes(self) -> int:
        return -(-self.gpus // self.hardware.gpus_per_node)

    def fits(self, phase: Phase) -> bool:
        return phase.gpu + RESERVE <= self.hardware.gpu_gib * GIB

    def phases(self) -> list[Phase]:
        return [phase for group in self.groups for phase in self.phases_of(group)]

    def phases_of(self, group: Group) -> Iterator[Phase]:
        ranks = min(self.hardware.gpus_per_node, group.config.parallel.world_size)
        held = [group.on_device(stage) for stage in group.stages]

        def peak(of_stage: Callable[[int], int]) -> int:
            return max(map(of_stage, group.stages))

        host = ranks * peak(group.on_host)
        if group.name != "policy":
            yield Phase(f"{group.name}'s group", max(map(sum, held)), host)
            return
        if not self.samples:
            yield Phase("train", max(map(sum, held)), host)
            return
        servers, resident = self.run.rollout.sglang, max(memory.resident for memory in held)
        # The embedded engine keeps the whole model on the driver's GPU, which a rank uses too.
        embedded = 0 if servers else element_bytes(self.run) * group.model.total
        generate = Phase("generate", resident + embedded + (0 if servers else self._cache_bytes()), host)
        buckets = _BUCKET_COPIES * ((servers.bucket_bytes if servers else None) or BUCKET_BYTES)
        update = Phase("update the sampler", resident + embedded + buckets, host)
        if servers and not servers.urls:
            weights, static = self.server_bytes()
            generate = generate._replace(gpu=max(resident, static))
            if servers.colocate:  # the ranks offload, and gradients that are zero need no copy
                parked = ranks * max(memory.resident - memory.gradients for memory in held)
                kept = max(memory.weights for memory in held)
                generate = generate._replace(gpu=static, host=host + parked)
                update = update._replace(gpu=kept + weights + buckets, host=host + parked)
        yield generate
        if group.teacher_layers != "nowhere":
            yield Phase("teacher pass", peak(group.teacher_pass) + embedded, host)
        yield Phase("train", max(map(sum, held)) + embedded, host)
        yield update

    def server_bytes(self) -> tuple[int, int]:
        """On one GPU of a launched server: its weights, and those with the cache that fills its share."""
        servers = self.run.rollout.sglang
        assert servers is not None
        share = float(servers.flags.get("mem_fraction_static", _SERVER_SHARE))
        return element_bytes(self.run) * self.policy.model.total // servers.tp, int(share * self.hardware.gpu_gib * GIB)

    def engine_bytes(self) -> int:
        """Of all the engines that the run starts on a CPU."""
        servers, weights = self.run.rollout.sglang, element_bytes(self.run) * self.policy.model.total
        if servers is None:
            return weights + self._cache_bytes()
        return 0 if servers.urls else servers.replicas * weights

    def _cache_bytes(self) -> int:
        each = cache_entries(self.policy.model.family, self.run.max_generated_tokens)
        return element_bytes(self.run) * self.run.rollout.batch_size * each
