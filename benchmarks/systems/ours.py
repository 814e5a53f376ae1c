"""`MegatronWorker.train_step`, with the default options."""

from torch import Tensor

from benchmarks.systems.base import BETAS, CLIP, LEARNING_RATE, Setup, System
from megatron_rl import MegatronWorker, Sample, WorkerConfig
from megatron_rl.losses import GRPOLoss


class Ours(System):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        config = WorkerConfig(
            model={"path": setup.model, "dtype": setup.dtype},
            optimizer={"lr": LEARNING_RATE, "betas": BETAS, "clip_grad": CLIP},
            packing={} if setup.max_tokens is None else {"max_tokens": setup.max_tokens},
            device=setup.device,
        )
        self._worker = MegatronWorker(config)

    def step(self, samples: list[dict]) -> float:
        return self._worker.train_step([Sample(**sample) for sample in samples], GRPOLoss())["grad_norm"]

    def close(self) -> None:
        self._worker.shutdown()

    def first_moments(self) -> dict[str, Tensor]:
        from benchmarks.systems.moments import named_moments  # the worker is the first to import Megatron

        shards = self._worker._training.models.policy._optimizer.shards()
        return named_moments(self.setup.model, self._worker.model_chunks, shards)
