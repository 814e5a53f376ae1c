"""The gap between a bf16 sampler's log-probs and the trainer's, with and without the sampler's routes (R3).

It uses a random MoE with 64 experts, so nothing is downloaded. Run it with: python examples/router_replay.py
"""

import tempfile

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from megatron_rl import MegatronWorker, Sample, WorkerConfig
from megatron_rl.losses import GRPOLoss
from megatron_rl.rollout import EmbeddedEngine

torch.manual_seed(0)
architecture = Qwen3MoeConfig(
    vocab_size=512,
    hidden_size=64,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_experts=64,
    num_experts_per_tok=4,
    moe_intermediate_size=32,
    norm_topk_prob=True,
    initializer_range=0.15,
)

with tempfile.TemporaryDirectory() as folder:
    Qwen3MoeForCausalLM(architecture).bfloat16().save_pretrained(folder)
    prompts = torch.randint(512, (4, 16)).tolist()
    groups = EmbeddedEngine(folder).generate(prompts, samples_per_prompt=8, max_new_tokens=32, return_routes=True)
    samples = [
        Sample(
            prompt=prompt,
            response=reply.tokens,
            advantages=1.0,
            rollout_logprobs=reply.logprobs,
            routed_experts=reply.routed_experts,  # all that R3 needs
        )
        for prompt, replies in zip(prompts, groups, strict=True)
        for reply in replies
    ]
    with MegatronWorker(WorkerConfig(model={"path": folder})) as worker:
        for name, batch in (("off", [sample.replace(routed_experts=None) for sample in samples]), ("on", samples)):
            metrics = worker.forward_backward(batch, GRPOLoss())
            print(
                f"R3 {name:3} | mean gap {metrics['logprob_gap/mean']:.4f} | max gap {metrics['logprob_gap/max']:.4f}"
            )
        print(f"The trainer's routers would have chosen otherwise in {metrics['routing/mismatch']:.1%} of cases.")
