model:
  path: base
  dtype: float32
  head: lm
  recompute: none
  layers: auto
  fp8:
parallel:
  tp: 1
  pp: 1
  vpp: 1
  cp: 1
  dp: 1
  ep: 1
  etp: 1
  sequence_parallel: true
  timeout_minutes: 30
optimizer:
  name: adamw
  lr: 0.01
  clip_grad: 1.0
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1e-08
  momentum: 0.0
  warmup_steps: 3
  decay: constant
  decay_steps:
  min_lr: 0.0
  offload: false
  overlap: false
  bucket_size:
packing:
  max_tokens: 8192
  share_prefixes: true
  head_chunk_logits: 33554432
moe:
  aux_loss_coef: 0.0
  dispatcher: alltoall
  experts: grouped
lora:
temperature: 1.0
device: cpu
version: 1
families: []
data:
  path: prompts.jsonl
  subset:
  split:
  prompt_key:
  label_key:
  response_key:
  teacher_prompt_key:
  system_prompt:
  chat_template: true
  drop_bad_rows: false
  max_prompt_tokens:
rollout:
  prompts_per_step: 2
  samples_per_prompt: 8
  max_new_tokens: 4
  batch_size: 64
  replay_routes: false
  on_policy_fraction: 1.0
  sglang:
  max_staleness: 0
  function:
  max_resamples: 0
  max_logprob_gap:
reward:
  name: tests.support.runs:small_numbers
  timeout: auto
  workers: 1
  max_failed_fraction: auto
loss:
  name: grpo
  kl_coef: 0.1
advantage:
  name: grpo
  normalize: true
  baseline: mean
  tau: 1.0
  gamma: 1.0
  lam: 0.95
  kl_coef: 0.0
  kl_target:
  kl_horizon: 10000
teacher:
critic:
sft:
eval:
  data:
    path: held_out.jsonl
  every: 2
  samples_per_prompt: 4
  temperature:
checkpoint:
  every: 2
  keep_last: 1
  keep_best: true
  max_restarts: 3
log:
  tensorboard: false
  wandb_project:
  peak_tflops:
steps: 2
updates_per_rollout: 1
output_dir: out
seed: 0
