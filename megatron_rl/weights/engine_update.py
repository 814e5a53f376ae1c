"""Give a rollout engine a worker's weights, in whichever of the two ways it takes them."""

import time
from contextlib import closing, suppress
from typing import Any, cast

from megatron_rl.errors import InputError
from megatron_rl.weights.equality import check_same_mode, prove_equal
from megatron_rl.weights.sender import WeightLoader, WeightReceiver, run_update


def update_engine(
    workers: Any, engine: WeightLoader | WeightReceiver, adapter_only: bool, interrupt: bool
) -> dict[str, float]:
    """`update_weights` on the caller's side, where `workers` is a worker or a group."""
    started, metrics = time.perf_counter(), {}
    check_same_mode(workers.config, engine)
    if isinstance(engine, WeightReceiver):
        report = run_update(engine, workers._run_sender, adapter_only=adapter_only)
        metrics = {"sync/bytes": float(report.sent_bytes), "sync/replicas": float(len(report.urls))}
    elif adapter_only:
        raise InputError(f"{type(engine).__name__} takes only merged weights. Leave out adapter_only.")
    else:
        with closing(workers.export_weights()) as buckets:
            engine.load_weights(buckets, version=workers.weight_version)
        if workers.config.true_on_policy:
            prove_equal(cast(Any, engine), workers._run_sender, workers.config.packing.max_tokens)
    with suppress(AttributeError):  # a user's engine may be frozen, and then has no default that could be changed
        cast(Any, engine).temperature = workers.config.temperature
    return {"sync/seconds": time.perf_counter() - started, **metrics}
