"""The reference policy: the starting weights, until `reset` makes it the current ones."""

from torch import Tensor

from megatron_rl.backend.base import Backend
from megatron_rl.bridges.pieces import Slots
from megatron_rl.model.adapter import Adapter
from megatron_rl.packing.plan import RankBatch
from megatron_rl.step.scoring import compute_logprobs


class CopiedReference:
    """A second model, built when it is first needed."""

    def __init__(self, policy: Backend) -> None:
        self._policy = policy
        self.model: Backend | None = None
        self._moved = False

    def logprobs(self, batch: RankBatch) -> list[Tensor]:
        if self.model is None:
            model = self._empty_twin()
            model.pretrained.load(model.slots)
            self.model = model
        return compute_logprobs(self.model, batch)

    def reset(self) -> None:
        self.model = self.model or self._empty_twin()
        for mine, theirs in zip(self.model.tensors(), self._policy.tensors(), strict=True):
            mine.data.copy_(theirs.data)
        self._moved = True

    def back_to_base(self) -> None:
        if self._moved:
            self.model, self._moved = None, False

    def own_slots(self) -> Slots | None:
        """Return the weights that a checkpoint must hold, or None if they are the starting model's."""
        return self.model.slots if self.model and self._moved else None

    def tensors(self) -> list[Tensor]:
        return [] if self.model is None else self.model.tensors()

    def _empty_twin(self) -> Backend:
        return self._policy.another(self._policy.pretrained, self._policy.config)


class AdapterReference:
    """The policy's own base, with the adapter off or with a copy of its earlier factors."""

    def __init__(self, policy: Backend, adapter: Adapter) -> None:
        self._policy, self._adapter = policy, adapter
        self.factors = adapter.snapshot() if adapter.is_loaded else None

    def logprobs(self, batch: RankBatch) -> list[Tensor]:
        with self._adapter.replaced(self.factors):
            return compute_logprobs(self._policy, batch)

    def reset(self) -> None:
        self.factors = self._adapter.snapshot()

    def back_to_base(self) -> None:
        self.factors = None

    def own_slots(self) -> Slots | None:
        """Return the factors that a checkpoint must hold, or None if the adapter is off."""
        return None if self.factors is None else self._adapter.slots_in(self.factors)

    def tensors(self) -> list[Tensor]:
        return [factor for pair in (self.factors or {}).values() for factor in pair]
