# GRPO with routing replay (R3). The trainer and the samplers take turns on the GPUs, and a sampler spans four nodes.
version: 1
model:
  path: zai-org/GLM-4.5
  recompute: full  # the activations do not fit without it
parallel: {tp: 8, pp: 4, cp: 2, ep: 16}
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
  max_new_tokens: 16384
  replay_routes: true
  sglang:
    replicas: 2
    tp: 32
    ep: 32
    attention_dp: 4  # one key-value head on each GPU of a group
    colocate: true
    flags: {mem_fraction_static: 0.8}
loss:
  name: grpo
  clip_high: 0.28
checkpoint: {every: 20}
steps: 1000
output_dir: outputs/glm-4.5-64gpu
