"""When the engine gets the weights and draws a rollout: in turn with training, or during it."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from itertools import islice

from megatron_rl import RolloutError, Sample, WorkerGroup
from megatron_rl.rollout import EmbeddedEngine, SGLangEngine
from megatron_rl.rollout.sglang import EngineOptions
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.data import Row
from megatron_rl.trainer.sampler import Sampler


class Rollouts:
    """Starts the engine, which `cleanup` stops."""

    def __init__(
        self, config: RunConfig, sampler: Sampler, actor: WorkerGroup, cleanup: ExitStack, say: Callable[[str], None]
    ) -> None:
        self._config, self._sampler, self._actor, self._say = config, sampler, actor, say
        self._served = served = config.rollout.sglang
        self.engine: EmbeddedEngine | SGLangEngine
        if served is None:
            model, size = config.model, config.rollout.batch_size
            self.engine = EmbeddedEngine(
                model.path, dtype=model.dtype, device=config.device, batch_size=size, seed=config.seed
            )
            return
        options = {name: getattr(served, name) for name in EngineOptions.model_fields}
        options["folder"] = served.folder or config.output_dir / "sync"
        if served.urls:
            self.engine = cleanup.enter_context(SGLangEngine(served.urls, **options))
            return
        if served.colocate:
            actor.offload_to_cpu()
        flags = {"dtype": config.model.dtype, "random_seed": config.seed}
        self.engine = cleanup.enter_context(
            SGLangEngine.launch(
                config.model.path,
                replicas=served.replicas,
                tp=served.tp,
                beside=actor if served.colocate else None,
                flags={**flags, "enable_return_routed_experts": config.rollout.replay_routes, **served.flags},
                python=served.python,
                device=config.device,
                api_key=os.environ.get("SGLANG_API_KEY"),
                **options,
            )
        )
        if served.colocate:
            self.engine.release_memory()
            actor.reload_to_gpu()

    def batches(self, draws: Iterator[Row], steps: int) -> Iterator[tuple[list[Sample], dict[str, float]]]:
        """Yield each step's samples, with the metrics of its sync. The caller trains between two of them."""
        size = self._config.rollout.prompts_per_step
        ahead: Future[list[Sample]] | None = None
        for left in reversed(range(steps)):
            samples = None if ahead is None else ahead.result()
            with self.turn() as metrics:
                if samples is None:
                    samples = self._sampler.sample(self.engine, list(islice(draws, size)))
                ahead = self._start(list(islice(draws, size))) if self._config.rollout.max_staleness and left else None
            if versions := [sample.weight_version for sample in samples if sample.weight_version is not None]:
                lag = self._actor.weight_version - min(versions)
                metrics |= {"rollout/weight_version": min(versions), "rollout/staleness": lag}
            yield samples, metrics

    @contextmanager
    def turn(self) -> Iterator[dict[str, float]]:
        """Give the engine the current weights, and for the length of the block any GPUs that it shares."""
        actor, engine = self._actor, self.engine
        if not (isinstance(engine, SGLangEngine) and self._served and self._served.colocate):
            yield self._sync()
            return
        actor.offload_to_cpu(keep_weights=True)
        engine.resume_memory()
        metrics = self._sync()
        actor.offload_to_cpu()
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

    def _start(self, rows: Sequence[Row]) -> "Future[list[Sample]]":
        """In a daemon thread, so that a failed run need not wait for it."""
        future: Future[list[Sample]] = Future()

        def run() -> None:
            try:
                future.set_result(self._sampler.sample(self.engine, rows))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future
