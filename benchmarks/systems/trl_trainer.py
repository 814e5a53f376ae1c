"""TRL's GRPOTrainer and its own training loop, with the workload in place of generation and scoring.

Its costly defaults are off: activation checkpointing, and bf16 autocast. It needs no reference model and no pass for
old log-probs, and its AdamW is the fused one. It pads the prompts of a generation batch to the longest, and the
completions of a micro-batch to the longest. On a CPU it scores every position, the prompt's too.
"""

import contextlib
import io
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import pad

from benchmarks.systems.base import BETAS, CLIP, LEARNING_RATE, Setup, System, Update


class _Trainer(GRPOTrainer):
    waiting: list[dict]
    tokens_per_sample: float

    def _generate_and_score_completions(self, inputs: list[Any]) -> dict[str, Any]:
        samples, self.waiting = self.waiting[: len(inputs)], self.waiting[len(inputs) :]
        batch = {"advantages": torch.tensor([sample["advantages"] for sample in samples])}
        for name, key, side in (("prompt", "prompt", "left"), ("completion", "response", "right")):
            ids = [torch.tensor(sample[key]) for sample in samples]
            batch[f"{name}_ids"] = pad(ids, self.processing_class.pad_token_id, side)
            batch[f"{name}_mask"] = pad([torch.ones_like(tokens) for tokens in ids], 0, side)
        # TRL would count the generation batch's own tokens. If that is not the whole step, the objective would differ.
        return {**batch, "num_items_in_batch": torch.tensor(self.tokens_per_sample * len(samples))}


class _Clock(TrainerCallback):
    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds = time.perf_counter() - self._started


class TRL(System):
    """The first update fixes how many samples a step has."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._folder, self._clock = tempfile.TemporaryDirectory(), _Clock()
        self._trainer: Any = None

    def step(self, samples: list[dict]) -> float:
        self._trainer = trainer = self._trainer or self._build(len(samples))
        if len(samples) != len(trainer.train_dataset):
            raise ValueError(f"TRL was set up for {len(trainer.train_dataset)} samples a step, not {len(samples)}.")
        trainer.waiting = samples
        trainer.tokens_per_sample = sum(len(sample["response"]) for sample in samples) / len(samples)
        with contextlib.redirect_stdout(io.StringIO()):
            trainer.train()
        return float(trainer.state.log_history[0]["grad_norm"])

    def update(self, samples: list[dict]) -> Update:
        """Leave out what `train` does before and after its one step."""
        return super().update(samples)._replace(seconds=self._clock.seconds)

    def first_moments(self) -> dict[str, Tensor]:
        state = self._trainer.optimizer.state
        return {name: state[weight]["exp_avg"] for name, weight in self._trainer.model.named_parameters()}

    def _build(self, samples: int) -> _Trainer:
        setup, generation_batch = self.setup, self.setup.generation_batch or samples
        if samples % generation_batch or generation_batch % setup.micro_batch:
            raise ValueError(
                f"TRL's micro-batch ({setup.micro_batch}) must divide its generation batch ({generation_batch}), "
                f"and that the step's {samples} samples."
            )
        config = GRPOConfig(
            output_dir=self._folder.name,
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": setup.dtype},
            activation_checkpointing=False,
            loss_type="dapo",  # the mean over all tokens
            per_device_train_batch_size=setup.micro_batch,
            gradient_accumulation_steps=samples // setup.micro_batch,
            generation_batch_size=generation_batch,
            num_generations=2,  # only generation reads it
            learning_rate=LEARNING_RATE,
            adam_beta1=BETAS[0],
            adam_beta2=BETAS[1],
            max_grad_norm=CLIP,
            max_steps=1,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        prompts = Dataset.from_dict({"prompt": ["unused"] * samples})
        return _Trainer(setup.model, lambda **_: [], args=config, train_dataset=prompts, callbacks=[self._clock])
