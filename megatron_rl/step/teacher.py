"""A teacher in the student's process and layout. What it says is keyed by sample and response token, never by order."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from megatron_rl.backend.base import Backend
from megatron_rl.backend.offload import HostStore
from megatron_rl.bridges.checkpoint import HFCheckpoint
from megatron_rl.bridges.pretrained import Pretrained, read_teacher_rows
from megatron_rl.bridges.registry import read_family
from megatron_rl.bridges.tokenizer import check_tokenizers
from megatron_rl.bridges.worker_options import teacher_config
from megatron_rl.errors import InputError
from megatron_rl.kernels.divergence import top_ids
from megatron_rl.kernels.head import Head
from megatron_rl.model.adapter import Adapter
from megatron_rl.model.attention.recurrent import check_recurrent_kernels
from megatron_rl.model.head import TrainedRows
from megatron_rl.packing.plan import RankBatch
from megatron_rl.packing.validate import check_positions, check_token_ids
from megatron_rl.ranks import ParallelInfo, together
from megatron_rl.sample import TopK
from megatron_rl.step.family_check import check_family
from megatron_rl.step.policy import Lessons
from megatron_rl.step.scoring import compute_logprobs, score, unmask


def _check_lengths(model: Backend, batch: RankBatch) -> None:
    if model.longest_sample < math.inf:
        with together():
            check_positions(zip(batch.places, batch.for_teacher(), strict=True), model.longest_sample, "teacher")


class Teacher:
    """The student's own current weights, without gradient.

    Attributes:
        vocab_size: The ids over which teacher and student are compared.
    """

    def __init__(self, student: Backend) -> None:
        self._student = student
        self.width, self.vocab_size = student.family.head_width, student.family.hf.vocab_size

    @contextmanager
    def _model(self, batch: RankBatch) -> Iterator[Backend]:
        _check_lengths(self._student, batch)
        yield self._student

    def _head(self, student: Head) -> Head:
        """Return the teacher's output layer, cut as the student's is."""
        return student

    def tensors(self) -> list[Tensor]:
        """Return what the teacher holds beyond the student's own weights."""
        return []

    def logprobs(self, batch: RankBatch) -> list[Tensor]:
        with self._model(batch) as model:
            return compute_logprobs(model, batch.for_teacher())

    def hidden_states(self, batch: RankBatch) -> list[Tensor]:
        return unmask(batch, self._trained_hidden(batch), self.width, dtype=self._student.pretrained.dtype)

    def top_k(self, batch: RankBatch, k: int, temperature: float) -> list[TopK]:
        if not 1 <= k <= self.vocab_size or not 0 < temperature < math.inf:
            raise InputError(f"k={k} must be from 1 to {self.vocab_size}, and temperature={temperature} positive.")

        def read(rows: TrainedRows, own: Head) -> Tensor:
            head = replace(self._head(own), temperature=temperature)
            ids = top_ids(head, rows.hidden, k)
            return rows.join(torch.stack([ids.float(), head.logprobs(rows.hidden, ids)], 1))  # ids are exact to 2^24

        with self._model(batch) as model:
            found = unmask(batch, score(model, batch.for_teacher(), read), 2, k)
        return [TopK(ids=both[:, 0].long(), logprobs=both[:, 1], temperature=temperature) for both in found]

    def lessons(self, batch: RankBatch) -> Lessons:
        if batch.summary.teacher_data is None:
            hidden = self._trained_hidden(batch)
        else:
            hidden = {at: batch[at].teacher_hidden[batch[at].trained] for mine in batch.micro_batches for at in mine}
            with together():
                for at, states in hidden.items():
                    if (width := states.shape[1]) != self.width:
                        raise InputError(
                            f"samples[{batch.places[at]}].teacher_hidden is {width} wide, not {self.width}."
                        )
        return Lessons(batch, self._head, hidden)

    def _trained_hidden(self, batch: RankBatch) -> dict[int, Tensor]:
        with self._model(batch) as model:
            return score(model, batch.for_teacher(), lambda rows, _: rows.join(rows.hidden))


class BaseTeacher(Teacher):
    """The student with its adapter off."""

    def __init__(self, student: Backend, adapter: Adapter) -> None:
        super().__init__(student)
        self._adapter = adapter

    @contextmanager
    def _model(self, batch: RankBatch) -> Iterator[Backend]:
        _check_lengths(self._student, batch)
        with self._adapter.replaced(None):
            yield self._student

    def _head(self, student: Head) -> Head:
        return replace(student, lora=None)


class LoadedTeacher(Teacher):
    """Another checkpoint. Building one is a collective, and compares the tokenizers before it reads any weight."""

    def __init__(self, student: Backend, info: ParallelInfo, path: str, offload: bool, head_only: bool) -> None:
        super().__init__(student)
        config, ours = student.config, student.pretrained.checkpoint
        with together():
            family, tokens = read_family(path, backend=config.backend), check_tokenizers(ours.folder, path)
            if not head_only:
                config = teacher_config(config, family)
                if config.backend == "megatron":
                    check_recurrent_kernels(family, student.device)
            checkpoint = HFCheckpoint(path)
            ours.inputs.add(checkpoint.folder, "this worker's teacher", checkpoint.files)
        self.width, self._own_vocab_size = family.head_width, family.hf.vocab_size
        if self._own_vocab_size != self.vocab_size:  # one or both are padded, and padding is not compared
            self.vocab_size = min(self._own_vocab_size, self.vocab_size, tokens or self.vocab_size)

        # Read again by the student's ranges of ids, which differ from the teacher's own if their padding does.
        self._weights: dict[str, Tensor] = {}
        with together():
            if student.output_rows:
                rows = read_teacher_rows(family, checkpoint, student.output_rows)
                self._weights = {
                    kind: one.to(student.device.place, student.pretrained.dtype) for kind, one in rows.items()
                }
        scale, self._cap = student.logit_transform(family)
        if "bias" in self._weights:  # the hidden states carry the scale for the weight
            self._weights["bias"] = self._weights["bias"] * scale

        self._loaded: Backend | None = None
        self._host = HostStore(student.device)
        if not head_only:
            check_family(family, config, student.another, info)
            self._loaded = model = student.another(Pretrained(family, checkpoint, config), config)
            model.pretrained.load(model.slots)
            with together():
                self._host.park(model.tensors() if offload else ())

    @contextmanager
    def _model(self, batch: RankBatch) -> Iterator[Backend]:
        if (model := self._loaded) is None:
            raise InputError("The teacher was loaded with head_only=True, so every sample must carry teacher_hidden.")
        if self._own_vocab_size < self._student.family.hf.vocab_size:
            with together():
                for index, sample in zip(batch.places, batch.for_teacher(), strict=True):
                    for name in ("prompt", "response"):
                        where = f"For the teacher, samples[{index}].{name}"
                        check_token_ids(where, getattr(sample, name), self._own_vocab_size)
        _check_lengths(model, batch)
        with self._host.borrowed():
            yield model

    def _head(self, student: Head) -> Head:
        weight, bias = self._weights["weight"], self._weights.get("bias")
        return replace(student, weight=weight, bias=bias, cap=self._cap, lora=None, vocab_size=self.vocab_size)

    def tensors(self) -> list[Tensor]:
        return [*self._weights.values(), *([] if self._loaded is None else self._loaded.tensors())]
