# GRPO with routing replay (R3). In bf16 the model does not fit in one node, and a launched sampler must. So start
# SGLang yourself on further GPUs, from a bf16 copy of the model, and name it with rollout.sglang.urls=[...].
version: 1
model:
  path: deepseek-ai/DeepSeek-V3
  recompute: full
parallel: {tp: 8, pp: 4, cp: 4, ep: 32}
optimizer:
  lr: 1e-6
  betas: [0.9, 0.98]
  offload: true
packing:
  max_tokens: 16384
data:
  path: examples/data/arithmetic.jsonl  # give your own with data.path=...
rollout:
  prompts_per_step: 128
  samples_per_prompt: 8
  max_new_tokens: 16384
  replay_routes: true
  sglang:
    urls: ["http://sampler.invalid:30000"]
loss:
  name: grpo
  clip_high: 0.28
checkpoint: {every: 20}
steps: 1000
output_dir: outputs/deepseek-v3-128gpu
