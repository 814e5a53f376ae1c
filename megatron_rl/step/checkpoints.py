"""What a checkpoint holds, and where each part lives in a worker. Every method is a collective.

`check` refuses a checkpoint that is damaged or does not fit, and changes nothing. Only `load` writes to the worker.
"""

from pathlib import Path
from typing import Any, NamedTuple

from megatron_rl.backend.base import Backend
from megatron_rl.bridges.pieces import Slots
from megatron_rl.checkpoint.boxes import Box, boxes
from megatron_rl.checkpoint.identity import Identity
from megatron_rl.checkpoint.settings import check_settings, model_settings
from megatron_rl.checkpoint.snapshot import Opened, Snapshot, open_checkpoint, snapshot
from megatron_rl.model.adapter import Adapter
from megatron_rl.ranks import together
from megatron_rl.step.loss_parameters import LossParameters
from megatron_rl.step.reference import AdapterReference, CopiedReference


class Progress(NamedTuple):
    weight_version: int
    loss_calls: int


class Contents:
    """Build it while the model still has its starting weights."""

    def __init__(
        self,
        policy: Backend,
        adapter: Adapter | None,
        reference: AdapterReference | CopiedReference,
        loss_parameters: LossParameters,
    ) -> None:
        self._policy, self._slots, self._reference = policy, (adapter or policy).slots, reference
        self._loss_parameters = loss_parameters
        lora = (adapter.format, list(adapter.slots)) if adapter else None
        self._identity = Identity(policy.config, policy.family, policy.slots, lora)
        self._settings = model_settings(policy.family)

    def snapshot(self, progress: Progress, user_state: Any) -> Snapshot:
        identity, reference = self._identity.describe(), self._reference.own_slots()
        chunks, steps = self._chunks(reference)
        facts = {**progress._asdict(), "optimizer_steps": steps, "has_reference": reference is not None}
        common = {"user_state": user_state}
        if learned := self._loss_parameters.state():
            common["loss_parameters"] = learned
        return snapshot(chunks, facts | {"identity": identity, "settings": self._settings}, common)

    def check(self, path: Path) -> Opened:
        saved = open_checkpoint(path)
        self._identity.check(saved.facts["identity"], path)
        check_settings(saved.facts.get("settings", {}), self._settings, path)  # the first checkpoints have none
        chunks, _ = self._chunks(self._slots if saved.facts["has_reference"] else None)  # it has the weights' shapes
        with together():
            saved.reader.check(chunks)
        return saved

    def load(self, saved: Opened) -> Progress:
        if saved.facts["has_reference"]:
            self._reference.reset()  # makes room for it, with zeros in the padding
        else:
            self._reference.back_to_base()
        chunks, _ = self._chunks(self._reference.own_slots())
        with together():
            saved.reader.fill(chunks)
            self._policy.resume(saved.facts["optimizer_steps"])
        self._loss_parameters.load(saved.common.get("loss_parameters", {}))
        return Progress(*(saved.facts[name] for name in Progress._fields))

    def _chunks(self, reference: Slots | None) -> tuple[list[Box], int]:
        found, steps = self._policy.optimizer_chunks()  # first, since a new optimizer moves the weights
        for kind, slots in (("weights", self._slots), ("reference", reference or {})):
            for piece, places in slots.items():
                for slot in places:
                    found += boxes(kind, piece, slot.data.view(-1), 0)
        return found, steps
