"""One checked update of SGLang servers, as the ranks run it: pause, send, flush, verify, set the version, continue.

Rank 0 gives the orders, and every rank ends with the same report or the same error. After an error the servers are
paused and keep their version, and the next update starts afresh.
"""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from megatron_rl.errors import InputError, RolloutError, WorkerError
from megatron_rl.ranks import ParallelInfo, broadcast, on_first_rank, together
from megatron_rl.weights import checks
from megatron_rl.weights.adapter import check_adapter, load_adapter, unload_adapter
from megatron_rl.weights.exchange import Exchange
from megatron_rl.weights.export import BUCKET_BYTES, Exporter
from megatron_rl.weights.server import Refused, Server, each, each_that_answers
from megatron_rl.weights.transports import TRANSPORTS, choose_transport
from megatron_rl.weights.transports.base import Transport, Wait
from megatron_rl.weights.update import Report, Request

if TYPE_CHECKING:
    from megatron_rl.bridges.convert import Converter

T = TypeVar("T")
_HEAD = "lm_head.weight"
# A GPU's allocator keeps its memory. On a CPU both ends pay for each new page, so there smaller buckets are faster.
CPU_BUCKET_BYTES = 64 << 20


@dataclass(frozen=True, kw_only=True)
class Source:
    """The trainer's side. The two functions are collectives.

    Attributes:
        lora: The adapter's `PeftTargets`, if there is one. `factors` streams its tensors.
        score: From token ids to the log-probs of all but the first, at temperature 1.
    """

    exporter: Exporter
    converter: "Converter"
    ranks: Sequence[ParallelInfo]
    lora: Any
    factors: Callable[[], Iterator[dict[str, Tensor]]]
    score: Callable[[list[int]], Tensor]
    max_tokens: int
    dtype: str


def _order(servers: Sequence[Server], action: Callable[[Server], T]) -> list[T]:
    return on_first_rank(lambda: each(servers, action)) if servers else []


class ServerSync:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._transports: dict[str, Transport] = {}
        self._exchanges: dict[tuple[Any, ...], Exchange] = {}
        # By URL: the version that the last update left there, the adapter, and whether the base was overwritten.
        self._versions: dict[str, str] = {}
        self._adapters: dict[str, str] = {}
        self._merged: set[str] = set()

    def run(self, request: Request, version: int) -> Report:
        request = broadcast(request)
        transport = self._check(request)
        before = on_first_rank(lambda: each_that_answers(request.servers, Server.weight_version))
        servers = [server for server in request.servers if server.url in before]
        # One that has another version than we left is new to us, or has restarted.
        fresh = [server for server in servers if self._versions.pop(server.url, None) != before[server.url]]
        self._forget(fresh)
        adapter = f"megatron_rl-{version}-{broadcast(uuid.uuid4().hex[:8])}" if request.adapter_only else None
        try:
            _order(servers, Server.pause)
            if adapter is None:
                sent = self._send_weights(request, transport, servers, fresh if request.options.verify == "all" else [])
            else:
                sent = self._send_adapter(servers, adapter)
            _order(servers, Server.flush_cache)
            # A new adapter changes nothing, so its first check would prove little.
            wanted = request.options.verify != "none" and (fresh or adapter)
            probe = self._probe(servers, adapter) if wanted else None
            if probe and request.can_score:
                _order(servers, Server.unpause)  # a paused server scores nothing
                _order(servers, probe.check)
                probe = None
            _order(servers, lambda server: server.set_weight_version(str(version)))
            _order(servers, Server.unpause)
        except (RolloutError, WorkerError):  # both come from a collective, and so reach every rank
            self._forget(servers)
            _order(servers, lambda server: server.hold(before[server.url]))
            raise
        self._versions |= dict.fromkeys(before, str(version))
        return Report(version=version, urls=list(before), adapter=adapter, sent_bytes=sent, probe=probe)

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        pieces = (piece for unit in self._source.exporter.holders.values() for piece in unit)
        shapes = self._source.converter.hf_shapes
        return {name: tuple(shape) for piece in pieces for name, shape in shapes(piece).items()}

    @cached_property
    def _bytes(self) -> int:
        return sum(map(self._source.exporter.unit_bytes, self._source.exporter.holders))

    def _check(self, request: Request) -> Transport:
        shapes, lora = self._shapes, self._source.lora
        if lora and lora.adapts_vocabulary and _HEAD not in request.shapes:
            if not request.adapter_only:
                raise InputError(
                    "The adapter changes the embedding and the output layer apart, but the server's model ties them. "
                    "Use adapter_only=True, or serve a folder from this worker's save_hf, which unties them."
                )
            shapes = {name: shape for name, shape in shapes.items() if name != _HEAD}
        checks.check_shapes(shapes, request.shapes, whole=True)
        for server in request.servers:
            checks.check_server(server)
            if request.adapter_only:
                check_adapter(self._source.lora, server)
                if server.url in self._merged:
                    raise InputError(f"{server.url} was sent merged weights, so an adapter would count twice there.")
        wanted, device = request.options.transport, self._source.exporter.device
        name = choose_transport(request.servers, device) if wanted == "auto" else wanted
        if name not in self._transports:
            self._transports[name] = TRANSPORTS[name](device)
        self._transports[name].check(request)
        return self._transports[name]

    def _send_weights(self, request: Request, transport: Transport, servers: list[Server], fresh: list[Server]) -> int:
        self._merged.update(server.url for server in servers)
        self._unload_adapters(servers)
        checks.push_with_proof(partial(self._push, request, transport, servers), partial(_order, fresh))
        return self._bytes

    def _push(self, request: Request, transport: Transport, servers: list[Server]) -> None:
        source, me = self._source, self._source.ranks[dist.get_rank()]
        lane = [info.rank for info in source.ranks if info.pp_rank == me.pp_rank or not transport.by_stage]
        senders = transport.senders(servers, lane)
        mine = [server for server, sender in zip(servers, senders, strict=True) if sender == me.rank]
        limit = request.options.bucket_bytes or (CPU_BUCKET_BYTES if transport.device.type == "cpu" else BUCKET_BYTES)
        plan = (tuple(lane), tuple(sorted(set(transport.receivers(servers, senders)))), limit)
        if plan not in self._exchanges:
            self._exchanges = {plan: Exchange(source.exporter, source.converter, *plan)}
        with together():
            if me.rank == 0:
                _as_rollout_error(lambda: transport.begin(servers, request))

        failure: RolloutError | None = None
        wait: Wait = lambda: None  # noqa: E731
        # A rank whose server has failed goes on through the buckets, since the other ranks need its pieces.
        for bucket in self._exchanges[plan].buckets(transport.allocate):
            if failure is None:
                try:
                    _as_rollout_error(wait)
                except RolloutError as error:
                    failure = error
            transport.share(servers, bucket, failure)
            if failure is None and mine:
                try:
                    wait = _as_rollout_error(transport.send, mine, bucket)
                except RolloutError as error:
                    failure = error
        with together():
            if failure is not None:
                raise failure
            _as_rollout_error(wait)
        on_first_rank(lambda: transport.end(servers))

    def _send_adapter(self, servers: list[Server], name: str) -> int:
        factors = {key: tensor.cpu() for bucket in self._source.factors() for key, tensor in bucket.items()}
        self._unload_adapters(servers)
        self._adapters |= {server.url: name for server in servers}
        _order(servers, lambda server: load_adapter(server, name, self._source.lora.config, factors))
        return sum(tensor.nbytes for tensor in factors.values())

    def _unload_adapters(self, servers: list[Server]) -> None:
        def unload(server: Server) -> None:
            with suppress(Refused):  # its load failed, or the server has restarted since
                unload_adapter(server, self._adapters[server.url])

        _order([server for server in servers if server.url in self._adapters], unload)
        for server in servers:
            self._adapters.pop(server.url, None)

    def _probe(self, servers: list[Server], adapter: str | None) -> checks.Probe:
        source = self._source
        most = min(source.max_tokens, *(server.facts["max_req_input_len"] for server in servers))
        tokens = checks.probe_tokens(source.converter.family.hf.vocab_size, most)
        return checks.Probe(tokens, source.score(tokens), source.dtype, adapter)

    def _forget(self, servers: Sequence[Server]) -> None:
        for transport in self._transports.values():
            each(servers, transport.forget)

    def close(self) -> None:
        while self._transports:
            self._transports.popitem()[1].close()


def _as_rollout_error(function: Callable[..., T], *arguments: Any) -> T:
    """A transport can also fail in torch, in safetensors or on the disk, and the workers are none the worse for it."""
    try:
        return function(*arguments)
    except RolloutError:
        raise
    except Exception as error:
        raise RolloutError(f"The weights could not be sent: {error!r}") from error
