"""How a loss with a ratio is corrected for samples of older or of quantized weights.

The gap to the sampler counts exactly once. There are two ways, and all terms of a loss share one, since they share
`old_logprobs`:

- An importance weight covers the gap, and the ratio starts at 1. This is decoupled PPO (arXiv 2110.00641).
- The sampler's log-probs are `old_logprobs`, so that the ratio itself covers the gap.
"""

import copy
from typing import Literal

from megatron_rl import InputError, Sample
from megatron_rl.losses import (
    OPSM,
    CISPOLoss,
    GSPOLoss,
    ImportanceSampling,
    LossBase,
    OPMDLoss,
    PolicyGradientLoss,
    WeightedSum,
)

_Need = Literal["has_weight", "wants_weight", "either", "ratio"]
_CAUSES = "rollout.max_staleness or FP8 rollouts"


def terms_of(loss: LossBase) -> list[LossBase]:
    return [term for _, term in loss.terms] if isinstance(loss, WeightedSum) else [loss]


def corrects_by_ratio(loss: LossBase) -> bool:
    """Whether stale samples need the sampler's log-probs as `old_logprobs`. If not, `with_correction` has weights."""
    needs = {_need(term): type(term).__name__ for term in terms_of(loss) if term.uses_old_logprobs}
    if "ratio" in needs and "has_weight" in needs:
        raise InputError(
            f"With {_CAUSES}, {needs['has_weight']} is corrected by its importance weight and "
            f"{needs['ratio']} by its ratio, but they share old_logprobs. Give importance_sampling to all terms of the "
            "loss, or to none. A term that has no ratio should set uses_old_logprobs to False."
        )
    return "ratio" in needs or set(needs) == {"either"}


def with_correction(loss: LossBase, *, is_stale: bool = True, quantization: str | None = None) -> tuple[LossBase, str]:
    """Return a copy of the loss with the importance weights that it lacks, and a line that says what corrects it."""
    kinds = ["stale"] * is_stale + [quantization.upper()] if quantization else ["stale"]
    samples = f"{' '.join(kinds)} samples"
    opening = f"{samples[0].upper()}{samples[1:]} are corrected by"
    if not loss.uses_old_logprobs:
        return loss, f"The loss has no ratio, so {samples} are not corrected."
    if corrects_by_ratio(loss):
        return loss, f"{opening} the loss's ratio: the sampler's log-probs are its old_logprobs."
    added: list[str] = []

    def corrected(term: LossBase) -> LossBase:
        # OPMD's policy term is meant for other policies' samples as it is.
        if not term.uses_old_logprobs or _need(term) == "has_weight" or isinstance(term, OPMDLoss):
            return term
        # GSPO's ratio is a sequence's geometric mean, so this weight and that ratio multiply to the whole gap's.
        weight = ImportanceSampling(level="geometric" if isinstance(term, GSPOLoss) else "token")
        added.append(f" {type(term).__name__} gets {weight}.")
        term = copy.copy(term)
        vars(term)["corrections"] = (*vars(term)["corrections"], weight)
        return term

    if isinstance(loss, WeightedSum):
        terms, loss = [(factor, corrected(term)) for factor, term in loss.terms], copy.copy(loss)
        loss.terms = terms
    else:
        loss = corrected(loss)
    return loss, f"{opening} importance weights, and the ratio starts at 1.{''.join(added)}"


def with_old_logprobs(loss: LossBase, samples: list[Sample], given: list[Sample]) -> list[Sample]:
    """Prepare stale samples for a loss from `with_correction`. `given` has them as the rollout left them."""
    by_ratio = corrects_by_ratio(loss)
    old = [one.old_logprobs if by_ratio and one.old_logprobs is not None else one.rollout_logprobs for one in given]
    if any(logprobs is None for logprobs in old):
        raise InputError(
            "rollout.function returned a sample with no rollout_logprobs, which the correction for "
            f"{_CAUSES} reads. Return episode.sample(), or set rollout.max_staleness=0 and serve the model unquantized."
        )
    if by_ratio:
        return [sample.replace(old_logprobs=logprobs) for sample, logprobs in zip(samples, old, strict=True)]
    # An importance weight starts from the current log-probs, which the step finds with no further pass.
    return [sample.replace(weight_version=None) for sample in samples]


def _need(term: LossBase) -> _Need:
    corrections = vars(term).get("corrections", ())
    if any(isinstance(one, ImportanceSampling) for one in corrections):
        return "has_weight"
    if any(isinstance(one, OPSM) for one in corrections):
        return "ratio"
    # Code of the user's may hide a weight, or apply none that is added. The ratio counts the gap once either way.
    if type(term).forward is not PolicyGradientLoss.forward or "corrections" not in vars(term):
        return "ratio"
    if readers := [one for one in corrections if "rollout_logprobs" in one.requires]:
        if any("old_logprobs" in one.requires for one in readers):
            return "has_weight"
        raise InputError(
            f"With {_CAUSES}, {type(readers[0]).__name__} may or may not be an importance weight. If it "
            "is, compute it from old_logprobs, and list those in its requires. If not, add importance_sampling to "
            "loss.corrections."
        )
    if corrections or "rollout_logprobs" in term.requires:
        return "ratio"
    # CISPO's ratio is a truncated importance weight already, and OPMD has a ratio only in its KL term.
    return "either" if isinstance(term, CISPOLoss | OPMDLoss) else "wants_weight"
