"""A transformers model with SDPA in a plain loop: one sample at a time, so no padding and no attention mask.

It makes logits only for the response. In bf16 its gradients and moments are bf16 too, and it has no master weights,
which saves it time and memory that the other systems spend.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.systems.base import BETAS, CLIP, LEARNING_RATE, Setup, System, surrogate


class PlainTransformers(System):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        model = AutoModelForCausalLM.from_pretrained(setup.model, dtype=setup.dtype, attn_implementation="sdpa")
        self._model = model.to(setup.device)
        self._optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, BETAS, weight_decay=0, fused=True)

    def step(self, samples: list[dict]) -> float:
        trained = sum(len(sample["response"]) for sample in samples)
        for sample in samples:
            tokens = torch.tensor(sample["prompt"] + sample["response"]).to(self.setup.device, non_blocking=True)
            count = len(sample["response"])
            logits = self._model(tokens[None, :-1], logits_to_keep=count, use_cache=False).logits.squeeze(0)
            logprobs = -F.cross_entropy(logits.float(), tokens[-count:], reduction="none")
            del logits
            (surrogate(logprobs, sample["advantages"]) / trained).backward()
        norm = torch.nn.utils.clip_grad_norm_(self._model.parameters(), CLIP)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return float(norm)

    def first_moments(self) -> dict[str, Tensor]:
        return {name: self._optimizer.state[weight]["exp_avg"] for name, weight in self._model.named_parameters()}
