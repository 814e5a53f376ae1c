"""The run's rollout engine: how it starts, gets the weights, and takes turns with the trainer on shared GPUs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from megatron_rl import RolloutError, WorkerGroup
from megatron_rl.rollout import EmbeddedEngine, SGLangEngine
from megatron_rl.rollout.sglang.engine import EngineOptions
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.sampler import Engine, Sampler


class EngineHost:
    """Starts the engine, which `cleanup` stops."""

    def __init__(
        self, config: RunConfig, sampler: Sampler, actor: WorkerGroup, cleanup: ExitStack, say: Callable[[str], None]
    ) -> None:
        self._config, self._actor, self._say, self._served = config, actor, say, config.rollout.sglang
        self._generator: torch.Generator | None = None
        wants_routes = config.wants_routes and bool(sampler.family.experts)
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
        engine = cleanup.enter_context(
            SGLangEngine.launch(
                config.model.path,
                replicas=served.replicas,
                tp=served.tp,
                ep=served.ep,
                attention_dp=served.attention_dp,
                quantization=served.quantization,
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

    def state(self) -> dict[str, Any]:
        """Return the engine's random state. Servers have none that could be saved."""
        if generator := self._generator:
            return {f"engine_{generator.device.type}": generator.get_state().numpy().tobytes().hex()}
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        if (generator := self._generator) and (saved := state.get(f"engine_{generator.device.type}")):
            generator.set_state(torch.tensor(list(bytes.fromhex(saved)), dtype=torch.uint8))

    @contextmanager
    def turn(self) -> Iterator[dict[str, float]]:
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
        interrupt = self._config.rollout.max_staleness > 0
        try:
            return self._actor.update_weights(self.engine, adapter_only, interrupt=interrupt)
        except RolloutError as error:  # a replica that has died is left out of the second try
            self._say(f"The weight update failed, and is tried once more: {error}")
            return self._actor.update_weights(self.engine, adapter_only, interrupt=interrupt)
