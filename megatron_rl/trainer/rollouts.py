"""The run's rollout engine: how it starts, gets the weights, and takes turns with the trainer on shared GPUs."""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from megatron_rl import RolloutError, WorkerGroup
from megatron_rl.background import in_background
from megatron_rl.progress import doing, timed
from megatron_rl.rollout import EmbeddedEngine, SGLangEngine
from megatron_rl.rollout.sglang.engine import EngineOptions
from megatron_rl.rollout.sglang.launch_options import LaunchOptions
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.sampler import Engine, Sampler

Protection = Callable[[], AbstractContextManager[None]]
_POLL_SECONDS = 0.25


class EngineHost:
    """Starts the engine, which `cleanup` stops. `protected` keeps a signal from cutting a call of the workers short."""

    def __init__(
        self,
        config: RunConfig,
        sampler: Sampler,
        actor: WorkerGroup,
        cleanup: ExitStack,
        say: Callable[[str], None],
        protected: Protection,
    ) -> None:
        self._config, self._actor, self._say, self._served = config, actor, say, config.rollout.sglang
        self._protected, self._is_colocated = protected, bool(self._served and self._served.colocate)
        self._generator: torch.Generator | None = None
        self._launched: SGLangEngine | None = None
        self._sent_aside: tuple[int, dict[str, float]] | None = None  # the version and the metrics of that update
        wants_routes = config.wants_routes and bool(sampler.family.experts)
        with doing("Starting the rollout engine"):
            self.engine = self._start(cleanup, wants_routes)
        if config.steps and wants_routes and not sampler.replays(self.engine):
            say("Warning: the engine cannot return routes, so this MoE trains without routing replay.")

    def _start(self, cleanup: ExitStack, routes: bool) -> Engine:
        config, served, actor = self._config, self._served, self._actor
        if served is None:
            model, size = config.model, config.rollout.batch_size
            embedded = EmbeddedEngine(
                model.path,
                dtype=model.dtype,
                device=config.device,
                batch_size=size,
                seed=config.seed,
                true_on_policy=config.true_on_policy,
            )
            cleanup.callback(embedded.shutdown)
            self._generator = embedded.generator
            return embedded
        options = {name: getattr(served, name) for name in EngineOptions.model_fields}
        options["true_on_policy"] = config.true_on_policy
        if (served.folder or config.output_dir).expanduser().resolve() == config.output_dir.expanduser().resolve():
            options["folder"] = config.output_dir / "sync"  # each of the two has a lock of its own
        if served.urls:
            return cleanup.enter_context(SGLangEngine(served.urls, **options))
        if served.colocate:
            actor.offload_to_cpu()
        routes &= served.would_record_routes
        flags = {
            "dtype": config.model.dtype,
            "random_seed": config.seed % 2**32,
            "enable_return_routed_experts": routes,
        }
        engine = self._launched = cleanup.enter_context(
            SGLangEngine.launch(
                config.model.path,
                beside=actor if served.colocate else None,
                released=served.colocate,
                flags=flags | served.flags,
                python=served.python,
                device=config.device,
                **{name: getattr(served, name) for name in LaunchOptions.model_fields},
                **options,
            )
        )
        engine.keep_requests()
        if served.colocate:
            actor.reload_to_gpu()
        return engine

    def state(self) -> dict[str, Any]:
        """Return the engine's random state. Servers have none that could be saved."""
        if generator := self._generator:
            return {f"engine_{generator.device.type}": generator.get_state().numpy().tobytes().hex()}
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        if (generator := self._generator) and (saved := state.get(f"engine_{generator.device.type}")):
            generator.set_state(torch.tensor(list(bytes.fromhex(saved)), dtype=torch.uint8))

    @contextmanager
    def aside(self) -> Iterator[None]:
        """A turn that is no step's rollout. If the next turn needs the same weights, they are not sent again."""
        with self.turn() as metrics:
            yield
        if not self._is_colocated:  # colocated servers have dropped them
            sync = {name: value for name, value in metrics.items() if name.startswith("sync/")}
            self._sent_aside = self._actor.weight_version, sync

    @contextmanager
    def turn(self) -> Iterator[dict[str, float]]:
        """Give the engine the current weights, and for the length of the block any GPUs that it shares."""
        metrics: dict[str, float] = {}
        sent, self._sent_aside = self._sent_aside, None  # only once, since an update also brings back failed servers
        if sent and sent[0] == self._actor.weight_version:
            metrics |= sent[1] | {"time/sync": 0.0}
        else:
            self._hand_over(metrics, self._protected)
        if (engine := self._launched) is None:
            yield metrics
            return
        with self._reviving(engine):
            yield metrics
        if self._is_colocated:
            with timed("Offloading", metrics, "time/offload"):
                self._take_back(engine, self._protected)
        metrics["sync/relaunches"] = engine.relaunches

    def _hand_over(
        self, metrics: dict[str, float], protected: Protection, is_needed: Callable[[], bool] = lambda: True
    ) -> None:
        """A failed update is tried once more, and once more for each replica that is lost meanwhile."""
        engine, failures = self._launched, 0
        lost = engine.lost_replicas if engine else 0
        while True:
            if engine and engine.is_stranded and not self._await_replica(engine, metrics, protected, is_needed):
                return
            try:
                with protected():
                    return self._update(metrics)
            except RolloutError as error:
                failures += 1
                if failures > 1 + (engine.lost_replicas - lost if engine else 0):
                    raise
                self._say(f"The weight update failed, and is tried once more: {error}")
            if engine and self._is_colocated:  # the failure may have come at any point of the change of turns
                self._take_back(engine, protected)

    def _update(self, metrics: dict[str, float]) -> None:
        actor, engine = self._actor, self._launched if self._is_colocated else None
        adapter_only = bool(self._served and self._served.adapter_only)
        if engine:
            with timed("Offloading", metrics, "time/offload"):
                actor.offload_to_cpu(keep_weights=True)
        with timed("Updating the sampler's weights", metrics, "time/sync"):
            metrics |= actor.update_weights(self.engine, adapter_only, interrupt=self._config.rollout.max_staleness > 0)
        if engine:
            with timed("Offloading", metrics, "time/offload"):
                actor.offload_to_cpu()
                engine.resume_memory()

    def _take_back(self, engine: SGLangEngine, protected: Protection) -> None:
        engine.release_memory()
        with protected():
            self._actor.reload_to_gpu()

    def _await_replica(
        self, engine: SGLangEngine, metrics: dict[str, float], protected: Protection, is_needed: Callable[[], bool]
    ) -> bool:
        """Return whether one has come before it was no longer needed."""
        self._say("No replica holds the weights, so the run waits for one to be launched again.")
        if self._is_colocated:
            with protected():
                self._actor.offload_to_cpu()
        with timed("Waiting for a replica", metrics, "time/relaunch"):
            while not engine.await_replica(_POLL_SECONDS):
                if not is_needed():
                    return False
        if self._is_colocated:
            self._take_back(engine, protected)
        return True

    @contextmanager
    def _reviving(self, engine: SGLangEngine) -> Iterator[None]:
        """If the last replica dies in the block, its requests wait, and a thread gives the weights to the next.

        The block must leave the workers alone. The wait counts as its own time.
        """
        has_ended = threading.Event()

        def revive() -> None:
            while not has_ended.wait(_POLL_SECONDS):
                if engine.is_stranded:
                    with engine._held(interrupt=True):
                        self._hand_over({}, nullcontext, lambda: not has_ended.is_set())

        thread = in_background(revive)
        thread.add_done_callback(lambda _: engine.keep_requests(thread.exception() is None))
        try:
            yield
        except Exception:
            if thread.done():  # the block's own error follows from that of the thread
                thread.result()
            raise
        finally:
            has_ended.set()
            with self._protected():
                wait([thread])
        thread.result()
