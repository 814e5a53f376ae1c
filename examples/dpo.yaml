# DPO on a file in TRL's layout, where each question has a right sum and a wrong one. No sampler starts.
version: 1
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
optimizer:
  lr: 1e-5
data:
  path: examples/data/preferences.jsonl
rollout:
  prompts_per_step: 12
loss:
  name: dpo
  beta: 0.1
steps: 6
output_dir: outputs/dpo
