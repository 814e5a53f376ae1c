"""The run's own loss, with its metrics, on held-out pairs of a chosen and a rejected response."""

from collections.abc import Callable

from megatron_rl import Sample, WorkerGroup
from megatron_rl.losses import LossBase
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.data import PromptFile
from megatron_rl.trainer.sampler import Sampler


class HeldOutPairs:
    """Attributes:
    setting: What two evaluations must have in common for their losses to be comparable.
    """

    def __init__(
        self, name: str, config: RunConfig, training: PromptFile, sampler: Sampler, say: Callable[[str], None]
    ) -> None:
        self.prefix = f"eval/{name}" if name else "eval"
        data_config = config.eval_sets[name].data_config(config.data, pairs=True)
        data = PromptFile(data_config, with_pairs=True, reward=None, held_out=True)
        data.placeholders = sampler.family.placeholders
        self._parts: dict[str, list[Sample]] = {"": [], "seen/": []}
        for group, row in enumerate(data.rows):
            if data.pair_fits(row, sampler.tokenizer, config.token_budget, share=sampler.shares_prefixes):
                part = self._parts["seen/" if training.has_prompt(row) else ""]
                part += [sample.replace(group=group) for sample in data.pair(row, sampler.tokenizer)]
        say(f"Held out{f' as {name}' if name else ''}: {data}")
        self._dropped, self.is_all_seen = sum(data.dropped.values()), not self._parts[""]
        options = data_config.model_dump(exclude={"path"}, exclude_defaults=True)
        self.setting = data.fingerprint, options, [one.group for one in self._parts[""]], config.loss

    def metrics(self, actor: WorkerGroup, loss: LossBase) -> dict[str, float]:
        found: dict[str, float] = {"data/rows": 0, "data/dropped": self._dropped}
        for prefix, samples in self._parts.items():
            if samples:
                own = actor.evaluate(samples, loss) | {"data/rows": len(samples) // 2}
                found |= {prefix + name: value for name, value in own.items()}
        return {f"{self.prefix}/{name}": value for name, value in found.items()}
