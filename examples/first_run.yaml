# GRPO on GSM8K, on one node of 8 GPUs that the trainer and SGLang share. docs/first-run.md walks through it.
version: 1
model:
  path: Qwen/Qwen3-0.6B
parallel: {dp: 8}
optimizer:
  lr: 1e-6
data:
  path: openai/gsm8k
  subset: main
  system_prompt: Reason step by step, and put your final answer in \boxed{}.
  chat_template_kwargs: {enable_thinking: false}
reward: {name: math}
rollout:
  prompts_per_step: 64
  samples_per_prompt: 8
  max_new_tokens: 1024
  sglang:
    replicas: 8
    colocate: true
    flags: {mem_fraction_static: 0.7}
loss: {name: grpo}
eval: {data: {split: test}, every: 10}
checkpoint: {every: 10}
steps: 50
output_dir: outputs/first_run
