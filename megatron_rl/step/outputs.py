"""A model's weights on their way out: whole, with any adapter merged into a copy, or as the adapter alone."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.backend.base import Backend
from megatron_rl.bridges.pieces import Piece, Slots
from megatron_rl.errors import InputError
from megatron_rl.kernels.head import Head
from megatron_rl.model.adapter import Adapter
from megatron_rl.model.head import TrainedRows
from megatron_rl.packing.plan import ModelCosts, plan
from megatron_rl.ranks import ParallelInfo, broadcast, gather, on_first_rank, together
from megatron_rl.sample import Sample
from megatron_rl.step.scoring import score
from megatron_rl.weights.connections import Connections, History
from megatron_rl.weights.export import BUCKET_BYTES, Exporter
from megatron_rl.weights.hf_folder import ADAPTER_FOLDER, SavedAdapter, write_adapter_folder, write_hf_folder
from megatron_rl.weights.sender import Report, WeightSender
from megatron_rl.weights.source import Lora, Scorer, ShardedSource


def _values(slots: Slots, piece: Piece) -> Tensor:
    return slots[piece][0].data.to(piece.dtype)


class Outputs:
    """Every method but `close` is a collective."""

    def __init__(self, model: Backend, adapter: Adapter | None, version: Callable[[], int]) -> None:
        self._model, self._adapter, self._version = model, adapter, version
        self._source: ShardedSource | None = None
        self._connections = Connections(model.device.place, History())

    @cached_property
    def _whole(self) -> Exporter:
        model = self._model
        read = self._adapter.merged if self._adapter else partial(_values, model.slots)
        return Exporter(model.slots, read, model.pretrained.converter, model.device.place)

    @cached_property
    def _factors(self) -> Exporter:
        if (adapter := self._adapter) is None:
            raise InputError("There is no adapter to export: the worker's config has no lora.")
        slots = adapter.slots
        return Exporter(slots, partial(_values, slots), adapter.format, self._model.device.place)

    def stream(self, bucket_bytes: int, adapter_only: bool = False) -> Generator[dict[str, Tensor], None, None]:
        if bucket_bytes < 1:
            raise InputError(f"bucket_bytes={bucket_bytes} must be positive.")
        return (self._factors if adapter_only else self._whole).stream(bucket_bytes, self._version)

    def save_hf(self, folder: Path, stop_token_ids: Sequence[int]) -> None:
        model, stops = self._model, self._token_ids(stop_token_ids)
        self._refuse_inputs(folder, *[folder / ADAPTER_FOLDER] * (self._adapter is not None))
        adapter = None if self._adapter is None else self._gather_adapter()
        source, changes = model.pretrained.checkpoint.folder, on_first_rank(model.pretrained.hf_config_changes)
        write_hf_folder(folder, self._as_saved, source=source, changes=changes, adapter=adapter, stops=stops)

    @contextmanager
    def _as_saved(self) -> Iterator[Iterable[Mapping[str, Tensor]]]:
        with closing(self.stream(BUCKET_BYTES)) as buckets:
            yield chain(self._model.family.as_saved(buckets), self._model.pretrained.untrained_tensors())

    def save_adapter(self, folder: Path) -> None:
        self._refuse_inputs(folder)
        adapter = self._gather_adapter()
        on_first_rank(lambda: write_adapter_folder(folder, adapter))

    def _token_ids(self, given: Sequence[int]) -> list[int]:
        size = self._model.family.hf.vocab_size
        if not (isinstance(given, Collection) and all(isinstance(one, Integral) and 0 <= one < size for one in given)):
            raise InputError(f"stop_token_ids={given!r} must be a list of integers from 0 to {size - 1}.")
        return list(map(int, given))

    def _refuse_inputs(self, *targets: Path) -> None:
        with together():
            for target in targets:
                self._model.pretrained.checkpoint.inputs.refuse(target)

    def _gather_factors(self) -> dict[str, Tensor]:
        """Only rank 0 gets them."""
        with together(), closing(self.stream(BUCKET_BYTES, adapter_only=True)) as buckets:
            mine = buckets if dist.get_rank() == 0 else ()
            return {name: factor.cpu() for bucket in mine for name, factor in bucket.items()}

    def _gather_adapter(self) -> SavedAdapter:
        factors, adapter = self._gather_factors(), cast(Adapter, self._adapter)
        return SavedAdapter(
            factors | adapter.rounded_base, adapter.format.peft.config, self._model.pretrained.checkpoint.name
        )

    def send(self, sender: WeightSender, version: int, ranks: Sequence[ParallelInfo], costs: ModelCosts) -> Report:
        """Run rank 0's sender."""
        model, config = self._model, self._model.config
        if config.model.head == "value":
            raise InputError("A critic's weights cannot be served: update_weights needs model.head='lm'.")
        if self._source is None:
            lora = Lora(self._adapter.format.peft, self._gather_factors) if self._adapter else None
            logprobs = partial(self._score, ranks[dist.get_rank()].dp_rank, costs)
            scorer = Scorer(logprobs, config.packing.max_tokens, config.model.dtype)
            self._source = ShardedSource(self._whole, model.pretrained.converter, ranks, lora, scorer)
        return broadcast(sender).send(self._source, self._connections, version)

    def _score(self, dp_rank: int, costs: ModelCosts, tokens: list[int]) -> Tensor:
        """Return the log-probs of all tokens but the first, at temperature 1, as a server scores a prompt."""

        def read(rows: TrainedRows, head: Head) -> Tensor:
            head, ids = replace(head, temperature=1.0), rows.own(torch.tensor(tokens[1:]))
            return rows.join(head.scores(rows.hidden, ids[:, None])[0][:, 0])

        batches = plan([Sample(prompt=tokens[:1], response=tokens[1:])], None, self._model.config, costs)
        found = score(self._model, batches[dp_rank], read)
        return next(theirs[0] for theirs in gather(found) if theirs)

    def close(self) -> None:
        self._connections.close()
