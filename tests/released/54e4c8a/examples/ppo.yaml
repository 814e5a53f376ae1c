# PPO: the clipped surrogate on GAE advantages from a critic, with an adaptive KL penalty in the reward.
version: 1
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
optimizer:
  lr: 1e-5
critic:
  optimizer: {lr: 2e-5}
  warmup_steps: 2
advantage:
  name: gae
  lam: 0.95
  kl_coef: 0.005
  kl_target: 6
data:
  path: examples/data/arithmetic.jsonl
  system_prompt: Be brief.
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_new_tokens: 14
loss:
  name: grpo
steps: 12
output_dir: outputs/ppo
