"""Workers set up so that a test can read their whole gradient through the public API."""

from megatron_rl import MegatronWorker, WorkerConfig

# At this rate the step is far larger than the weights, so subtracting them costs the gradient no precision.
PROBE_LR = 2.0**16


def config(path, *, model=None, optimizer=None, **sections):
    return WorkerConfig(
        model={"path": path, "dtype": "float32", **(model or {})},
        optimizer=optimizer or {"name": "sgd", "lr": PROBE_LR, "clip_grad": 0},
        device="cpu",
        **sections,
    )


def weights(worker):
    return {name: tensor for bucket in worker.export_weights() for name, tensor in bucket.items()}


def step_gradient(worker, step):
    """Return the metrics of `step()`, and the gradient that its SGD update applied."""
    before = weights(worker)
    metrics = step()
    return metrics, {name: (before[name] - after) / PROBE_LR for name, after in weights(worker).items()}


def train_once(worker_config, samples, loss):
    with MegatronWorker(worker_config) as worker:
        return step_gradient(worker, lambda: worker.train_step(samples, loss))


def sharded(path, ranks=2, max_tokens=64, **sections):
    """The config of an FSDP worker."""
    return config(path, backend="fsdp", parallel={"dp": ranks}, packing={"max_tokens": max_tokens}, **sections)
