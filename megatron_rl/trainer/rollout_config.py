"""The options for where responses come from."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from megatron_rl.config import Section
from megatron_rl.rollout.flags import check_flags, check_memory_saver, check_records_routes
from megatron_rl.rollout.replicas import RequestOptions
from megatron_rl.rollout.sglang import EngineOptions

_FOR_LAUNCHING = ("replicas", "tp", "colocate", "flags", "python")


class SGLangConfig(EngineOptions):
    """The keys are not here, since a run's config is saved: they are `$SGLANG_API_KEY` and `$SGLANG_ADMIN_API_KEY`."""

    urls: list[str] = Field(default_factory=list)
    """Running servers. With none, the trainer launches its own."""
    replicas: PositiveInt = 1
    tp: PositiveInt = 1
    """The GPUs of each replica."""
    colocate: bool = False
    """Take turns with the trainer on its GPUs. Otherwise the replicas need GPUs of their own."""
    flags: dict[str, Any] = Field(default_factory=dict)
    """SGLang's own."""
    python: Path | None = None
    """The interpreter that has SGLang installed. Defaults to the trainer's."""
    adapter_only: bool = False
    """Send the LoRA adapter alone."""

    _named_alike = field_validator("flags")(check_flags)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for option in _FOR_LAUNCHING if self.urls else ():
            if getattr(self, option) != SGLangConfig.model_fields[option].get_default(call_default_factory=True):
                raise ValueError(f"{option} has no effect on the running servers in urls. Remove one of the two.")
        if self.colocate:
            check_memory_saver()
            if self.adapter_only and not self.flags.get("enable_weights_cpu_backup"):
                raise ValueError("adapter_only with colocate needs flags.enable_weights_cpu_backup, to keep the base.")
        return self


class ServedTeacherConfig(RequestOptions):
    urls: list[str] = Field(min_length=1)
    timeout: float = Field(default=1200.0, gt=0)


class RolloutConfig(Section):
    prompts_per_step: PositiveInt = 8
    samples_per_prompt: PositiveInt = 8
    max_new_tokens: PositiveInt = 256
    batch_size: PositiveInt = 64
    """How many responses the embedded engine decodes at once."""
    replay_routes: bool = False
    """Train a MoE on the experts that the sampler chose (R3)."""
    on_policy_fraction: float = Field(default=1.0, ge=0, le=1)
    """The chance that a prompt is sampled from. Otherwise its ready-made response is used. For distillation."""
    sglang: SGLangConfig | None = None
    """Sample on SGLang servers. None samples with transformers, in the driver."""
    max_staleness: int = Field(default=0, ge=0, le=1)
    """1 draws the next rollout while this one is trained on, so that it is one rollout old."""
    function: str | None = None
    """`module:function`, an async one from an `Episode` and a `Task` to a sample or a list of them."""
    max_resamples: NonNegativeInt = 0
    """How many times in a step the groups whose rewards are all equal are replaced by those of new prompts."""
    max_logprob_gap: PositiveFloat | None = None
    """Stop the run if `logprob_gap/mean` is above this, on a rollout that the current weights drew."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_staleness and self.sglang and self.sglang.colocate:
            raise ValueError("max_staleness needs servers with GPUs of their own. Remove it, or sglang.colocate.")
        if self.replay_routes and self.sglang and not self.sglang.urls:
            check_records_routes(
                {"enable_return_routed_experts": True, **self.sglang.flags}, "For replay_routes, SGLang"
            )
        return self
