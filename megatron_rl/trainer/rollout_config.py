"""The options for where responses come from."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from megatron_rl.config import Section
from megatron_rl.rollout import RolloutEngine
from megatron_rl.rollout.sglang.config import SGLangConfig

MAX_SAMPLES = 1 << 20  # in one step
GroupSize = Annotated[int, Field(gt=0, le=RolloutEngine.max_samples_per_prompt)]
ResponseTokens = Annotated[int, Field(gt=0, le=1 << 27)]


class RolloutConfig(Section):
    prompts_per_step: PositiveInt = 8
    """Prompts in one step. Each makes a group, or for DPO a pair. A step has at most 2^20 samples."""
    samples_per_prompt: GroupSize = 8
    """Responses to each prompt, which is the group size."""
    max_new_tokens: ResponseTokens | None = None
    """The longest response. `null` is what each prompt leaves of [the token budget](trainer.md#the-token-budget)."""
    batch_size: PositiveInt = 64
    """How many responses the embedded engine decodes at once. SGLang ignores it."""
    replay_routes: bool | Literal["auto"] = "auto"
    """Train a MoE on the experts that the engine chose ([rollout routing replay, R3](worker.md#router-replay)). `auto`
    does so if the engine can return routes, `on_policy_fraction` is 1 and the backend is Megatron. `true` makes
    anything else an error."""
    on_policy_fraction: float = Field(default=1.0, ge=0, le=1)
    """For `gkd` and `sft`, the chance that a prompt's responses are sampled. Otherwise the row's ready-made response is
    used. GKD's `sft_coef` applies only to ready-made responses."""
    sglang: SGLangConfig | None = None
    """Sample on [SGLang servers](rollouts.md#servers). `null` samples with transformers, in the driver."""
    max_staleness: int = Field(default=0, ge=0)
    """Above 0, [rollouts are asynchronous](trainer.md#stale-rollouts), and a step trains on tokens that are at most
    this many steps old. It rules out `sglang.colocate`."""
    function: str | None = None
    """[Your own async rollout function](rollouts.md#multi-turn-rollouts-and-tools), as `module:function`."""
    episode_timeout: Annotated[float, Field(gt=0, le=1e6)] | Literal["auto"] | None = "auto"
    """Seconds that `function` may go without a turn of the model. `auto` is `reward.timeout` if you give a number
    there, and otherwise an hour. `null` is no deadline."""
    max_resamples: int = Field(default=0, ge=0, le=1000)
    """How many times a step replaces its [groups with equal rewards](trainer.md#uniform-groups) by new prompts."""
    max_logprob_gap: PositiveFloat | Literal["auto"] | None = "auto"
    """Stop the run if [the mean gap](trainer.md#the-samplers-gap) between the sampler's and the trainer's log-probs is
    above this. `auto` follows from the precision, and `null` is no limit."""

    def check_engine(self, model: str, timeout: float | None = None, *, true_on_policy: bool = False) -> str | None:
        """Refuse servers that could not serve a run, and return `fp8` if they hold their weights in that form.

        A running one that does not answer raises `RolloutError`.
        """
        if not self.sglang:  # the embedded engine reads whatever a worker does
            return None
        routes = self.replay_routes is True
        return self.sglang.check_servers(model, routes=routes, true_on_policy=true_on_policy, timeout=timeout)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.prompts_per_step * self.samples_per_prompt > MAX_SAMPLES:
            raise ValueError(f"prompts_per_step x samples_per_prompt is over the limit of {MAX_SAMPLES:,} a step.")
        if self.episode_timeout != "auto" and self.function is None:
            raise ValueError("episode_timeout has no effect without a function.")
        if self.max_staleness and self.sglang and self.sglang.colocate:
            raise ValueError("max_staleness needs servers with GPUs of their own. Remove it, or sglang.colocate.")
        if self.replay_routes is True and self.sglang and not self.sglang.urls:
            self.sglang.check_would_record_routes()
        return self
