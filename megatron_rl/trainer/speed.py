"""The policy update's tokens per second, and its share of the devices' peak arithmetic (MFU)."""

from collections.abc import Mapping, Sequence

import torch

from megatron_rl import InputError, Sample
from megatron_rl.losses import LossBase
from megatron_rl.trainer.config import RunConfig


class Speed:
    def __init__(self, config: RunConfig) -> None:
        self._peak = (config.log.peak_tflops or 0) * 1e12 * config.parallel.world_size
        self._body, self._head = active_weights(config.model.path) if self._peak else (0, 0)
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


def active_weights(path: str) -> tuple[int, int]:
    """Count the weights that multiply one token in the layers, and those in the output layer."""
    from transformers import AutoConfig, AutoModelForCausalLM

    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path))
    except ValueError as error:
        raise InputError(f"log.peak_tflops needs a model that transformers can build. Remove it. {error}") from error
    embedding, head, body = model.get_input_embeddings().weight, model.get_output_embeddings().weight, 0
    for name, weight in model.named_parameters():
        if ".experts." in name and weight.ndim == 3:  # [experts, rows, columns]
            body += weight[0].numel() * model.config.num_experts_per_tok
        elif weight.ndim == 2 and weight is not embedding and weight is not head:
            body += weight.numel()
    return body, head.numel()
