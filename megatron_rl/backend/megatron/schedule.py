"""Run one DP rank's micro-batches through Megatron's pipeline schedule."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import repeat
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from megatron_rl import lockstep
from megatron_rl.model.head import OnOutput
from megatron_rl.model.model import Model
from megatron_rl.model.routing import Routing
from megatron_rl.packing.plan import RankBatch


def run_schedule(
    model: Model,
    batch: RankBatch,
    on_output: OnOutput,
    *,
    wrapped: Sequence[torch.nn.Module] | None = None,
    routing: Routing | None = None,
) -> None:
    """On the last stage, call the head with `on_output` for each micro-batch.

    With `wrapped`, the chunks in DDP, this also runs the backward pass of the scalar that it returns, unscaled.
    Without `routing`, the routers choose for themselves whatever the samples carry.
    """
    if not batch.micro_batches:
        return
    parallel = model.config.parallel
    packs = [
        model.pack([batch[at] for at in members], read_all=batch.summary.read_all) for members in batch.micro_batches
    ]

    def forward_step(iterator: Iterator[tuple[int, int]], chunk: torch.nn.Module) -> tuple[Tensor, Any]:
        stage, number = next(iterator)
        members, pack = batch.micro_batches[number], packs[number]

        def loss_step(hidden: Tensor) -> tuple[Tensor, Tensor, None]:
            # Of Megatron's conventions, only a three-value return with per-token loss is left unscaled.
            return model.run_head(members, pack, hidden, on_output), torch.tensor(0, dtype=torch.int), None

        with routing.forward(stage, number, pack) if routing else nullcontext():
            return chunk(*model.inputs(pack)), loss_step

    with (
        lockstep.watched(sends=True) if parallel.pp > 1 or model.layer_options.ring else nullcontext(),
        model.scope(),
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
