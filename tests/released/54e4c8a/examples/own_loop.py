"""The worker inside someone else's loop, which has its own sampler, reward and logging. The reward is for brevity.

On Ray:          python examples/own_loop.py [MODEL]
Under torchrun:  torchrun --standalone --nproc-per-node 2 examples/own_loop.py [MODEL]
"""

import os
import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatron_rl import MegatronWorker, Sample, WorkerConfig, WorkerGroup, group_advantages
from megatron_rl.losses import GRPOLoss

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
under_torchrun, leader = "RANK" in os.environ, os.environ.get("RANK", "0") == "0"
tokenizer = AutoTokenizer.from_pretrained(model)
sampler = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32) if leader else None
torch.manual_seed(0)


def rollout() -> list[Sample]:
    question = [{"role": "user", "content": "Name a colour."}]
    inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    prompt, stop = inputs["input_ids"][0], tokenizer.eos_token_id
    # Sample from the whole distribution, as the trainer scores it.
    options = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "eos_token_id": stop}
    rows = sampler.generate(**inputs, **options, num_return_sequences=16, max_new_tokens=16)[:, len(prompt) :].tolist()
    responses = [row[: row.index(stop) + 1] if stop in row else row for row in rows]
    advantages = group_advantages([-len(response) for response in responses], [0] * len(responses))
    return [Sample(prompt=prompt, response=r, advantages=a) for r, a in zip(responses, advantages, strict=True)]


config = WorkerConfig(model={"path": model, "dtype": "float32"}, parallel={"dp": 2}, optimizer={"lr": 1e-5})
with MegatronWorker(config) if under_torchrun else WorkerGroup(config) as actor:
    for step in range(1, 6):
        box = [rollout() if leader else None]
        if under_torchrun:  # every rank passes the whole batch
            dist.broadcast_object_list(box)
        metrics = actor.train_step(box[0], GRPOLoss())
        for bucket in actor.export_weights():
            if leader:
                sampler.load_state_dict(bucket, strict=False)
        if leader:
            print(f"step {step} | tokens {metrics['tokens/trained']:.0f} | grad norm {metrics['grad_norm']:.4f}")
