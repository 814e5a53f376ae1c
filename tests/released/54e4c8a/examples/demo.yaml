# GRPO with OPSM teaches SmolLM2-135M-Instruct to answer sums briefly. It runs on two CPU cores.
version: 1
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
optimizer:
  lr: 1e-5
data:
  path: examples/data/arithmetic.jsonl
  system_prompt: Be brief.
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_new_tokens: 14
loss:
  name: grpo
  corrections:
    - {name: opsm, delta: 0.1}
steps: 20
output_dir: outputs/demo
