"""What a checkpoint holds, and where each part lives in a worker. Every method is a collective.

`check` refuses a checkpoint that is damaged or does not fit, and changes nothing. Only `load` writes to the worker.
"""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megatron_rl.backend.megatron.optimizer import Optimizer, moment_names
from megatron_rl.bridges.pieces import Piece, Slot
from megatron_rl.checkpoint.boxes import Box, boxes
from megatron_rl.checkpoint.folder import FACTS, reading, verify_folder, write_folder
from megatron_rl.checkpoint.identity import Identity
from megatron_rl.checkpoint.settings import check_settings, model_settings
from megatron_rl.checkpoint.torch_dist import TensorReader, read_user_state, small_files, write_tensors
from megatron_rl.model.lora import LoraAdapter
from megatron_rl.model.model import Model
from megatron_rl.ranks import together
from megatron_rl.step.reference import AdapterReference, CopiedReference


class Progress(NamedTuple):
    weight_version: int
    loss_calls: int


class Checked(NamedTuple):
    facts: dict[str, Any]
    reader: TensorReader
    user_state: Any


class Contents:
    """Build it while the model still has its starting weights."""

    def __init__(
        self, model: Model, adapter: LoraAdapter | None, reference: AdapterReference | CopiedReference
    ) -> None:
        self._slots, self._reference = (adapter or model).slots, reference
        self._identity, self._settings = Identity(model, adapter), model_settings(model.family)
        self._vocab_size, self._moments = model.family.hf.vocab_size, moment_names(model.config.optimizer)

    def save(self, path: Path, optimizer: Optimizer, progress: Progress, user_state: Any) -> None:
        facts = {
            **progress._asdict(),
            "optimizer_steps": optimizer.steps_done,
            "has_reference": self._reference.own_slots() is not None,
            "identity": self._identity.describe(),
            "settings": self._settings,
        }
        with together():
            files = small_files(user_state) if dist.get_rank() == 0 else {}
            everything = self._boxes(optimizer, self._reference.own_slots())
        files[FACTS] = json.dumps(facts, indent=1).encode()
        write_folder(path.resolve(), files, lambda folder: write_tensors(folder, everything))

    def check(self, path: Path, optimizer: Optimizer) -> Checked:
        verify_folder(path)
        with together(), reading(path):
            saved = Checked(json.loads((path / FACTS).read_bytes()), TensorReader(path), read_user_state(path))
        self._identity.check(saved.facts["identity"], path)
        check_settings(saved.facts.get("settings", {}), self._settings, path)  # the first checkpoints have none
        with together():  # a reference has the shapes of the weights
            saved.reader.check(self._boxes(optimizer, self._slots if saved.facts["has_reference"] else None))
        return saved

    def load(self, saved: Checked, optimizer: Optimizer) -> Progress:
        if saved.facts["has_reference"]:
            self._reference.reset()  # makes room for it, with zeros in the padding
        else:
            self._reference.back_to_base()
        with together():
            saved.reader.fill(self._boxes(optimizer, self._reference.own_slots()))
            optimizer.resume(saved.facts["optimizer_steps"])
        return Progress(*(saved.facts[name] for name in Progress._fields))

    def _boxes(self, optimizer: Optimizer, reference: Mapping[Piece, list[Slot]] | None) -> list[Box]:
        found = list(self._optimizer_boxes(optimizer))
        for kind, slots in (("weights", self._slots), ("reference", reference or {})):
            for piece, places in slots.items():
                for slot in places:
                    found += boxes(kind, piece, slot.data.view(-1), 0, self._vocab_size)
        return found

    def _optimizer_boxes(self, optimizer: Optimizer) -> Iterator[Box]:
        shards = {shard.parameter: shard for shard in optimizer.shards()}
        for piece, places in self._slots.items():
            for slot in places:
                if shard := shards.get(slot.owner):
                    start = shard.start - (slot.row or 0) * math.prod(piece.shape)
                    for kind in self._moments:
                        yield from boxes(kind, piece, shard.state[kind], start, self._vocab_size)
                    if piece.dtype != torch.float32:
                        yield from boxes("master", piece, shard.master, start, self._vocab_size)
