"""GRPO on a tiny random mixture of experts, over four Ray ranks with TP, PP and EP. Nothing is downloaded.

The task is to reply with even token ids. Run it with: python examples/tiny_moe.py
"""

import statistics
import tempfile

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from megatron_rl import Sample, WorkerConfig, WorkerGroup, group_advantages
from megatron_rl.losses import OPSM, GRPOLoss
from megatron_rl.rollout import EmbeddedEngine

torch.manual_seed(0)
architecture = Qwen3MoeConfig(
    vocab_size=32,
    hidden_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=16,
)
loss = GRPOLoss(corrections=(OPSM(delta=0.1),))

with tempfile.TemporaryDirectory() as folder:
    Qwen3MoeForCausalLM(architecture).save_pretrained(folder)
    config = WorkerConfig(
        model={"path": folder, "dtype": "float32"},
        parallel={"tp": 2, "pp": 2, "ep": 2},
        optimizer={"lr": 1e-2},
        device="cpu",
    )
    engine = EmbeddedEngine(folder, dtype="float32", device="cpu")

    with WorkerGroup(config) as actor:
        for step in range(1, 16):
            prompts = torch.randint(32, (4, 6)).tolist()
            samples = [
                Sample(prompt=prompts[group], response=reply.tokens, rollout_logprobs=reply.logprobs, group=group)
                for group, replies in enumerate(engine.generate(prompts, samples_per_prompt=8, max_new_tokens=8))
                for reply in replies
            ]
            rewards = [(sample.response % 2 == 0).float().mean().item() for sample in samples]
            advantages = group_advantages(rewards, [sample.group for sample in samples])
            metrics = actor.train_step(
                [s.replace(advantages=a) for s, a in zip(samples, advantages, strict=True)], loss
            )
            actor.update_weights(engine)
            print(
                f"step {step} | reward {statistics.fmean(rewards):.2f} | sampler gap {metrics['logprob_gap/max']:.1e}"
            )
