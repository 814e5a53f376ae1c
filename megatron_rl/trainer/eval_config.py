"""The `eval` section of a run's config: the held-out sets, and how each is sampled and scored."""

import re
from typing import Any, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, ValidationError, field_validator, model_validator

from megatron_rl.config import Section
from megatron_rl.rollout import SGLangEngine, Truncation
from megatron_rl.trainer.data import DataConfig
from megatron_rl.trainer.rewards import RewardConfig
from megatron_rl.trainer.rollout_config import GroupSize, ResponseTokens

SCORE = "eval/score"
_NOT_INHERITED = {"split", "response_key", "rejected_key", "teacher_prompt_key", "train_on"}
_METRIC_NAMES = ("accuracy", "data", "loss", "margin", "response", "reward", "score", "seen")  # what follows eval/


class _Settings(Section):
    """What the section gives all its sets. In a set, None is the section's value."""

    samples_per_prompt: GroupSize | None = None
    """Responses to each held-out prompt."""
    temperature: NonNegativeFloat | None = None
    """The sampling temperature. 0 is greedy, and `null` is the run's `temperature`."""
    top_p: float | None = Field(default=None, gt=0, le=1)
    """Sample from the likeliest tokens whose probabilities sum to this. 1 turns it off."""
    top_k: int | None = Field(default=None, ge=-1)
    """Sample from this many of the likeliest tokens. 0 and -1 turn it off."""
    max_new_tokens: ResponseTokens | None = None
    """The longest response, which may be above the token budget. `null` is the limit of the training rollouts."""
    pass_at: list[PositiveInt] | None = None
    """Each k of pass@k. `null` is the powers of two and `samples_per_prompt`. Sets skip a k above their samples."""
    pass_threshold: float | None = None
    """The least reward that counts as a pass."""
    reward: dict[str, Any] = Field(default_factory=dict)
    """The options that differ from the run's `reward` section."""


class EvalSet(_Settings):
    data: dict[str, Any] = Field(min_length=1)
    """The options that differ from the run's `data` section. The others are inherited as in `eval.data`."""

    @property
    def truncation(self) -> Truncation | None:
        if self.top_k == 1 or (self.temperature is not None and self.temperature < SGLangEngine.min_temperature):
            return Truncation(top_k=1)
        truncation = Truncation(top_k=max(self.top_k or 0, 0), top_p=self.top_p or 1.0)
        return None if truncation == Truncation() else truncation

    def data_config(self, training: DataConfig, *, pairs: bool = False) -> DataConfig:
        own = _NOT_INHERITED | ({"subset"} if "path" in self.data else set())
        own -= {"response_key", "rejected_key"} if pairs else set()
        own |= {"chat_template_kwargs"} if self.data.get("chat_template") is False else set()
        return DataConfig.model_validate(training.model_dump(exclude=own) | self.data)

    def reward_config(self, training: RewardConfig) -> RewardConfig:
        return RewardConfig.model_validate(training.model_dump() | self.reward)


class EvalConfig(_Settings):
    data: dict[str, Any] | None = Field(default=None, min_length=1)
    """A set with no name: the options that differ from the run's `data` section, such as `path` or `split`. `split` is
    never inherited, and a new `path` does not inherit `subset`."""
    sets: dict[str, EvalSet] = Field(default_factory=dict)
    """Named sets. Each has its own `data`, and may override any `eval` option except `sets` and `every`."""
    every: PositiveInt | None = None
    """Steps between evaluations. There is always one before the first step, and one after the last."""
    samples_per_prompt: GroupSize = 1
    pass_threshold: float = 1.0

    @field_validator("sets", mode="before")
    @classmethod
    def _check_names(cls, sets: Any) -> Any:
        """A set that is null is left out, so that an override can remove one."""
        if not isinstance(sets, dict):
            return {} if sets is None else sets
        for name in map(str, sets):
            if name in _METRIC_NAMES or not re.fullmatch(r"[\w-]+", name):
                raise ValueError(
                    f"{name!r:.80} cannot name a set, whose metrics go under eval/NAME/. Use letters, digits, _ and -, "
                    f"and none of {', '.join(_METRIC_NAMES)}."
                )
        return {str(name): one for name, one in sets.items() if one is not None}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (sets := self.all_sets().values()):
            raise ValueError("There is nothing to evaluate on. Give data, or sets.")
        if self.sets and self.data and not self.data.keys() & {"path", "subset", "split"}:
            raise ValueError("data is a set of its own, so it needs a path or a split. Named sets do not inherit it.")
        most = max(one.samples_per_prompt or 1 for one in sets)
        own = [(one.pass_at, one.samples_per_prompt or self.samples_per_prompt) for one in self.sets.values()]
        for ks, samples in [(self.pass_at, most), *own]:
            if (k := max(ks or [1])) > samples:
                raise ValueError(f"pass_at has {k}, so samples_per_prompt must be at least {k}.")
        return self

    def all_sets(self) -> dict[str, EvalSet]:
        """Return each set with the section's settings filled in. That of `data` has the empty name."""
        shared = self.model_dump(include=set(_Settings.model_fields))
        sets = ({"": EvalSet(data=self.data)} if self.data else {}) | self.sets
        return {
            name: one.model_copy(
                update=shared | one.model_dump(exclude_none=True) | {"reward": self.reward | one.reward}
            )
            for name, one in sets.items()
        }

    def check_against(self, data: DataConfig, reward: RewardConfig) -> None:
        """Refuse a set's `data` or `reward` that is not valid over the run's."""
        for name, one in self.all_sets().items():
            try:
                part = "data"
                one.data_config(data)
                part = "reward"
                one.reward_config(reward)
            except ValidationError as error:
                first = error.errors()[0]
                where = ".".join(map(str, (option_of(name), part, *first["loc"])))
                raise ValueError(f"{where}: {first['msg'].removeprefix('Value error, ')}") from None


def option_of(name: str) -> str:
    """Where the config has the set of this name."""
    return f"eval.sets.{name}" if name else "eval"
