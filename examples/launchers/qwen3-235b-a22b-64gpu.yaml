# GRPO with routing replay (R3). The trainer and the samplers take turns on the GPUs, and a sampler spans two nodes.
version: 1
model:
  path: Qwen/Qwen3-235B-A22B
  recompute: full  # the activations do not fit without it
parallel: {tp: 4, pp: 4, cp: 2, dp: 2, ep: 16}
optimizer:
  lr: 1e-6
  betas: [0.9, 0.98]
  offload: true
packing:
  max_tokens: 16384
data:
  path: /set/data.path/to/your/prompts.jsonl  # launch.sh refuses to train until you do
rollout:
  prompts_per_step: 64
  samples_per_prompt: 8
  max_new_tokens: 8192
  replay_routes: true
  sglang:
    replicas: 4
    tp: 16
    ep: 16
    attention_dp: 4  # one key-value head on each GPU of a group
    colocate: true
    flags: {mem_fraction_static: 0.75}
loss:
  name: grpo
  clip_high: 0.28
checkpoint: {every: 20}
steps: 1000
output_dir: outputs/qwen3-235b-a22b-64gpu
