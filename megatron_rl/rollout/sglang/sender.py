"""One checked update of SGLang servers: pause, send, flush, verify, set the version, continue.

Rank 0 gives the orders, and every rank ends with the same report or the same error. After an error the servers are
paused and keep their version, and the next update starts afresh.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import TypeVar

from megatron_rl.bridges.form import Form
from megatron_rl.bridges.names import HF_OUTPUT_LAYER
from megatron_rl.errors import InputError, RolloutError, WorkerError
from megatron_rl.rollout.sglang import checks, deltas
from megatron_rl.rollout.sglang.adapter import check_adapter, load_adapter, unload_adapters
from megatron_rl.rollout.sglang.changes import Changes
from megatron_rl.rollout.sglang.server import Server, each_that_answers
from megatron_rl.weights.baseline import Baseline
from megatron_rl.weights.connections import Connections, History, bucket_limit, push
from megatron_rl.weights.fp8 import FP8Weights
from megatron_rl.weights.sender import Report
from megatron_rl.weights.shares import Traffic
from megatron_rl.weights.source import Shapes, ShardedSource, WeightSource, check_shapes
from megatron_rl.weights.stages import Stage
from megatron_rl.weights.transports.base import Transport
from megatron_rl.weights.update import Request, each

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class SGLangReport(Report):
    """Attributes:
    adapter: The name to ask the servers for, if they hold the adapter apart from the base.
    probe: What the servers have yet to prove, if they could not score.
    """

    version: int
    adapter: str | None
    is_merged: bool
    probe: checks.Probe | None


@dataclass(frozen=True, kw_only=True)
class SGLangSender(Request):
    """Attributes:
    history: The engine's. The ranks have their own.
    shapes: The tensors that the servers' model takes.
    form: That of the model's family, if it has one.
    adapter: The name under which the adapter goes alone. None sends all the weights.
    can_score: False while the servers have memory for their weights alone.
    true_on_policy: Whether the servers' log-probs must equal the trainer's, whatever `verify` says.
    fp8: Quantizes the weights, for servers that hold them in FP8.
    """

    servers: Sequence[Server]
    history: History
    shapes: Shapes
    form: Form | None
    adapter: str | None
    probe_tokens: list[int]
    can_score: bool
    true_on_policy: bool
    fp8: FP8Weights | None = None

    def send(self, source: WeightSource, connections: Connections, version: int) -> SGLangReport:
        engines, workers = self.history, connections.history
        self._check(source, engines.merged | workers.merged)
        transport, order = connections.transport_for(self), partial(_order, source)
        before = source.on_first_rank(lambda: each_that_answers(self.servers, Server.weight_version))
        servers = [server for server in self.servers if server.url in before]
        # One that has another version than we left is new to the engine or to the worker, or has restarted.
        known = {url for url, held in before.items() if engines.versions.get(url) == held == workers.versions.get(url)}
        fresh = [server for server in servers if server.url not in known]
        connections.forget(fresh)
        loaded = {url: engines.adapters[url] | workers.adapters[url] for url in before}
        urls, is_merged = list(before), bool(source.lora and not self.adapter)
        workers.record(urls, None, self.adapter, is_merged=is_merged)
        metrics: dict[str, float] = {}
        try:
            order(servers, Server.pause)
            laden = [server for server in servers if loaded[server.url]]
            order(laden, lambda server: unload_adapters(server, loaded[server.url]))
            if self.adapter and source.lora:
                factors = source.lora.factors()
                [sent, *_] = order(servers, partial(load_adapter, self.adapter, source.lora.peft, factors))
            else:
                if self.options.delta and isinstance(source, ShardedSource):
                    pushes, stale = self._send_changes(source, transport, connections.baseline, servers, fresh)
                    metrics["sync/full_updates"] = float(len(stale))
                else:
                    pushes = [self._send_whole(source, transport, servers, self._to_prove(fresh))]
                sent = sum(traffic.sent for traffic in pushes)
                metrics["sync/rank_bytes"] = float(_most_on_a_rank(pushes))
            order(servers, Server.flush_cache)
            # A new adapter changes nothing, so its first check would prove little.
            probe = self._probe(source) if fresh or self.adapter else None
            if probe and self.can_score:
                order(servers, Server.unpause)  # a paused server scores nothing
                order(servers, probe.check)
                probe = None
            order(servers, lambda server: server.set_weight_version(str(version)))
            order(servers, Server.unpause)
        except (InputError, RolloutError, WorkerError) as error:  # these reach every rank
            connections.forget(servers)
            order(servers, lambda server: server.hold(before[server.url]))
            if isinstance(error, InputError):  # which would tell the engine that no server was touched
                raise RolloutError(f"{error} The servers stay paused, with a part of the update.") from None
            raise
        workers.record(urls, version, self.adapter, is_merged=is_merged)
        return SGLangReport(
            urls=urls,
            sent_bytes=sent,
            metrics=metrics,
            version=version,
            adapter=self.adapter,
            is_merged=is_merged,
            probe=probe,
        )

    @property
    def _stages(self) -> list[Stage]:
        return [self.fp8] if self.fp8 else []

    def _to_prove(self, servers: Sequence[Server]) -> Sequence[Server]:
        return servers if self.options.verify == "all" else []

    def _send_whole(
        self, source: WeightSource, transport: Transport, servers: Sequence[Server], doubted: Sequence[Server]
    ) -> Traffic:
        """The `doubted` must prove that they have written every weight."""
        request = replace(self, servers=servers)
        pushes: list[Traffic] = []
        push_all = partial(push, source, transport, request, again=bool(doubted), stages=self._stages)
        checks.push_with_proof(lambda: pushes.append(push_all()), partial(_order, source, doubted))
        return pushes[-1]

    def _send_changes(
        self,
        source: ShardedSource,
        transport: Transport,
        baseline: Baseline,
        servers: Sequence[Server],
        fresh: Sequence[Server],
    ) -> tuple[list[Traffic], list[Server]]:
        """Send a delta to the servers that hold the baseline. Return too the others, which get a full update."""
        order, earlier = partial(_order, source), baseline.unreadable
        known = [server for server in servers if server not in fresh and server.url in earlier]
        current = list(compress(known, order(known, partial(deltas.holds, baseline.name))))
        whole = {name for server in current for name in earlier[server.url]} if current else None
        changes = Changes(source, baseline, self._stages, bucket_limit(self, transport), whole)
        unproven = partial(deltas.unproven, changes.name, changes.checksums)
        pushes = []

        def refill(wanting: Sequence[Server], doubted: Sequence[Server]) -> dict[str, set[str]]:
            order(wanting, deltas.watch)
            pushes.append(self._send_whole(source, transport, wanting, doubted))
            return {server.url: names for server, names in zip(wanting, order(wanting, unproven), strict=True)}

        if current and changes.is_sparse:
            pushes.append(push(changes, transport, replace(self, servers=current), again=False))
        elif current:
            pushes.append(self._send_whole(source, transport, current, []))
        stale = list(servers)
        for server, names in zip(current, order(current, unproven), strict=True):
            if not (wrong := names - earlier[server.url]):
                stale.remove(server)
            elif source.rank == 0:
                deltas.warn_of_failure(server.url, wrong)
        if stale:
            doubted = self._to_prove([server for server in stale if server in fresh or server in current])
            found = refill(stale, doubted)
            # What differs now is taken to be unreadable. If it was readable before, it may have been missed instead.
            worse = {url for url in found.keys() & earlier.keys() if found[url] - earlier[url]}
            if suspects := [server for server in stale if server.url in worse and server not in doubted]:
                found |= refill(suspects, suspects)
            baseline.unreadable |= found
            for url, names in found.items() if source.rank == 0 else ():
                deltas.warn_if_useless(url, names, changes.sizes)
        return pushes, stale

    def _check(self, source: WeightSource, merged: set[str]) -> None:
        shapes, peft = source.shapes, source.lora.peft if source.lora else None
        output_layer = self.form.output_layer if self.form else HF_OUTPUT_LAYER
        if self.form and self.form.towers:  # the FSDP backend sends them too
            shapes = {name: shape for name, shape in shapes.items() if not self.form.is_outside(name)}
        if peft and peft.adapts_vocabulary and output_layer not in self.shapes:
            if not self.adapter:
                raise InputError(
                    "The adapter changes the embedding and the output layer apart, but the server's model ties them. "
                    "Use adapter_only=True, or serve a folder from this worker's save_hf, which unties them."
                )
            shapes = {name: shape for name, shape in shapes.items() if name != output_layer}
        check_shapes(shapes, self.shapes, whole=True)
        for server in self.servers:
            checks.check_server(server)
            if self.options.verify == "all" and not self.adapter:
                checks.check_provable(server)
            if self.adapter:
                check_adapter(peft, server, self.shapes)
                if server.facts["load_format"] == "dummy":
                    raise InputError(f"{server.url} was started with load_format=dummy, and so has no base to adapt.")
                if server.url in merged:
                    raise InputError(f"{server.url} was sent merged weights, so an adapter would count twice there.")

    def _probe(self, source: WeightSource) -> checks.Probe | None:
        if source.scorer is None or (self.options.verify == "none" and not self.true_on_policy):
            return None
        tokens = self.probe_tokens[: source.scorer.max_tokens]
        return checks.Probe(
            tokens, source.scorer.logprobs(tokens), source.scorer.dtype, self.adapter, self.true_on_policy
        )


def _most_on_a_rank(pushes: Sequence[Traffic]) -> int:
    received: Counter[tuple[str, int]] = Counter()
    for traffic in pushes:
        received.update({(url, at): size for url, sizes in traffic.by_rank.items() for at, size in enumerate(sizes)})
    return max(received.values())


def _order(source: WeightSource, servers: Sequence[Server], action: Callable[[Server], T]) -> list[T]:
    return source.on_first_rank(lambda: each(servers, action)) if servers else []
