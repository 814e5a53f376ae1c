"""What a run's loss learns from, checked before anything starts."""

import dataclasses

from megatron_rl import InputError, Sample
from megatron_rl.losses import GKDLoss, LossBase
from megatron_rl.rollout.sglang.config import ServedTeacherConfig
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.off_policy import corrects_by_ratio, terms_of

_AVAILABLE = {"advantages", "old_logprobs", "rollout_logprobs", "ref_logprobs", "returns", "old_values"}
_AVAILABLE |= {"teacher", "group", "loss_mask", "reward", "stopped"}
_ON_PAIRS = {"chosen", "group", "loss_mask", "ref_logprobs"}


def learns_from_pairs(config: RunConfig, loss: LossBase) -> bool:
    return bool(config.steps) and "chosen" in loss.requires


def sampled_sets(config: RunConfig, loss: LossBase) -> list[str]:
    """Name the held-out sets that are sampled. In a run on pairs, one with no named reward has pairs too."""
    pairs = learns_from_pairs(config, loss)
    sets = config.eval_sets.items()
    return [name for name, one in sets if not pairs or one.reward_config(config.reward).name not in ("auto", "none")]


def needs_engine(config: RunConfig, loss: LossBase) -> bool:
    return bool((config.steps and not learns_from_pairs(config, loss)) or sampled_sets(config, loss))


def check_budget(config: RunConfig) -> None:
    if config.steps and config.max_response_tokens >= config.token_budget:
        raise InputError(
            f"rollout.max_new_tokens={config.rollout.max_new_tokens} leaves no room for a prompt in packing.max_tokens="
            f"{config.packing.max_tokens} x parallel.cp={config.parallel.cp}. Raise one of those two."
        )


def check_signals(config: RunConfig, loss: LossBase, has_reward: bool) -> None:
    """Refuse a run in which a part has no effect, or the loss has nothing to learn from."""
    teacher, estimator = config.teacher, config.advantage
    taught = bool(teacher and teacher.advantage_coef)
    pairs = learns_from_pairs(config, loss)
    unknown = set(loss._required_inputs) - (_ON_PAIRS if pairs else _AVAILABLE)
    if not pairs and (":" in config.reward.name or config.rollout.function):  # the user's code may add keys to `extra`
        unknown &= {field.name for field in dataclasses.fields(Sample)}
    if loss.head != "lm" or unknown:
        lacking = "a language model's head" if loss.head != "lm" else f"no {sorted(unknown)} on its samples"
        raise InputError(
            f"{type(loss).__name__} cannot run in this trainer, which has {lacking}. Use a loop of your own."
        )
    if pairs:
        _check_pairs(config, loss)
        return
    if ("teacher" in loss.requires or taught) != (teacher is not None):
        raise InputError("A teacher section goes with a loss that distills, such as gkd, or teacher.advantage_coef.")
    if config.rollout.on_policy_fraction < 1 and (loss.uses_old_logprobs or "advantages" in loss.requires):
        raise InputError("Ready-made responses have no advantages. rollout.on_policy_fraction needs gkd or sft.")
    if config.rollout.function is None:  # one may bring advantages of its own
        check_rewarded(config, loss, has_reward)
    if not wants_advantages(loss) and (taught or estimator != type(estimator)()):
        raise InputError(f"{type(loss).__name__} reads no advantages, so the options for them would have no effect.")
    own = ":" in estimator.name and config.rollout.samples_per_prompt > 1 and "advantages" in loss.requires
    if config.rollout.max_resamples and not (has_reward and (own or compares_within_groups(config, loss))):
        raise InputError(
            "rollout.max_resamples needs a reward, at least 2 rollout.samples_per_prompt, and a loss that reads "
            "the advantages of grpo, rloo, opmd or your own estimator."
        )
    if teacher and teacher.sglang:
        if taught:
            ServedTeacherConfig.check_temperature("For teacher.advantage_coef, temperature", config.temperature)
        served_top_k(loss)
    if config.rollout.max_staleness and loss.uses_old_logprobs:
        corrects_by_ratio(loss)


def _check_pairs(config: RunConfig, loss: LossBase) -> None:
    rollout, sampled = config.rollout, sampled_sets(config, loss)
    idle = {
        "the teacher section": config.teacher,
        "the advantage section": config.advantage != type(config.advantage)(),
        "updates_per_rollout": config.updates_per_rollout > 1,
        "rollout.max_resamples": rollout.max_resamples,
        "rollout.max_staleness": rollout.max_staleness,
        "rollout.on_policy_fraction": 0 < rollout.on_policy_fraction < 1,
        "rollout.function": rollout.function and not sampled,
        "rollout.sglang": rollout.sglang and not sampled,
        "reward.name": config.reward.name not in ("auto", "none") and not sampled,
    }
    if names := [name for name, given in idle.items() if given]:
        raise InputError(f"{type(loss).__name__} learns from the file's pairs, so {names[0]} has no effect. Remove it.")
    for one in config.eval_sets.values():
        if not sampled and (one.truncation or one.temperature or one.max_new_tokens):
            raise InputError("Held-out pairs are not sampled. Remove eval's sampling options, or name a reward.")


def check_rewarded(config: RunConfig, loss: LossBase, has_reward: bool) -> None:
    name, taught = config.advantage.name, config.teacher and config.teacher.advantage_coef
    rewarded = has_reward and (config.rollout.samples_per_prompt > 1 or name not in ("grpo", "rloo"))
    if "advantages" in loss.requires and not (rewarded or taught):
        raise InputError(
            "Every advantage would be 0. Give a reward (labels in the rows, or reward.name), and for "
            f"advantage.name={name!r} at least 2 rollout.samples_per_prompt."
        )


def wants_advantages(loss: LossBase) -> bool:
    return "advantages" in loss.requires or loss.uses_old_logprobs


def compares_within_groups(config: RunConfig, loss: LossBase) -> bool:
    """Whether a group whose rewards are all equal learns nothing from them."""
    by_group = config.advantage.name in ("grpo", "rloo", "opmd") and config.rollout.samples_per_prompt > 1
    return by_group and "advantages" in loss.requires


def served_top_k(loss: LossBase) -> int:
    """Return how many tokens to ask a served teacher for, or 0 if the loss reads none."""
    most = 0
    for term in (term for term in terms_of(loss) if "teacher" in term.requires):
        if not isinstance(term, GKDLoss) or term.top_k is None:
            raise InputError("teacher.sglang gives only the likeliest tokens, so it needs the loss gkd with a top_k.")
        ServedTeacherConfig.check_temperature("loss.temperature", term.temperature)
        most = max(most, term.top_k)
    return most
