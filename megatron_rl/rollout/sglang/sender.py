"""One checked update of SGLang servers: pause, send, flush, verify, set the version, continue.

Rank 0 gives the orders, and every rank ends with the same report or the same error. After an error the servers are
paused and keep their version, and the next update starts afresh.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from megatron_rl.bridges.form import Form
from megatron_rl.bridges.names import HF_OUTPUT_LAYER
from megatron_rl.errors import InputError, RolloutError, WorkerError
from megatron_rl.rollout.sglang import checks
from megatron_rl.rollout.sglang.adapter import check_adapter, load_adapter, unload_adapters
from megatron_rl.rollout.sglang.server import Server, each_that_answers
from megatron_rl.weights.connections import Connections, History, push
from megatron_rl.weights.sender import Report
from megatron_rl.weights.source import Shapes, WeightSource, check_shapes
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
    """

    servers: Sequence[Server]
    history: History
    shapes: Shapes
    form: Form | None
    adapter: str | None
    probe_tokens: list[int]
    can_score: bool
    true_on_policy: bool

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
        try:
            order(servers, Server.pause)
            laden = [server for server in servers if loaded[server.url]]
            order(laden, lambda server: unload_adapters(server, loaded[server.url]))
            if self.adapter and source.lora:
                factors = source.lora.factors()
                [sent, *_] = order(servers, partial(load_adapter, self.adapter, source.lora.peft, factors))
            else:
                unproven, request = fresh if self.options.verify == "all" else [], replace(self, servers=servers)
                push_all = partial(push, source, transport, request, again=bool(unproven))
                checks.push_with_proof(push_all, partial(order, unproven))
                sent = source.nbytes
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
            urls=urls, sent_bytes=sent, version=version, adapter=self.adapter, is_merged=is_merged, probe=probe
        )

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


def _order(source: WeightSource, servers: Sequence[Server], action: Callable[[Server], T]) -> list[T]:
    return source.on_first_rank(lambda: each(servers, action)) if servers else []
