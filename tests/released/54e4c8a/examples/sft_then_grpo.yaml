# A few supervised steps teach the format. GRPO then goes on from there, with that model as its reference.
version: 1
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
optimizer:
  lr: 2e-6
data:
  path: examples/data/arithmetic.jsonl
  system_prompt: Be brief.
sft:
  steps: 4
  batch_size: 8
  lr: 2e-5
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_new_tokens: 14
updates_per_rollout: 2
loss:
  name: grpo
  kl_coef: 0.02
steps: 5
output_dir: outputs/sft_then_grpo
