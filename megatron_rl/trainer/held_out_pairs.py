"""The run's own loss, with its metrics, on held-out pairs of a chosen and a rejected response."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from megatron_rl import InputError, Sample, WorkerGroup
from megatron_rl.losses import LossBase, LossBatch, Metric, PolicyOutput, WeightedSum
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.data import PromptFile


class HeldOutPairs:
    """Attributes:
    setting: What two evaluations must have in common for their losses to be comparable.
    """

    def __init__(
        self, name: str, config: RunConfig, training: PromptFile, tokenizer: Any, say: Callable[[str], None]
    ) -> None:
        self.prefix = f"eval/{name}" if name else "eval"
        data_config = config.eval_sets[name].data_config(config.data, pairs=True)
        data = PromptFile(data_config, with_pairs=True, reward=None, held_out=True)
        self._parts: dict[str, list[Sample]] = {"": [], "seen/": []}
        for group, row in enumerate(data.rows):
            # With no step to take, the two need not share a micro-batch.
            if data.pair_fits(row, tokenizer, config.token_budget, together=False):
                part = self._parts["seen/" if training.has_prompt(row) else ""]
                part += [sample.replace(group=group) for sample in data.pair(row, tokenizer)]
        say(f"Held out{f' as {name}' if name else ''}: {data}")
        self._dropped, self.is_all_seen = sum(data.dropped.values()), not self._parts[""]
        options = data_config.model_dump(exclude={"path"}, exclude_defaults=True)
        self.setting = data.fingerprint, options, [one.group for one in self._parts[""]], config.loss

    def metrics(self, actor: WorkerGroup, loss: LossBase) -> dict[str, float]:
        found: dict[str, float] = {"data/rows": 0, "data/dropped": self._dropped}
        for prefix, samples in self._parts.items():
            if samples:
                own = _score(actor, loss, samples) | {"data/rows": len(samples) // 2}
                found |= {prefix + name: value for name, value in own.items()}
        return {f"{self.prefix}/{name}": value for name, value in found.items()}


class _Logprobs(PolicyOutput):
    def __init__(self, logprobs: Tensor) -> None:
        self._logprobs = logprobs

    @property
    def logprobs(self) -> Tensor:
        return self._logprobs

    def _refuse(self, ids: Tensor | None = None) -> NoReturn:
        raise InputError("Held-out pairs are scored from policy.logprobs alone, and this loss reads more.")

    entropy = logprobs_at = _refuse


def _score(actor: WorkerGroup, loss: LossBase, samples: Sequence[Sample]) -> dict[str, float]:
    if "ref_logprobs" in loss.requires:
        pairs = zip(samples, actor.compute_ref_logps(samples), strict=True)
        samples = [sample.replace(ref_logprobs=reference) for sample, reference in pairs]
    pairs = zip(samples, actor.compute_logps(samples), strict=True)
    logprobs = torch.cat([values[sample.trained] for sample, values in pairs]).requires_grad_()
    batch = LossBatch(
        samples,
        indices=range(len(samples)),
        device=logprobs.device,
        logprobs=lambda: logprobs,
        whole_groups=True,
        samples_per_token=len(samples) / len(logprobs),
    )
    # A sum checks what each term returns, applies the term's reduction, and puts the term's name before its metrics.
    summed = loss if isinstance(loss, WeightedSum) else 1.0 * loss
    output = summed.forward(_Logprobs(logprobs), batch)
    found = {"loss": output.values.sum().item() / len(logprobs if loss.reduction == "token_mean" else samples)}
    for name, metric in output.metrics.items():
        metric = metric if isinstance(metric, Metric) else Metric(metric)
        values = torch.as_tensor(metric.values).double()
        if metric.reduce == "sequence_mean" and values.shape == logprobs.shape:
            values = batch.per_sequence(batch.sequence_mean(values))
        if values.numel():
            own_name = name if summed is loss else name.partition("/")[2]
            found[own_name] = getattr(values, metric.reduce.removeprefix("sequence_"))().item()
    return found
