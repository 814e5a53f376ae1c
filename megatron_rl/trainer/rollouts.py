"""When the engine gets the weights and draws a rollout: in turn with training, or during it."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from megatron_rl import RolloutError, WorkerGroup
from megatron_rl.rollout import EmbeddedEngine, SGLangEngine
from megatron_rl.rollout.sglang.engine import EngineOptions
from megatron_rl.rollout.sglang.flags import records_routes
from megatron_rl.trainer.background import in_background
from megatron_rl.trainer.batch import Batch
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.sampler import Sampler

_SECONDS_TO_STOP = 10


class Rollouts:
    """Starts the engine, which `cleanup` stops."""

    def __init__(
        self, config: RunConfig, sampler: Sampler, actor: WorkerGroup, cleanup: ExitStack, say: Callable[[str], None]
    ) -> None:
        self._config, self._sampler, self._actor, self._say = config, sampler, actor, say
        self._served = config.rollout.sglang
        self._generator: torch.Generator | None = None
        self._ahead: Future[Batch] | None = None
        self._state_before_ahead: dict[str, Any] = {}
        self.engine = self._start_engine(cleanup)
        if config.steps and sampler.family.experts and config.rollout.wants_routes and not sampler.replays(self.engine):
            say("Warning: the engine cannot return routes, so this MoE trains without routing replay.")

    def _start_engine(self, cleanup: ExitStack) -> EmbeddedEngine | SGLangEngine:
        config, served, actor = self._config, self._served, self._actor
        if served is None:
            model, size = config.model, config.rollout.batch_size
            embedded = EmbeddedEngine(
                model.path, dtype=model.dtype, device=config.device, batch_size=size, seed=config.seed
            )
            self._generator = embedded.generator
            cleanup.callback(self._drop_ahead, embedded)
            return embedded
        options = {name: getattr(served, name) for name in EngineOptions.model_fields}
        if (served.folder or config.output_dir).expanduser().resolve() == config.output_dir.expanduser().resolve():
            options["folder"] = config.output_dir / "sync"  # each of the two has a lock of its own
        if served.urls:
            return cleanup.enter_context(SGLangEngine(served.urls, **options))
        if served.colocate:
            actor.offload_to_cpu()
        routes = config.rollout.wants_routes and bool(self._sampler.family.experts)
        routes &= records_routes({"enable_return_routed_experts": True, **served.flags})
        flags = {
            "dtype": config.model.dtype,
            "random_seed": config.seed % 2**32,
            "enable_return_routed_experts": routes,
        }
        engine = cleanup.enter_context(
            SGLangEngine.launch(
                config.model.path,
                replicas=served.replicas,
                tp=served.tp,
                beside=actor if served.colocate else None,
                flags=flags | served.flags,
                python=served.python,
                device=config.device,
                **options,
            )
        )
        if served.colocate:
            engine.release_memory()
            actor.reload_to_gpu()
        return engine

    def batches(self, steps: int) -> Iterator[tuple[Batch, dict[str, float]]]:
        """Yield each step's batch, with the metrics of its sync. The caller trains between two of them."""
        for left in reversed(range(steps)):
            self._wait()
            batch, self._ahead = self._ahead.result() if self._ahead else None, None
            with self._turn() as metrics:
                batch = batch or self._sampler.rollout(self.engine)
                if self._config.rollout.max_staleness and left:
                    self._state_before_ahead = self.state()
                    self._ahead = in_background(lambda: self._sampler.rollout(self.engine))
            if versions := [sample.weight_version for sample in batch.samples if sample.weight_version is not None]:
                lag = self._actor.weight_version - min(versions)
                metrics |= {"rollout/weight_version": min(versions), "rollout/staleness": lag}
            yield batch, metrics

    def state(self) -> dict[str, Any]:
        """A rollout that is drawn ahead has not been trained on, so a resumed run draws it again."""
        if self._ahead:
            return self._state_before_ahead
        state = self._sampler.state()
        if generator := self._generator:
            state[f"engine_{generator.device.type}"] = generator.get_state().numpy().tobytes().hex()
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        self._sampler.restore(state)
        if (generator := self._generator) and (saved := state.get(f"engine_{generator.device.type}")):
            generator.set_state(torch.tensor(list(bytes.fromhex(saved)), dtype=torch.uint8))

    @contextmanager
    def aside(self) -> Iterator[EmbeddedEngine | SGLangEngine]:
        """Lend the engine, with the current weights. The embedded one's draws leave those of training as they were."""
        self._wait()
        with self._turn(), ExitStack() as borrowed:
            if generator := self._generator:
                borrowed.callback(generator.set_state, generator.get_state())
            yield self.engine

    def _drop_ahead(self, engine: EmbeddedEngine) -> None:
        """The interpreter aborts if it ends while a thread is in torch. A thread that hangs elsewhere is left."""
        if self._ahead:
            engine.shutdown()
            wait([self._ahead], timeout=_SECONDS_TO_STOP)

    def _wait(self) -> None:
        while self._ahead and wait([self._ahead], timeout=1).not_done:
            if self._sampler.function:
                self._sampler.function.check_not_blocked()

    @contextmanager
    def _turn(self) -> Iterator[dict[str, float]]:
        """Give the engine the current weights, and for the length of the block any GPUs that it shares."""
        actor, engine = self._actor, self.engine
        if not (isinstance(engine, SGLangEngine) and self._served and self._served.colocate):
            yield self._sync()
            return
        actor.offload_to_cpu(keep_weights=True)
        metrics = self._sync()
        actor.offload_to_cpu()
        engine.resume_memory()
        yield metrics
        engine.release_memory()
        actor.reload_to_gpu()

    def _sync(self) -> dict[str, float]:
        adapter_only = bool(self._served and self._served.adapter_only)
        try:
            return self._actor.update_weights(self.engine, adapter_only)
        except RolloutError as error:  # a replica that has died is left out of the second try
            self._say(f"The weight update failed, and is tried once more: {error}")
            return self._actor.update_weights(self.engine, adapter_only)
