# The demo, with its rollouts from an SGLang server that the trainer launches. Run it with `make demo-sglang`.
version: 1
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
optimizer:
  lr: 1e-5
data:
  path: examples/data/arithmetic.jsonl
  system_prompt: Be brief.
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_new_tokens: 14
  sglang:
    colocate: true
    python: .venv-sglang/bin/python
loss:
  name: grpo
  corrections:
    - {name: opsm, delta: 0.1}
steps: 20
output_dir: outputs/demo_sglang
