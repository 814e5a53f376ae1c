"""The policy update's tokens per second, and its share of the devices' peak arithmetic (MFU)."""

from collections.abc import Mapping, Sequence

from megatron_rl import Sample
from megatron_rl.bridges.registry import read_family
from megatron_rl.losses import LossBase
from megatron_rl.trainer.config import RunConfig


class Speed:
    def __init__(self, config: RunConfig) -> None:
        self._peak = (config.log.peak_tflops or 0) * 1e12 * config.parallel.world_size
        family = read_family(config.model.path)
        self._body, self._head = family.active_parameters, family.hf.hidden_size * family.hf.vocab_size
        self._flops_per_weight = 6 if config.lora is None else 4  # a frozen weight needs no gradient of its own

    def of_update(
        self, samples: Sequence[Sample], loss: LossBase, metrics: Mapping[str, float], seconds: float
    ) -> dict[str, float]:
        """Only the products with weights count, and the output layer's only at trained tokens: a lower bound."""
        computed = metrics.get("tokens/computed", 0)
        speed = {"perf/computed_tokens_per_second": computed / seconds}
        if self._peak:
            trained = sum(int(sample.trained.sum()) for sample in samples if not loss.adds_no_gradient(sample))
            flops = self._flops_per_weight * (self._body * computed + self._head * trained)
            speed["perf/mfu"] = flops / seconds / self._peak
        return speed
