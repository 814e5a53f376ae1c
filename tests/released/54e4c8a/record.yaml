# What the docs of release 54e4c8a name. A last `...` in a signature stands for the arguments of PolicyGradientLoss.
names:
  megatron_rl:
    - WorkerConfig Sample group_advantages InputError LossError RolloutError WorkerError
    - TopK(*, ids, logprobs, temperature=1.0)
    - MegatronWorker(config)
    - WorkerGroup(config, worker_cls=MegatronWorker, *, placement_group=None, timeout=None, placement_timeout=120.0)
    - dispatch_collect(dispatch="broadcast", collect="all")
    - check_tokenizers(student, teacher)
  megatron_rl:Sample:
    - prompt response loss_mask advantages old_logprobs rollout_logprobs ref_logprobs routed_experts returns
    - old_values teacher_prompt teacher_hidden teacher_topk group weight_version extra trained
    - replace(**changes)
  megatron_rl:MegatronWorker:
    - config weight_version parallel_info model_chunks
    - compute_logps(samples, *, return_routes=False)
    - compute_ref_logps(samples)
    - compute_values(samples)
    - train_step(samples, loss)
    - forward_backward(samples, loss)
    - optimizer_step(lr=None)
    - reset_reference()
    - reset_optimizer()
    - init_teacher_model(path=None, *, offload=False, head_only=False)
    - compute_teacher_logps(samples)
    - compute_teacher_hidden(samples)
    - compute_teacher_topk(samples, k, *, temperature=1.0)
    - export_weights(*, bucket_bytes=268435456, adapter_only=False)
    - update_weights(engine, adapter_only=False)
    - offload_to_cpu(*, keep_weights=False)
    - reload_to_gpu()
    - save_checkpoint(path, *, user_state=None)
    - load_checkpoint(path)
    - save_hf(path)
    - save_adapter(path)
    - get_parallel_info()
    - shutdown()
  megatron_rl.losses:
    - LossBase Correction PolicyOutput LossBatch
    - PolicyGradientLoss(*, kl_coef=0.0, kl_estimator="k3", entropy_coef=0.0, reduction="token_mean", corrections=())
    - GRPOLoss(*, clip_low=0.2, clip_high=0.2, dual_clip=None, ...)
    - GSPOLoss(*, clip_low=3e-4, clip_high=4e-4, dual_clip=None, reduction="sequence_mean", ...)
    - CISPOLoss(*, clip_low=1.0, clip_high=4.0, ...)
    - SAPOLoss(*, tau_pos=1.0, tau_neg=1.05, reduction="sequence_mean", ...)
    - OPMDLoss(*, tau=1.0, ...)
    - OPSM(*, delta)
    - ImportanceSampling(*, level="token", mode="truncate", low=0.0, high=2.0)
    - GKDLoss(*, beta=0.5, temperature=1.0, top_k=None, sft_coef=0.0, reduction="token_mean")
    - SFTLoss(*, reduction="token_mean")
    - DPOLoss(*, beta=0.1)
    - ValueLoss(*, clip=0.2, reduction="token_mean")
    - WeightedSum(*, terms)
    - LossOutput(values, metrics=...)
    - Metric(values, reduce="mean")
  megatron_rl.advantages:
    - group_advantages(rewards, groups, *, normalize=True, eps=1e-6)
    - rloo_advantages(rewards, groups)
    - opmd_advantages(rewards, groups, *, baseline="mean", tau=1.0)
    - reinforce_pp_advantages(samples, rewards, *, gamma=1.0)
    - whiten(samples, advantages, *, eps=1e-8)
    - distillation_advantages(samples, teacher_logprobs, *, coef=1.0)
    - gae(samples, rewards, *, gamma=1.0, lam=0.95)
    - KLPenalty(*, coef, target=None, horizon=10000)
  megatron_rl.rollout:
    - RolloutEngine Completion
    - EmbeddedEngine(path, *, dtype="bfloat16", device="auto", batch_size=64, seed=0)
    - SGLangEngine(url, *, api_key=None, admin_api_key=None, model=None, **options)
    - Episode(engine, prompt, *, max_new_tokens, group=None, temperature=1.0, stop_token_ids=None, return_routes=False)
    - SGLangTeacher(url, *, api_key=None, model=None, timeout=1200.0, **options)
  megatron_rl.rollout:RolloutEngine:
    - generate(prompts, *, samples_per_prompt=1, max_new_tokens, temperature=1.0, stop_token_ids=None, return_routes=False)
    - complete(prompt, *, max_new_tokens, temperature=1.0, stop_token_ids=None, return_routes=False, affinity=None)
    - load_weights(buckets, *, version)
  megatron_rl.rollout:SGLangEngine:
    - urls stop_token_ids
    - launch(model, *, replicas=1, tp=1, beside=None, flags=None, python=None, device="auto", api_key=None, **options)
    - release_memory()
    - resume_memory()
    - shutdown()
  megatron_rl.rollout:Episode:
    - tokens_left
    - generate(*, max_new_tokens=None, stop_token_ids=None)
    - observe(tokens)
    - sample(**extra)
  megatron_rl.rollout:SGLangTeacher:
    - model_path
    - compute_teacher_logps(samples, *, temperature)
    - compute_teacher_topk(samples, k, *, temperature=1.0)
    - shutdown()
  megatron_rl.testing:
    - LossReport
    - check_loss(loss, *, samples=None)
  megatron_rl.dispatch:
    - dispatch_collect ParallelInfo World
    - register_dispatch(name, dispatch)
    - register_collect(name, merge, *, sends=...)
    - Call(args, kwargs)
  megatron_rl.bridges:
    - Family(hf_config)
    - MoEFamily(hf_config)
    - Multipliers(embedding=1.0, residual=1.0, logits=1.0)
    - register_family(family)
  megatron_rl.bridges:Family:
    - model_type architecture bridge weight_names multipliers head_dim prediction_layers critic_architecture experts
    - top_k expert_width shared_width sparse_layers attention_parameters attention_width active_parameters hf
    - supported()
    - megatron_options()
  megatron_rl.trainer:
    - Attempt(*, text, stopped, label, row)
    - Task(*, label, row, tokenizer)
  megatron_rl.trainer.rewards:
    - Attempt REWARDS RewardConfig
    - last_number(attempt)
    - math(attempt)
    - label_number(label)
  megatron_rl.trainer.data:
    - DataConfig Row Draws
    - PromptFile(config, *, with_responses=False, reward="none")
  megatron_rl.trainer.checkpoints:
    - Saved
    - Checkpoints(folder, *, keep_last=2, best="max")
  megatron_rl.trainer.checkpoints:Checkpoints:
    - save(step, workers, state, *, score=None)
    - latest()
    - load_latest(workers)
    - best()
  megatron_rl:TopK:
    - ids logprobs temperature
  megatron_rl.losses:LossBase:
    - requires reduction whole_groups uses_old_logprobs head
    - forward(policy, batch)
    - check(samples)
    - adds_no_gradient(sample)
  megatron_rl.losses:PolicyGradientLoss:
    - surrogate(policy, batch)
  megatron_rl.losses:Correction:
    - forward requires
  megatron_rl.losses:PolicyOutput:
    - logprobs values
    - entropy()
    - logprobs_at(ids)
    - divergence(*, beta, temperature=1.0, top_k=None)
  megatron_rl.losses:LossBatch:
    - extra lengths sequence_ids sequence_mean sequence_sum group_sum per_sequence
  megatron_rl.advantages:KLPenalty:
    - last_kl
    - apply(samples, rewards)
  megatron_rl.rollout:Completion:
    - tokens logprobs stop_reason weight_version routed_experts
  megatron_rl.rollout:EmbeddedEngine:
    - generator stop_token_ids
  megatron_rl.testing:LossReport:
    - name errors cause
  megatron_rl.dispatch:ParallelInfo:
    - rank world_size holds_output dp_rank dp_size tp_rank tp_size pp_rank pp_size cp_rank cp_size ep_rank ep_size
  megatron_rl.dispatch:World:
    - config ranks
  megatron_rl.bridges:MoEFamily:
    - normalizes
  megatron_rl.trainer.data:PromptFile:
    - rows
    - encode(prompt, tokenizer)
    - draws(seed, position=0)
  megatron_rl.trainer.data:Row:
    - where prompt teacher_prompt label response columns
  megatron_rl.trainer.data:Draws:
    - position
  megatron_rl.trainer.checkpoints:Saved:
    - path step workers state score
    - load(workers)
  megatron_rl.weights.transports.base:Transport:
    - check allocate forget close
    - send(servers, bucket)

# Each option's default.
options:
  model.path: required
  model.dtype: bfloat16
  model.head: lm
  model.recompute: none
  model.layers: auto
  model.fp8: null
  packing.max_tokens: 8192
  packing.share_prefixes: true
  packing.head_chunk_logits: 33554432
  moe.experts: grouped
  moe.dispatcher: alltoall
  moe.aux_loss_coef: 0
  lora: null
  temperature: 1.0
  device: auto
  parallel.tp: 1
  parallel.pp: 1
  parallel.vpp: 1
  parallel.cp: 1
  parallel.dp: 1
  parallel.ep: 1
  parallel.etp: 1
  parallel.sequence_parallel: true
  parallel.timeout_minutes: 30
  optimizer.name: adamw
  optimizer.lr: 1e-6
  optimizer.clip_grad: 1.0
  optimizer.weight_decay: 0
  optimizer.betas: [0.9, 0.999]
  optimizer.eps: 1e-8
  optimizer.momentum: 0
  optimizer.warmup_steps: 0
  optimizer.decay: constant
  optimizer.decay_steps: null
  optimizer.min_lr: 0
  optimizer.offload: false
  optimizer.overlap: false
  optimizer.bucket_size: null
  version: 1
  steps: required
  output_dir: required
  seed: 0
  updates_per_rollout: 1
  families: []
  log.tensorboard: false
  log.wandb_project: null
  log.peak_tflops: null
  data.path: required
  data.subset: null
  data.split: null
  data.prompt_key: null
  data.label_key: null
  data.response_key: null
  data.teacher_prompt_key: null
  data.system_prompt: null
  data.chat_template: true
  data.drop_bad_rows: false
  data.max_prompt_tokens: null
  reward.name: auto
  reward.timeout: auto
  reward.workers: 1
  reward.max_failed_fraction: auto
  rollout.prompts_per_step: 8
  rollout.samples_per_prompt: 8
  rollout.max_new_tokens: 256
  rollout.batch_size: 64
  rollout.replay_routes: false
  rollout.on_policy_fraction: 1
  rollout.function: null
  rollout.max_staleness: 0
  rollout.max_resamples: 0
  rollout.max_logprob_gap: null
  rollout.sglang: null
  rollout.sglang.urls: []
  rollout.sglang.replicas: 1
  rollout.sglang.tp: 1
  rollout.sglang.flags: {}
  rollout.sglang.python: null
  rollout.sglang.colocate: false
  rollout.sglang.adapter_only: false
  rollout.sglang.timeout: 1200
  rollout.sglang.retries: 3
  rollout.sglang.max_requests: 512
  rollout.sglang.transport: auto
  rollout.sglang.bucket_bytes: null
  rollout.sglang.folder: null
  rollout.sglang.verify: all
  loss: {}
  advantage.name: grpo
  advantage.normalize: true
  advantage.baseline: mean
  advantage.tau: 1.0
  advantage.gamma: 1.0
  advantage.lam: 0.95
  advantage.kl_coef: 0
  advantage.kl_target: null
  advantage.kl_horizon: 10000
  sft: null
  sft.steps: required
  sft.batch_size: 32
  sft.lr: null
  teacher: null
  teacher.path: null
  teacher.offload: false
  teacher.parallel: null
  teacher.advantage_coef: 0
  teacher.sglang: null
  teacher.sglang.urls: required
  teacher.sglang.timeout: 1200
  teacher.sglang.retries: 3
  teacher.sglang.max_requests: 512
  critic: null
  critic.path: null
  critic.parallel: {}
  critic.optimizer: {lr: 1e-5}
  critic.clip: 0.2
  critic.warmup_steps: 0
  eval: null
  eval.data: required
  eval.every: null
  eval.samples_per_prompt: 1
  eval.temperature: null
  checkpoint: null
  checkpoint.every: required
  checkpoint.keep_last: 2
  checkpoint.keep_best: false
  checkpoint.max_restarts: 3

choices:
  model.dtype: [bfloat16, float32]
  model.head: [lm, value]
  model.recompute: [none, full]
  model.layers: [auto, local, transformer_engine]
  model.fp8: [blockwise, tensorwise]
  moe.experts: [grouped, sequential]
  moe.dispatcher: [alltoall, allgather, deepep]
  device: [auto, cpu, cuda]
  optimizer.name: [adamw, sgd]
  optimizer.decay: [constant, linear, cosine]
  reward.timeout: [auto, null, 30]
  reward.max_failed_fraction: [auto, 0.1]
  rollout.max_staleness: [0, 1]
  rollout.max_logprob_gap: [null, 0.1]
  rollout.replay_routes: [true, false]
  rollout.sglang.transport: [auto, process_group, shared_memory, disk, http]
  rollout.sglang.verify: [all, logprobs, none]
  advantage.name: [grpo, rloo, opmd, reinforce_pp, gae]
  advantage.baseline: [mean, logavgexp]
losses: [grpo, gspo, cispo, sapo, opmd, gkd, sft]

# Arguments of megatron-rl.
commands:
  - train examples/demo.yaml optimizer.lr=2e-5 parallel.dp=2
  - train examples/demo_sglang.yaml rollout.function=examples.calculator:rollout rollout.max_new_tokens=48
  - train run.yaml steps=0 sft=null checkpoint=null lora=null model.path=out/model output_dir=scores
  - plan examples/launchers/qwen3-235b-a22b-64gpu.yaml --gpu-gib 80 --gpus-per-node 8 --nodes 8
  - doctor
  - doctor parallel.tp=2 parallel.pp=2 parallel.cp=2 parallel.ep=4 moe.dispatcher=deepep
  - check-loss examples.custom_loss:SoftGateLoss tau=0.5
make: install install-sglang demo demo-sglang test test-sglang test-megatron-0.19 test-slow lint gpu-check bench bench-scale
  bench-sync bench-moe bench-gkd
extras: hub tensorboard wandb te
# Besides the examples in this folder, and a script beside each launcher's config.
files: .ci/run examples/launchers/launch.sh megatron_rl/compat/sglang/serve.py

metrics: version step phase loss grad_norm lr skipped_step tokens/trained tokens/computed tokens/generated samples/skipped
  logprob_gap/mean logprob_gap/max logprob_gap/p99 routing/max_load routing/mismatch routing/aux_loss data/rows data/dropped
  reward/mean reward/uniform_fraction reward/errors reward/timeouts reward/not_numbers reward/kl reward/kl_coef
  response/mean_tokens response/cut_off_fraction response/ready_made_fraction eval/reward/mean eval/response/mean_tokens
  eval/data/rows critic/loss rollout/weight_version rollout/staleness rollout/resampled_groups sync/seconds time/step
  time/generate time/reward time/train time/eval perf/generated_tokens_per_second perf/computed_tokens_per_second perf/mfu
sglang_metrics: sync/seconds sync/bytes sync/replicas
