"""DPO on pairs of a right and a wrong sum. Run it with: python examples/dpo.py [MODEL]"""

import random
import sys

from transformers import AutoTokenizer

from megatron_rl import MegatronWorker, Sample, WorkerConfig
from megatron_rl.losses import DPOLoss

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(model)
random.seed(0)


def pair(group: int) -> list[Sample]:
    a, b = random.randint(1, 9), random.randint(1, 9)
    question = [{"role": "user", "content": f"What is {a} + {b}?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    return [
        Sample(
            prompt=prompt,
            response=[*tokenizer.encode(str(answer), add_special_tokens=False), tokenizer.eos_token_id],
            group=group,
            extra={"chosen": answer == a + b},
        )
        for answer in (a + b, a + b + random.choice((-1, 1, 2)))
    ]


samples = [sample for group in range(8) for sample in pair(group)]
with MegatronWorker(WorkerConfig(model={"path": model, "dtype": "float32"}, optimizer={"lr": 1e-5})) as worker:
    # The reference never changes, so score it once. Without this, each step would.
    samples = [s.replace(ref_logprobs=ref) for s, ref in zip(samples, worker.compute_ref_logps(samples), strict=True)]
    for step in range(1, 7):
        metrics = worker.train_step(samples, DPOLoss(beta=0.1))
        print(f"step {step} | loss {metrics['loss']:.5f} | margin {metrics['margin']:.5f}")
