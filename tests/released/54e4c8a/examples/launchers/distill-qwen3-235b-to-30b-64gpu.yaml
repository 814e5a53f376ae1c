# On-policy distillation over the whole vocabulary. The teacher shares the student's ranks, so no logits or hidden
# states pass through the driver. Both take turns on the GPUs with the samplers.
version: 1
model:
  path: Qwen/Qwen3-30B-A3B
  recompute: full
teacher:
  path: Qwen/Qwen3-235B-A22B
parallel: {tp: 4, pp: 2, dp: 8, ep: 16}
optimizer:
  lr: 1e-6
  betas: [0.9, 0.98]
packing:
  max_tokens: 16384
data:
  path: examples/data/arithmetic.jsonl  # give your own with data.path=...
rollout:
  prompts_per_step: 512
  samples_per_prompt: 1
  max_new_tokens: 8192
  sglang:
    replicas: 16
    tp: 4
    colocate: true
    flags: {mem_fraction_static: 0.7}
loss:
  name: gkd
  beta: 1.0  # reverse KL
checkpoint: {every: 20}
steps: 500
output_dir: outputs/distill-qwen3-235b-to-30b-64gpu
