# GRPO with routing replay (R3). The trainer and the samplers take turns on the GPUs.
version: 1
model:
  path: openai/gpt-oss-120b
parallel: {tp: 4, dp: 16, ep: 32}
optimizer:
  lr: 1e-6
  betas: [0.9, 0.98]
packing:
  max_tokens: 16384
data:
  path: /set/data.path/to/your/prompts.jsonl  # launch.sh refuses to train until you do
rollout:
  prompts_per_step: 128
  samples_per_prompt: 8
  max_new_tokens: 8192
  replay_routes: true
  sglang:
    replicas: 8
    tp: 8
    colocate: true
    # The checkpoint is in MXFP4. The samplers start empty, and the first update fills them in bf16.
    flags: {mem_fraction_static: 0.75, load_format: dummy}
loss:
  name: grpo
  clip_high: 0.28
checkpoint: {every: 20}
steps: 1000
output_dir: outputs/gpt-oss-120b-64gpu
