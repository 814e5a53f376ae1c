# GRPO with routing replay (R3). The trainer and the samplers take turns on the GPUs, and a sampler spans two nodes.
version: 1
model:
  path: deepseek-ai/DeepSeek-V3
  recompute: full  # the activations do not fit without it
parallel: {tp: 8, pp: 4, cp: 4, ep: 32}
optimizer:
  lr: 1e-6
  betas: [0.9, 0.98]
  offload: true
packing:
  max_tokens: 16384
data:
  path: /set/data.path/to/your/prompts.jsonl  # launch.sh refuses to train until you do
rollout:
  prompts_per_step: 128
  samples_per_prompt: 8
  max_new_tokens: 16384
  replay_routes: true
  sglang:
    replicas: 8
    tp: 16
    ep: 16
    attention_dp: 8  # the GPUs of an attention group all cache the same latents
    quantization: fp8  # as in the checkpoint
    colocate: true
    flags: {mem_fraction_static: 0.8}
loss:
  name: grpo
  clip_high: 0.28
checkpoint: {every: 20}
steps: 1000
output_dir: outputs/deepseek-v3-128gpu
