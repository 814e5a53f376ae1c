"""The options for where responses come from."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from megatron_rl.config import Section
from megatron_rl.rollout import RolloutEngine
from megatron_rl.rollout.sglang.config import ServedTeacherConfig as ServedTeacherConfig
from megatron_rl.rollout.sglang.config import SGLangConfig

MAX_SAMPLES = 1 << 20  # in one step
GroupSize = Annotated[int, Field(gt=0, le=RolloutEngine.max_samples_per_prompt)]
ResponseTokens = Annotated[int, Field(gt=0, le=1 << 27)]


class RolloutConfig(Section):
    prompts_per_step: PositiveInt = 8
    samples_per_prompt: GroupSize = 8
    max_new_tokens: ResponseTokens | None = None
    """None is what each prompt leaves of the token budget. The engine's context bounds it too."""
    batch_size: PositiveInt = 64
    """How many responses the embedded engine decodes at once."""
    replay_routes: bool | Literal["auto"] = "auto"
    """Train a MoE on the experts that the sampler chose (R3). `auto` does so whenever the engine can return them."""
    on_policy_fraction: float = Field(default=1.0, ge=0, le=1)
    """The chance that a prompt is sampled from. Otherwise its ready-made response is used. For distillation."""
    sglang: SGLangConfig | None = None
    """Sample on SGLang servers. None samples with transformers, in the driver."""
    max_staleness: int = Field(default=0, ge=0, le=1)
    """1 draws the next rollout while this one is trained on, so that it is one rollout old."""
    function: str | None = None
    """`module:function`, an async one from an `Episode` and a `Task` to a sample or a list of them."""
    episode_timeout: Annotated[float, Field(gt=0, le=1e6)] | Literal["auto"] | None = "auto"
    """Seconds that the function may go without a turn of the model. `auto` is `reward.timeout` if set, or an hour."""
    max_resamples: int = Field(default=0, ge=0, le=1000)
    """How many times in a step the groups whose rewards are all equal are replaced by those of new prompts."""
    max_logprob_gap: PositiveFloat | Literal["auto"] | None = "auto"
    """Stop the run if `logprob_gap/mean` is above this, on a rollout that the current weights drew. `auto` follows
    from the precision and from the deviation of the rollout's log-probs."""

    @property
    def wants_routes(self) -> bool:
        return bool(self.replay_routes) and self.on_policy_fraction == 1  # ready-made responses have none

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
