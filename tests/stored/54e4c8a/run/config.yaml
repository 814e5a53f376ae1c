model: {path: base, dtype: float32}
device: cpu
optimizer: {lr: 1e-2, warmup_steps: 3}
data: {path: prompts.jsonl}
rollout: {prompts_per_step: 2, samples_per_prompt: 8, max_new_tokens: 4}
reward: {name: "tests.support.runs:small_numbers"}
loss: {name: grpo, kl_coef: 0.1}
eval: {data: {path: held_out.jsonl}, every: 2, samples_per_prompt: 4}
checkpoint: {every: 2, keep_last: 1, keep_best: true}
steps: 2
output_dir: out
