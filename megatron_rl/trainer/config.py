"""A run's config: the worker's sections and the trainer's."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    model_validator,
)

from megatron_rl.config import MoEConfig, OptimizerConfig, ParallelConfig, Section, WorkerConfig
from megatron_rl.errors import suggest
from megatron_rl.rollout.sglang.config import ServedTeacherConfig
from megatron_rl.terminal import without_passwords
from megatron_rl.trainer.data import DataConfig
from megatron_rl.trainer.eval_config import EvalConfig, EvalSet
from megatron_rl.trainer.monitors import LogConfig
from megatron_rl.trainer.rewards import RewardConfig
from megatron_rl.trainer.rollout_config import MAX_SAMPLES, RolloutConfig

_MAX_STEPS = 10**9
_EPISODE_SECONDS = 3600.0
_ESTIMATOR_OPTIONS = {
    "grpo": {"normalize"},
    "rloo": set(),
    "opmd": {"baseline", "tau"},
    "reinforce_pp": {"gamma"},
    "gae": {"gamma", "lam", "normalize"},
}


class AdvantageConfig(Section):
    name: str = "grpo"
    """The [advantage estimator](objectives.md#advantages): `grpo`, `rloo`, `opmd`, `reinforce_pp`, `gae`, or
    [your own](objectives.md#your-own-estimator) as `module:function`."""
    normalize: bool = True
    """For `grpo`, divide by the group's standard deviation. For `gae`, whiten the advantages over the batch."""
    baseline: Literal["mean", "logavgexp"] = "mean"
    """For `opmd`, the statistic of a group's rewards that is subtracted from each reward."""
    tau: PositiveFloat = 1.0
    """For `opmd`, the temperature of the `logavgexp` baseline."""
    gamma: float = Field(default=1.0, ge=0, le=1)
    """For `reinforce_pp` and `gae`, the discount per token."""
    lam: float = Field(default=0.95, ge=0, le=1)
    """For `gae`, the lambda that trades bias for variance."""
    kl_coef: NonNegativeFloat = 0.0
    """The coefficient of a KL penalty in the reward (`KLPenalty`). For a KL term in the loss, set `loss.kl_coef`."""
    kl_target: PositiveFloat | None = None
    """Adapt `kl_coef` toward this KL per response."""
    kl_horizon: PositiveInt = 10_000
    """The horizon, in samples, over which `kl_coef` adapts."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name not in _ESTIMATOR_OPTIONS and ":" not in self.name:
            nearest = suggest(self.name, _ESTIMATOR_OPTIONS)
            raise ValueError(f"name={self.name!r} is not known. {nearest} Name your own as module:function.")
        for option in set().union(*_ESTIMATOR_OPTIONS.values()) - _ESTIMATOR_OPTIONS.get(self.name, set()):
            if getattr(self, option) != AdvantageConfig.model_fields[option].default:
                raise ValueError(f"{option} has no effect on name={self.name!r}. Remove it.")
        if self.kl_target and not self.kl_coef:
            raise ValueError("kl_target needs a kl_coef to start from.")
        return self


class SFTConfig(Section):
    steps: int = Field(gt=0, le=_MAX_STEPS)
    """Optimizer steps in the supervised phase."""
    batch_size: int = Field(default=32, gt=0, le=MAX_SAMPLES)
    """Samples in each supervised step."""
    lr: PositiveFloat | None = None
    """A constant learning rate for the supervised phase. `null` follows the optimizer's schedule."""


class TeacherConfig(Section):
    path: str | None = None
    """A hub name or a folder. `null` makes the student its own teacher, reading `data.teacher_prompt_key`."""
    offload: bool = False
    """Keep the teacher in host memory between its forward passes."""
    parallel: ParallelConfig | None = None
    """Run the teacher as a separate worker group in this [layout](#layout). `null` uses the student's ranks."""
    sglang: ServedTeacherConfig | None = None
    """Use [a teacher on SGLang servers](rollouts.md#a-served-teacher), for `gkd` with a `top_k` or for
    `advantage_coef`. `path` then only says where the teacher's config and tokenizer are."""
    advantage_coef: NonNegativeFloat = 0.0
    """On-policy distillation: each advantage gains this times the teacher's log-prob minus the student's."""


class CriticConfig(Section):
    path: str | None = None
    """A language model, a reward model with one label, or a saved critic. `null` is the policy's `model.path`."""
    parallel: ParallelConfig = ParallelConfig()
    """The critic's [layout](#layout). It does not inherit the policy's layout."""
    optimizer: OptimizerConfig = OptimizerConfig(lr=1e-5)
    """The critic's [optimizer](#optimizer)."""
    clip: PositiveFloat | None = 0.2
    """How far `ValueLoss` lets a value move from the old value before clipping it. `null` turns clipping off."""
    warmup_steps: NonNegativeInt = 0
    """Train only the critic for this many steps at the start."""


class CheckpointConfig(Section):
    every: PositiveInt | None = None
    """Steps between checkpoints, counted over the supervised and RL phases. The run also saves hourly and after its
    last step, so a larger `steps` extends a finished run."""
    keep_last: PositiveInt = 2
    """How many of the latest checkpoints to keep."""
    keep_best: bool = False
    """Also save at each evaluation, and keep the checkpoint with the best `eval/score`, or else `eval/reward/mean`."""
    max_restarts: NonNegativeInt = 3
    """How many times one start of the command rebuilds the workers after losing a rank."""
    background: bool | Literal["auto"] = "auto"
    """Copy a checkpoint to host memory, and [write it while training goes on](trainer.md#saving-in-the-background).
    `auto` does so if the nodes have the memory, by `plan`'s estimate."""
    hf_every: PositiveInt | None = None
    """Steps between exports in Hugging Face's format, to `output_dir/exports/step-N`. None of them is ever deleted."""


class RunConfig(WorkerConfig):
    version: Literal[1] = 1
    """The version of the config file's format."""
    families: list[str] = Field(default_factory=list)
    """[Your own model families](contributing.md#a-model-family), each as `module:Class`."""
    data: DataConfig
    rollout: RolloutConfig = RolloutConfig()
    reward: RewardConfig = RewardConfig()
    loss: dict[str, Any] = Field(default_factory=dict)
    """A `name` and that loss's [arguments](api.md#megatron_rllosses). The name is `grpo` if not given, or `gspo`,
    `cispo`, `sapo`, `opmd`, `gkd`, `sft`, [`dpo`](trainer.md#dpo), `sum` or `module:Class`."""
    advantage: AdvantageConfig = AdvantageConfig()
    teacher: TeacherConfig | None = None
    """A [teacher](worker.md#teachers), for the `gkd` loss or for `teacher.advantage_coef`."""
    critic: CriticConfig | None = None
    """A value model, for PPO. This section and `advantage.name: gae` need each other."""
    sft: SFTConfig | None = None
    """Run a supervised phase first. Its result is the reference of the RL phase, which gets a fresh optimizer."""
    eval: EvalConfig | None = None
    """[Evaluate](trainer.md#evaluation) on held-out data."""
    checkpoint: CheckpointConfig | None = None
    """[Resume](trainer.md#saving-and-resuming) from the latest checkpoint in `output_dir`."""
    log: LogConfig = LogConfig()
    steps: int = Field(ge=0, le=_MAX_STEPS)
    """Rollouts in the RL phase, or DPO steps. With 0 and no `sft`, the run only [evaluates](trainer.md#evaluation)."""
    updates_per_rollout: PositiveInt = 1
    """Split each rollout into this many mini-batches of whole groups, with an optimizer step for each."""
    output_dir: Path
    """The folder for [the run's output](trainer.md#output)."""
    seed: int = Field(default=0, ge=-(2**63), lt=2**64)
    """The seed for the order of the prompts and for sampling."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        teacher = self.teacher
        if self.model.head != "lm":
            raise ValueError("model.head must be 'lm'. For a critic, add the critic section.")
        if self.rollout.replay_routes is True and self.rollout.on_policy_fraction < 1:
            raise ValueError("rollout.replay_routes needs on_policy_fraction=1: ready-made responses have no routes.")
        if self.rollout.replay_routes is True and self.backend == "fsdp":
            raise ValueError("backend='fsdp' does not support rollout.replay_routes. Use backend='megatron' for that.")
        if self.true_on_policy and self.rollout.max_logprob_gap != "auto":
            raise ValueError(
                "rollout.max_logprob_gap has no effect with true_on_policy, which allows no gap. Remove it."
            )
        if not self.total_steps and self.eval is None:
            raise ValueError("steps=0 with no sft or eval section leaves nothing to do.")
        if not self.total_steps and self.checkpoint:
            raise ValueError("Evaluation alone reads no checkpoint. Remove that section, and use another output_dir.")
        if self.checkpoint and self.checkpoint.keep_best and self.eval is None:
            raise ValueError("checkpoint.keep_best needs an eval section.")
        if (self.log.profile_step or 0) > self.total_steps:
            raise ValueError(f"log.profile_step={self.log.profile_step} is past the last step, {self.total_steps}.")
        if (rank := max(self.log.profile_ranks or [0])) >= self.parallel.world_size:
            raise ValueError(f"log.profile_ranks has {rank}, but the last rank is {self.parallel.world_size - 1}.")
        if self.eval:
            self.eval.check_against(self.data, self.reward)
        rewards = [self.reward, *(one.reward_config(self.reward) for one in self.eval_sets.values())]
        if any(one.concurrency != "auto" for one in rewards) and not any(":" in one.name for one in rewards):
            raise ValueError("reward.concurrency has no effect without an async reward of your own. Remove it.")
        if self.updates_per_rollout > self.rollout.prompts_per_step:
            raise ValueError("updates_per_rollout is above rollout.prompts_per_step. Each update needs a whole group.")
        if (self.critic is None) == (self.advantage.name == "gae"):
            raise ValueError("The critic section and advantage.name='gae' need each other.")
        if teacher is None and self.data.teacher_prompt_key:
            raise ValueError("data.teacher_prompt_key needs a teacher section; `teacher: {}` is the student itself.")
        if self.rollout.sglang and self.rollout.sglang.adapter_only and self.lora is None:
            raise ValueError("rollout.sglang.adapter_only needs a lora section.")
        if teacher and teacher.sglang:
            if teacher.offload or teacher.parallel:
                raise ValueError("teacher.offload and teacher.parallel have no effect on teacher.sglang. Remove them.")
        elif teacher and not teacher.path and (teacher.offload or teacher.parallel or not self.data.teacher_prompt_key):
            raise ValueError("With no teacher.path, set data.teacher_prompt_key, and no teacher.offload or parallel.")
        if teacher and teacher.offload and teacher.parallel:
            raise ValueError("teacher.offload is for a teacher on the student's ranks. Remove it, or teacher.parallel.")
        return self

    @field_serializer("loss", when_used="json")
    def _hide_passwords(self, options: Any) -> Any:
        """The config is saved and sent to dashboards, and a loss of the user's may take a URL."""
        if isinstance(options, dict):
            return {key: self._hide_passwords(value) for key, value in options.items()}
        if isinstance(options, list):
            return list(map(self._hide_passwords, options))
        return without_passwords(options) if isinstance(options, str) else options

    @property
    def sft_steps(self) -> int:
        return self.sft.steps if self.sft else 0

    @property
    def total_steps(self) -> int:
        return self.sft_steps + self.steps

    @property
    def wants_routes(self) -> bool:
        """Ready-made responses have none, and FSDP replays none."""
        return bool(self.rollout.replay_routes) and self.rollout.on_policy_fraction == 1 and self.backend == "megatron"

    @property
    def token_budget(self) -> int:
        """The most that a prompt and its response may have together."""
        return self.packing.max_tokens * self.parallel.cp

    @property
    def max_response_tokens(self) -> int:
        return self.rollout.max_new_tokens or self.token_budget - 1

    @property
    def eval_sets(self) -> dict[str, EvalSet]:
        return self.eval.all_sets() if self.eval else {}

    @property
    def max_generated_tokens(self) -> int:
        """Of the longest response that the engine is asked for, in a rollout or in an evaluation."""
        return max([self.max_response_tokens, *(one.max_new_tokens or 0 for one in self.eval_sets.values())])

    @property
    def episode_timeout(self) -> float | None:
        if self.rollout.episode_timeout != "auto":
            return self.rollout.episode_timeout
        return self.reward.timeout if isinstance(self.reward.timeout, float) else _EPISODE_SECONDS

    def worker_config(self, *, path: str | None = None, head: str = "lm", **sections: Any) -> WorkerConfig:
        """Return the policy's config, or with changes that of a critic or a teacher.

        Those have no `lora` or `moe`. They sample nothing, and so do without `true_on_policy`.
        """
        if sections:
            sections = {"lora": None, "moe": MoEConfig(), "true_on_policy": False} | sections
        model = {**self.model.model_dump(), "path": path or self.model.path, "head": head}
        own = {name: getattr(self, name) for name in WorkerConfig.model_fields} | sections
        # With less CP than the policy, a micro-batch must still hold the policy's longest sample.
        tokens = max(self.packing.max_tokens, -(-self.token_budget // own["parallel"].cp))
        packing = self.packing.model_copy(update={"max_tokens": tokens})
        return WorkerConfig.model_validate({**own, "model": model, "packing": packing})
