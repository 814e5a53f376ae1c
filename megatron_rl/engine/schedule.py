"""Run one DP rank's micro-batches through Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import repeat
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from megatron_rl import lockstep
from megatron_rl.engine.model import Model
from megatron_rl.engine.routing import Routing
from megatron_rl.engine.rows import TrainedRows
from megatron_rl.engine.topology import megatron_scope
from megatron_rl.packing.plan import Shard


def run_schedule(
    model: Model,
    shard: Shard,
    finish: Callable[[list[int], TrainedRows], Tensor | None],
    *,
    wrapped: Sequence[torch.nn.Module] | None = None,
    routing: Routing | None = None,
) -> None:
    """On the last stage, call `finish(members, rows)` for each micro-batch.

    With `wrapped`, the chunks in DDP, this also runs the backward pass of the scalar that `finish` returns, unscaled.
    Without `routing`, the routers choose for themselves whatever the samples carry.
    """
    if not shard.micro_batches:
        return
    parallel = model.config.parallel
    packs = [
        model.pack([shard[at] for at in members], read_all=shard.summary.read_all) for members in shard.micro_batches
    ]

    def forward_step(iterator: Iterator[tuple[int, int]], chunk: torch.nn.Module) -> tuple[Tensor, Any]:
        stage, number = next(iterator)
        members, pack = shard.micro_batches[number], packs[number]

        def loss_step(hidden: Tensor) -> tuple[Tensor, Tensor, None]:
            loss = finish(members, TrainedRows(model, pack, hidden))
            # Of Megatron's conventions, only a three-value return with per-token loss is left unscaled.
            return hidden.new_zeros(()) if loss is None else loss, torch.tensor(0, dtype=torch.int), None

        with routing.forward(stage, number, pack) if routing else nullcontext():
            return chunk(*model.inputs(pack)), loss_step

    with (
        lockstep.watched(sends=True) if parallel.pp > 1 or model.kernels.ring else nullcontext(),
        megatron_scope(model.device),
        torch.set_grad_enabled(wrapped is not None),
        routing.installed() if routing else nullcontext(),
    ):
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[zip(repeat(stage), range(len(packs))) for stage in range(len(model.chunks))],
            model=list(wrapped or model.chunks),
            num_microbatches=len(packs),
            seq_length=parallel.tp * parallel.cp,  # unused: the stages send each micro-batch's shape ahead of it
            micro_batch_size=1,
            forward_only=wrapped is None,
        )
