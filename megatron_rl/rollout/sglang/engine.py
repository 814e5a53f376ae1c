"""A rollout engine on SGLang servers. It reaches them over HTTP, and does not import SGLang."""

import asyncio
import os
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from torch import Tensor

from megatron_rl.errors import InputError, RolloutError
from megatron_rl.rollout.base import Completion, RolloutEngine, Truncation, check_count
from megatron_rl.rollout.sglang.asks import MIN_TEMPERATURE, Asks
from megatron_rl.rollout.sglang.checks import Probe, check_exact_server, probe_tokens
from megatron_rl.rollout.sglang.deltas import check_takes_deltas
from megatron_rl.rollout.sglang.drawing import Drawing, Weights, counted
from megatron_rl.rollout.sglang.flags import records_routes
from megatron_rl.rollout.sglang.launch_options import MAX_TP, LaunchOptions
from megatron_rl.rollout.sglang.quantization import with_quantization
from megatron_rl.rollout.sglang.replicas import MAX_REPLICAS, Replicas, RequestOptions, connect
from megatron_rl.rollout.sglang.sender import SGLangReport, SGLangSender
from megatron_rl.rollout.sglang.served_model import ServedModel
from megatron_rl.rollout.sglang.server import MEMORY, Server, each_that_answers
from megatron_rl.weights.connections import Connections, History
from megatron_rl.weights.sender import Interruptible, Report, WeightReceiver, run_update
from megatron_rl.weights.source import StreamSource
from megatron_rl.weights.update import SyncOptions, each

if TYPE_CHECKING:
    from megatron_rl.dispatch.cluster import OnRanks

_FAILED = "The last weight update failed, so the servers are paused."


class EngineOptions(SyncOptions, RequestOptions):
    """The keyword options of `SGLangEngine`."""


class SGLangEngine(RolloutEngine, WeightReceiver, Interruptible):
    """Connects to running servers, each a replica of one model. It is safe to use from several threads.

    Args:
        api_key: For generation. Defaults to `$SGLANG_API_KEY`.
        admin_api_key: For weight updates. Defaults to `$SGLANG_ADMIN_API_KEY`.
        model: Where the served model's config.json is, if this machine cannot read it where the servers did.
        true_on_policy: Demand servers in [True On-Policy mode](rollouts.md#true-on-policy-mode), and equal log-probs.
        options: Those of `EngineOptions`.
    """

    min_temperature = MIN_TEMPERATURE

    def __init__(
        self,
        url: str | Sequence[str],
        *,
        api_key: str | None = None,
        admin_api_key: str | None = None,
        model: str | os.PathLike[str] | None = None,
        true_on_policy: bool = False,
        **options: Any,
    ) -> None:
        self._options = EngineOptions(**options)
        if self._options.folder is not None:
            self._options = self._options.model_copy(update={"folder": self._options.folder.expanduser().absolute()})
        servers = connect(url, api_key, admin_api_key, self._options.timeout)
        for server in servers if true_on_policy else ():
            check_exact_server(server)
        for server in servers if self._options.delta else ():
            check_takes_deltas(server)
        self.true_on_policy = bool(true_on_policy)
        self._model = ServedModel(servers, None if model is None else os.fspath(model))
        servers = [with_quantization(server, None if model is None else self._model.folder) for server in servers]
        self.quantization = "fp8" if any(server.facts["fp8"] for server in servers) else None
        self._version: int | None = None
        self._history = History()
        self._adapter: str | None = None
        self._unready: str | None = None  # why generation is refused
        if empty := next((server for server in servers if server.lacks_weights()), None):
            self._unready = f"{empty.url} was started with load_format=dummy, and so has random weights."
        self._released: set[str] = set()
        self._out_of_step: set[str] = set()  # they missed a release or a resume, and so are not used again
        self._probe: Probe | None = None  # a check that waits for the servers' memory
        self._replicas = Replicas(servers, self._options)
        self._asks = Asks(self._model, self._replicas, self._weights)
        self._cleanup, self._updating = ExitStack(), ExitStack()

    @classmethod
    def launch(
        cls,
        model: str | os.PathLike[str],
        *,
        replicas: int = 1,
        tp: int = 1,
        ep: int = 1,
        attention_dp: int = 1,
        quantization: Literal["fp8"] | None = None,
        beside: "OnRanks | None" = None,
        released: bool = False,
        flags: Mapping[str, Any] | None = None,
        python: str | os.PathLike[str] | None = None,
        device: Literal["auto", "cpu", "cuda"] = "auto",
        api_key: str | None = None,
        true_on_policy: bool = False,
        startup_timeout: float = 3600.0,
        max_relaunches: int = 5,
        **options: Any,
    ) -> Self:
        """Start servers on Ray, with fresh keys. They end at `shutdown`, or with this process.

        Args:
            tp: The GPUs of each replica, which may be on several nodes.
            ep: Each replica's expert parallel size. It divides `tp`.
            attention_dp: Into how many groups a replica's GPUs split for attention. It divides `tp`.
            quantization: With `fp8`, the servers hold block-FP8 weights.
            beside: Run on this `WorkerGroup`'s GPUs, in turn with it. None takes GPUs of their own.
            released: Return as after `release_memory`. Where that is safe, the servers then read no weights at all.
            flags: SGLang's own, such as `{"mem_fraction_static": 0.7, "enable_return_routed_experts": True}`.
            python: The interpreter that has SGLang installed. Defaults to this one.
            api_key: For generation, in place of `$SGLANG_API_KEY` or else a fresh one.
            true_on_policy: Start the servers in [True On-Policy mode](rollouts.md#true-on-policy-mode).
            startup_timeout: Seconds that a server may take to start.
            max_relaunches: How many times each replica is launched again after it has died.
        """
        from megatron_rl.rollout.sglang.launch import Launch

        check_count("replicas", replicas, MAX_REPLICAS)
        check_count("tp", tp, MAX_TP)
        sizes: dict[str, Any] = {"replicas": replicas, "tp": tp, "ep": ep, "attention_dp": attention_dp}
        checked = EngineOptions(**options)
        launch = Launch(
            model=os.fspath(model),
            options=LaunchOptions(
                **sizes, quantization=quantization, startup_timeout=startup_timeout, max_relaunches=max_relaunches
            ),
            flags=flags or {},
            beside=beside,
            python=python,
            device=device,
            api_key=api_key,
            timeout=checked.timeout,
            true_on_policy=true_on_policy,
            released=released,
            is_verified=checked.verify == "all",
        )
        with ExitStack() as cleanup:
            fleet = cleanup.enter_context(launch.fleet())
            servers = fleet.start()
            keys: dict[str, Any] = {"api_key": servers[0].api_key, "admin_api_key": servers[0].admin_api_key}
            # A user's subclass need not know this keyword.
            mode: dict[str, Any] = {"true_on_policy": True} if true_on_policy else {}
            engine = cls([server.url for server in servers], model=model, **keys, **mode, **options)
            cleanup.callback(engine._replicas.close)
            engine._replicas.fleet = fleet
            for at, server in enumerate(engine._replicas.servers):
                server.beside = None if beside is None else at * tp
            if released:
                engine.release_memory()
            engine._cleanup = cleanup.pop_all()
        return engine

    @property
    def relaunches(self) -> int:
        """How many times a replica that had died has been launched again."""
        return fleet.relaunches if (fleet := self._replicas.fleet) else 0

    @property
    def lost_replicas(self) -> int:
        """How many times a launched replica has died or hung."""
        return len(self._replicas.lost)

    @property
    def is_stranded(self) -> bool:
        """Whether every launched replica that held the weights has died, so that only an update can help."""
        return self._replicas.is_stranded

    def keep_requests(self, wanted: bool = True) -> None:
        """While `is_stranded`, have requests wait for another thread's update. By default they fail."""
        self._replicas.waits_for_update = wanted

    def await_replica(self, timeout: float | None = None) -> bool:
        """Return whether a launched replica is ready for an update. Raise if `max_relaunches` leaves none.

        Colocated workers must be wholly offloaded, from the first call until one has returned True.
        """
        return fleet.await_one(timeout) if (fleet := self._replicas.fleet) else True

    @property
    def urls(self) -> list[str]:
        return [server.url for server in self._replicas.servers]

    @property
    def api_key(self) -> str | None:
        """The key for generation, which another client of launched servers needs."""
        return self._replicas.servers[0].api_key

    @property
    def stop_token_ids(self) -> list[int]:
        """The model's own end-of-sequence tokens. SGLang stops at them too, unless it is given no stop token at all."""
        return self._model.stop_token_ids

    @property
    def context_tokens(self) -> int:
        """The most tokens that a prompt and its response may have together. A response is cut off there."""
        return min(server.facts["max_req_input_len"] for server in self._replicas.servers) + 1

    @property
    def can_return_routes(self) -> bool:
        recorded = all(records_routes(server.facts) for server in self._replicas.servers)
        return recorded and self._model.routes_shape is not None

    @property
    def dtype(self) -> str:
        """What the servers compute in. If they differ, the least precise."""
        return min(map(self._model.dtype_on, self._replicas.servers), key=lambda name: name == "float32")

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        *,
        samples_per_prompt: int = 1,
        max_new_tokens: int | Sequence[int],
        temperature: float | None = None,
        stop_token_ids: Sequence[int] | None = None,
        stop: str | Sequence[str] | None = None,
        return_routes: bool = False,
        truncation: Truncation | None = None,
    ) -> list[list[Completion]]:
        options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "return_routes": return_routes, "stop": stop}
        asks = self._drawings(
            prompts, samples_per_prompt, temperature, stop_token_ids, truncation=truncation, **options
        )
        with counted(asks):
            drawn = [completion for found in self._replicas.ask_all(asks) for completion in found]
        return [drawn[start : start + samples_per_prompt] for start in range(0, len(drawn), samples_per_prompt)]

    async def complete(
        self,
        prompt: Sequence[int],
        *,
        max_new_tokens: int,
        temperature: float | None = None,
        stop_token_ids: Sequence[int] | None = None,
        stop: str | Sequence[str] | None = None,
        return_routes: bool = False,
        affinity: int | None = None,
        truncation: Truncation | None = None,
    ) -> Completion:
        options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": temperature, "stop": stop}
        options |= {"stop_token_ids": stop_token_ids, "return_routes": return_routes, "truncation": truncation}
        return (await self._complete_group(prompt, 1, affinity=affinity, **options))[0]

    async def _complete_with_later_routes(self, prompt: Sequence[int], known: int, **options: Any) -> Completion:
        if type(self).complete is not SGLangEngine.complete:  # a subclass's own must see every turn
            return await super()._complete_with_later_routes(prompt, known, **options)
        return (await self._complete_group(prompt, 1, return_routes=True, known_routes=known, **options))[0]

    async def _complete_group(
        self, prompt: Sequence[int], count: int, *, affinity: int | None = None, **options: Any
    ) -> list[Completion]:
        """Like `complete`, for `count` samples that share their prefill."""
        asked = self._replicas.submit(self._drawings([prompt], count, **options), affinity)
        return [completion for found in await asyncio.wrap_future(asked) for completion in found]

    def _drawings(
        self,
        prompts: Sequence[Sequence[int]],
        count: int,
        temperature: float | None = None,
        stop_token_ids: Sequence[int] | None = None,
        **options: Any,
    ) -> list[Drawing]:
        options["temperature"] = self._or_default(temperature)
        options["stop_token_ids"] = self.stop_token_ids if stop_token_ids is None else stop_token_ids
        return self._asks.make(prompts, count, context_tokens=self.context_tokens, **options)

    def _weights(self) -> Weights:
        if self._released:
            raise InputError("The servers have released their memory. Call resume_memory() first.")
        if self._unready:
            raise InputError(f"{self._unready} Call update_weights() first.")
        return Weights(self._version, self._adapter)

    def _held(self, interrupt: bool) -> AbstractContextManager[None]:
        return self._replicas.held(interrupt, has_failed=lambda: self._unready == _FAILED)

    def load_weights(self, buckets: Iterable[Mapping[str, Tensor]], *, version: int) -> None:
        """Send a stream from this process, inside the requests. `update_weights` is far faster, and checks more."""
        connections = Connections(torch.device("cpu"), self._history, only="http")
        if form := self._model.form:
            buckets = ({name: one for name, one in bucket.items() if not form.is_outside(name)} for bucket in buckets)
        with closing(StreamSource(buckets, self._model.shapes)) as source, closing(connections):
            run_update(self, lambda sender: sender.send(source, connections, version), adapter_only=False)

    def begin_update(self, *, adapter_only: bool) -> SGLangSender:
        for server in () if adapter_only else self._replicas.servers:
            self._model.check_takes_weights(server, self._options.transport)
        fp8 = None if adapter_only else self._model.fp8_weights(self._replicas.servers)
        with ExitStack() as held:
            held.enter_context(self._replicas.held())
            self._resume({"weights"})
            servers = self._muster()
            if self._probe:  # the last update's check has not passed yet, so this one must not go without
                self._history.versions.clear()
            self._sender = SGLangSender(
                servers=servers,
                options=self._options,
                model_folder=self._model.folder,
                history=self._history,
                shapes=self._model.shapes,
                fp8=fp8,
                form=self._model.form,
                adapter=f"megatron_rl-{uuid.uuid4().hex[:12]}" if adapter_only else None,
                probe_tokens=probe_tokens(self._model.text_config.vocab_size, self.context_tokens - 1),
                can_score=not self._released,
                true_on_policy=self.true_on_policy,
            )
            self._updating = held.pop_all()
        return self._sender

    def _muster(self) -> list[Server]:
        """Return the servers for an update, with those that have been launched again since the last."""
        replicas, fleet = self._replicas, self._replicas.fleet
        while fleet:
            for at, new in fleet.servers.items():
                if new.url != replicas.servers[at].url and fleet.survivors([new], self._match_memory):
                    server = replace(replicas.servers[at], url=new.url, facts=new.facts)
                    replicas.exchange(at, with_quantization(server, self._model.folder))
            if any(each(replicas.servers, fleet.is_alive)):
                break
            if replicas.waits_for_update:  # that caller does its own waiting, which it can break off
                raise RolloutError("Every replica has died.")
            if fleet.shares_gpus:
                raise RolloutError(
                    "Every replica has died, and a new one needs the whole of its GPUs to start. Offload the workers, "
                    "call the engine's await_replica() and release_memory(), reload the workers, and update again."
                )
            fleet.await_one(None)
        return [server for server in replicas.servers if server.url not in self._out_of_step | replicas.lost]

    def _match_memory(self, server: Server) -> None:
        """SGLang does nothing about a part that is already as it should be."""
        server.release(self._released)
        server.resume(MEMORY - self._released)

    def end_update(self, outcome: Report | BaseException) -> None:
        with self._updating:
            if isinstance(outcome, SGLangReport):
                self._version, self._adapter, self._unready = outcome.version, outcome.adapter, None
                self._replicas.usable, self._probe = outcome.urls, outcome.probe
                self._history.record(outcome.urls, outcome.version, outcome.adapter, is_merged=outcome.is_merged)
            elif not isinstance(outcome, InputError):  # any part of the adapter, or else of the weights, may have come
                self._unready, adapter = _FAILED, self._sender.adapter
                self._history.record(self.urls, None, adapter, is_merged=not adapter)
                if (fleet := self._replicas.fleet) and isinstance(outcome, RolloutError):
                    each(self._replicas.servers, fleet.is_alive)  # so that the caller can tell whether one has died

    def release_memory(self) -> None:
        """Have the servers give up their GPUs' memory, and with it their weights. Safe to call twice.

        It waits for a colocated replica that is being launched again, which has the GPUs too.
        """
        with self._replicas.held():
            if tags := MEMORY - self._released:
                self._unready = "The servers dropped their weights when they released their memory."
                self._on_usable(lambda server: server.release(tags))
                self._released.update(tags)
            if fleet := self._replicas.fleet:
                fleet.await_starts()

    def resume_memory(self) -> None:
        """Undo `release_memory`. Safe to call twice.

        Send the weights first: that takes back their memory alone, and the trainer can then leave before the cache
        takes the rest. A colocated replica that has died is launched again now.
        """
        with self._replicas.held():
            self._resume(MEMORY)
            if fleet := self._replicas.fleet:
                fleet.allow_starts()
            if self._probe and not self._unready:
                self._unready = _FAILED
                try:
                    self._on_usable(self._probe.check, needs_weights=True)
                except RolloutError:
                    each(self._replicas.servers, lambda server: server.hold("default"))  # so that it is checked again
                    raise
                self._unready = self._probe = None

    def _resume(self, wanted: Set[str]) -> None:
        if tags := self._released & wanted:
            self._on_usable(lambda server: server.resume(tags))
            self._released.difference_update(tags)

    def _on_usable(self, action: Callable[[Server], object], *, needs_weights: bool = False) -> None:
        replicas = self._replicas
        usable = [server for server in replicas.servers if server.url in replicas.usable]
        if fleet := replicas.fleet:  # one that has missed an update may take the next, so its memory stays in step
            fleet.survivors(usable if needs_weights else replicas.servers, action)
        else:
            replicas.usable = list(each_that_answers(usable, action))
            self._out_of_step = set(self.urls) - set(replicas.usable)

    def shutdown(self) -> None:
        """Stop the servers that `launch` started, and no others. Safe to call twice."""
        self._replicas.close()
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.shutdown()
