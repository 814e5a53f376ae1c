"""The gap between the sampler's log-probs and the trainer's, and the limit at which it stops a run."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from megatron_rl import InputError, Sample
from megatron_rl.rollout import RolloutEngine
from megatron_rl.trainer.config import RunConfig

# A confident policy's log-probs hardly vary, but rounding still moves them. The limit takes at least this deviation.
_LEAST_DEVIATION = 0.25
FRESH_GAP = "logprob_gap/fresh_mean"


def gap_metrics(samples: Sequence[Sample], logprobs: Sequence[Tensor]) -> dict[str, float]:
    gaps = [
        (ours - sample.rollout_logprobs).abs()[sample.trained]
        for sample, ours in zip(samples, logprobs, strict=True)
        if sample.rollout_logprobs is not None
    ]
    if not sum(map(len, gaps)):
        return {}
    gap = torch.cat(gaps)
    values = {"mean": gap.mean(), "p99": np.quantile(gap.numpy(), 0.99), "max": gap.max()}
    return {f"logprob_gap/{name}": float(value) for name, value in values.items()}


def is_fresh(sample: Sample, version: int) -> bool:
    """Whether the weights of `version` drew all of the sample."""
    # A rollout function may leave the version out. Where samples can be stale, the stream has filled it in.
    return sample.weight_version in (None, version) and sample.rollout_logprobs is not None


def check_equal(samples: Sequence[Sample], logprobs: Sequence[Tensor]) -> None:
    """This comes before the rollout's first update, so that the run can still save the step before it."""
    if gap := gap_metrics(samples, logprobs).get("logprob_gap/max"):
        raise _unequal(gap, "Nothing was trained on this rollout.")


def _unequal(gap: float, consequence: str) -> InputError:
    return InputError(
        f"true_on_policy is set, but the sampler's log-probs differ from the trainer's by up to {gap:.3g}. "
        f"{consequence} Check that any rollout function keeps the run's temperature, and returns the tokens as they "
        "were sampled. To go on without equality, set true_on_policy=false."
    )


def default_limit(samples: Sequence[Sample], trainer_dtype: str, engine_dtype: str) -> float:
    sampled = torch.cat([one.rollout_logprobs[one.trained] for one in samples if one.rollout_logprobs is not None])
    deviation = max(float(sampled.std(correction=0)), _LEAST_DEVIATION)
    return RolloutEngine.gap_share(trainer_dtype, engine_dtype) * deviation


def gap_fault(
    config: RunConfig, samples: Sequence[Sample], metrics: Mapping[str, float], engine_dtype: str
) -> InputError | None:
    """A stale sample's gap includes what the policy has learned since, so only fresh ones speak of the sampler."""
    is_stale = metrics.get("rollout/staleness")
    if config.true_on_policy:
        largest = metrics.get("logprob_gap/max")
        return _unequal(largest, "This step's update was not saved.") if largest and not is_stale else None
    limit = config.rollout.max_logprob_gap
    gap = metrics.get(FRESH_GAP if is_stale else "logprob_gap/mean")
    if limit is None or gap is None:
        return None
    if limit == "auto":
        limit = default_limit(samples, config.model.dtype, engine_dtype)
    if not gap > limit:  # a gap that is not a number comes with a skipped step, which has a limit of its own
        return None
    return InputError(
        f"The sampler's log-probs are {gap:.3g} from the trainer's on average, over rollout.max_logprob_gap="
        f"{limit:.3g}. This step's update was not saved. Check that both run the same model, in the same precision "
        "and at the same temperature, and that a MoE replays its routes."
    )
