# On-policy distillation of SmolLM2-360M-Instruct into SmolLM2-135M-Instruct, over the whole vocabulary.
# The reward is only logged: GKD does not read it.
version: 1
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
teacher:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
optimizer:
  lr: 2e-5
data:
  path: examples/data/arithmetic.jsonl
  system_prompt: Be brief.
rollout:
  prompts_per_step: 8
  samples_per_prompt: 2
  max_new_tokens: 14
loss:
  name: gkd
  beta: 0.5
steps: 12
output_dir: outputs/distill
