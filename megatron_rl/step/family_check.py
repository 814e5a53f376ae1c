"""Refuse a user's model family if it does not compute what transformers does for the model's config.json."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from megatron_rl.backend.base import Backend
from megatron_rl.bridges.auto_family import AutoFamily
from megatron_rl.bridges.checkpoint import HFCheckpoint
from megatron_rl.bridges.family import Family
from megatron_rl.bridges.pretrained import Pretrained
from megatron_rl.bridges.registry import SHIPPED
from megatron_rl.bridges.shrunken import VOCAB_SIZE, save_and_score, shrink
from megatron_rl.config import ModelConfig, WorkerConfig
from megatron_rl.errors import InputError
from megatron_rl.packing.plan import ModelCosts, plan
from megatron_rl.ranks import ParallelInfo, gather, on_first_rank, together
from megatron_rl.sample import Sample
from megatron_rl.step.scoring import compute_logprobs

# For the median token, so that a router's near tie does not count. On a GPU the user may have allowed TF32.
_TOLERANCES = {"cpu": 1e-3, "cuda": 1e-2}


def check_family(
    family: Family, config: WorkerConfig, build: Callable[[Pretrained, WorkerConfig], Backend], info: ParallelInfo
) -> None:
    """Compare the log-probs of a shrunken model, in fp32 and in the worker's layout. A collective."""
    if type(family) in (*SHIPPED, AutoFamily):
        return
    small, files, tokens, wanted = on_first_rank(lambda: _reference(family, config))
    with tempfile.TemporaryDirectory() as folder:
        with together():
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            checkpoint = HFCheckpoint(folder)
        plain = WorkerConfig(model=ModelConfig(path=folder, dtype="float32"), parallel=config.parallel)
        model = build(Pretrained(type(family)(small), checkpoint, plain), plain)
        model.pretrained.load(model.slots)
    samples = [Sample(prompt=row[:1], response=row[1:]) for row in tokens]
    batch = plan(samples, None, plain, ModelCosts(VOCAB_SIZE, 0, 0, None, model.shares_prefixes))[info.dp_rank]
    found = zip(batch.indices, compute_logprobs(model, batch), strict=True)
    mine = [ours - wanted[index] for index, ours in found] if model.output_rows else []
    error = float(torch.cat([one for theirs in gather(mine) for one in theirs]).abs().median())
    if not error <= _TOLERANCES[model.device.place.type]:
        raise InputError(
            f"The family {type(family).__name__} does not compute what transformers does: on a shrunken model with "
            f"this config.json, the log-probs differ by {error:.2g}. {_suspects(family)}"
            "Implement what is missing in the family's multipliers or megatron_options, or limit it in supported()."
        )


def _reference(family: Family, config: WorkerConfig) -> tuple[object, dict[str, bytes], Tensor, Tensor]:
    """The files travel as bytes, since the ranks may share no folder that they can write to."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            small = shrink(family, config.parallel)
            tokens, logprobs = save_and_score(small, Path(folder))
        except Exception as error:
            raise InputError(
                f"The family {type(family).__name__} cannot be compared with transformers, which fails on a shrunken "
                f"{family.model_type} model: {error!r}. An option that is listed in supported() is not shrunk."
            ) from error
        files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
    return small.whole_config, files, tokens, logprobs


def _suspects(family: Family) -> str:
    from transformers import LlamaConfig

    known = {*LlamaConfig().to_dict(), *family.supported()}
    names = [name for name, value in family.options.items() if name not in known and value is not None]
    return f"Its options that Llama lacks are: {', '.join(sorted(names))}. " if names else ""
