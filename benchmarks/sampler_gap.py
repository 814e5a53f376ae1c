"""How far rounding, and a sampler at the wrong temperature, are from the trainer's default limit on their gap."""

from transformers import AutoTokenizer

from megatron_rl import MegatronWorker, Sample, WorkerConfig
from megatron_rl.rollout import EmbeddedEngine
from megatron_rl.trainer.mismatch import default_limit, gap_metrics

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is 17 + 25?", "Why is the sky blue?", "Write a function that sorts a list.", "Name three rivers."]
# The precision, the sampler's temperature and the trainer's.
CASES = [("float32", 1, 1), ("bfloat16", 1, 1), ("bfloat16", 0.6, 0.6), ("bfloat16", 0.1, 0.1), ("bfloat16", 1, 0.6)]


def main() -> None:
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    for dtype, sampled_at, scored_at in CASES:
        engine = EmbeddedEngine(MODEL, dtype=dtype)
        groups = engine.generate(prompts, samples_per_prompt=2, max_new_tokens=24, temperature=sampled_at)
        samples = [
            Sample(prompt=prompt, response=one.tokens, rollout_logprobs=one.logprobs)
            for prompt, group in zip(prompts, groups, strict=True)
            for one in group
        ]
        with MegatronWorker(WorkerConfig(model={"path": MODEL, "dtype": dtype}, temperature=scored_at)) as worker:
            gap = gap_metrics(samples, worker.compute_logps(samples))["logprob_gap/mean"]
        limit = default_limit(samples, dtype, dtype)
        print(f"{dtype}, sampled at {sampled_at} and scored at {scored_at}: gap {gap:.2g}, limit {limit:.2g}")


if __name__ == "__main__":
    main()
