"""Give a rollout engine a worker's weights, in whichever of the two ways it takes them."""

import time
from contextlib import closing, nullcontext, suppress
from typing import Any, cast

from megatron_rl.errors import InputError
from megatron_rl.weights.equality import check_same_mode, prove_equal
from megatron_rl.weights.sender import Interruptible, WeightLoader, WeightReceiver, run_update


def update_engine(
    workers: Any, engine: WeightLoader | WeightReceiver, adapter_only: bool, interrupt: bool
) -> dict[str, float]:
    """`update_weights` on the caller's side, where `workers` is a worker or a group."""
    started = time.perf_counter()
    check_same_mode(workers.config, engine)
    if adapter_only and not isinstance(engine, WeightReceiver):
        raise InputError(f"{type(engine).__name__} takes only merged weights. Leave out adapter_only.")
    if interrupt and not isinstance(engine, Interruptible):
        raise InputError(
            f"{type(engine).__name__} cannot go on with a request under new weights. Leave out interrupt, or use an "
            "EmbeddedEngine or an SGLangEngine."
        )
    with engine._held(interrupt) if isinstance(engine, Interruptible) else nullcontext():
        metrics = _send(workers, engine, adapter_only)
        with suppress(AttributeError):  # a user's engine may be frozen, and then has no default that could be changed
            cast(Any, engine).temperature = workers.config.temperature
    return {"sync/seconds": time.perf_counter() - started, **metrics}


def _send(workers: Any, engine: WeightLoader | WeightReceiver, adapter_only: bool) -> dict[str, float]:
    if isinstance(engine, WeightReceiver):
        report = run_update(engine, workers._run_sender, adapter_only=adapter_only)
        return {"sync/bytes": float(report.sent_bytes), "sync/replicas": float(len(report.urls)), **report.metrics}
    with closing(workers.export_weights()) as buckets:
        engine.load_weights(buckets, version=workers.weight_version)
    if workers.config.true_on_policy:
        prove_equal(cast(Any, engine), workers._run_sender, workers.config.packing.max_tokens)
    return {}
