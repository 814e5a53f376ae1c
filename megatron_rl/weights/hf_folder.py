"""Write a stream of buckets as a folder that transformers loads, and an adapter as one that peft loads."""

import copy
import json
import math
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor

from megatron_rl.bridges.checkpoint import INDEX_FILE
from megatron_rl.bridges.companions import NAMED_TEMPLATES, companions
from megatron_rl.bridges.peft_folder import CONFIG_FILE, WEIGHTS_FILE
from megatron_rl.bridges.quantized import without_quantization
from megatron_rl.errors import InputError
from megatron_rl.ranks import broadcast, gather, together
from megatron_rl.weights.export_folder import exported, exporting, is_weights, record, writing
from megatron_rl.weights.hf_shards import SHARD_BYTES, Shards, name_shards, write_shards
from megatron_rl.weights.stop_tokens import add_stop_tokens

# Each writer receives the whole model, and the copies to the host take turns, so more would only add traffic.
_WRITERS = 8
ADAPTER_FOLDER = "adapter"
# The files that transformers or peft would find, by their whole names. A `model_best.safetensors` is none of them.
_MODEL = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_ADAPTER = re.compile(r"adapter_config\.json|adapter_model\.(safetensors|bin)")
_TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json"
    r"|chat_template\.jinja|(merges|vocab)\.txt|(tokenizer|tiktoken)\.model(\.v\w+)?"
)


class SavedAdapter(NamedTuple):
    """An adapter's factors under peft's names, its `LoraConfig`, and the path or hub name of the model under it."""

    factors: dict[str, Tensor]
    config: Any
    base: str


def write_hf_folder(
    folder: Path,
    stream: Callable[[], AbstractContextManager[Iterable[Mapping[str, Tensor]]]],
    *,
    source: Path,
    changes: dict[str, Any],
    adapter: SavedAdapter | None = None,
    stops: Sequence[int] = (),
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Write the weights, with the companions of `source`, its config with `changes`, and `stops` as more stop tokens.

    A collective, which fails on all ranks or none. The folder is the one that rank 0 sees, and only ranks that see it
    too help with the weights. The `adapter` that was merged into them goes in a subfolder. Beside them, transformers
    would apply it again.

    Args:
        stream: Opens the buckets. Every rank calls it, and only the writers iterate.
    """
    rank, staging = dist.get_rank(), folder
    with ExitStack() as publish:
        with together(), writing(folder, "model"):
            if rank == 0:
                staging = publish.enter_context(exporting(folder, "model", partial(_other_model, folder, source)))
                _write_all_but_weights(staging, source, changes, adapter, stops)
        staging = folder / broadcast(staging.name)
        writers, shards = _choose_writers(staging), Shards()
        with together(), writing(folder, "model"), stream() as buckets:
            if rank in writers:
                shards = write_shards(staging, buckets, shard_bytes, writers.index(rank), len(writers))
        # Otherwise the index would name tensors that no file holds.
        cuts = gather(zlib.crc32(json.dumps(shards).encode()))
        if any(cuts[writer] != cuts[0] for writer in writers):
            raise InputError("The family's as_saved must yield the same tensors in the same order on every rank.")
        with together(), publish.pop_all():
            if rank == 0:
                name_shards(staging, shards)


def _choose_writers(staging: Path) -> list[int]:
    """Rank 0, and others evenly apart, so that they are on different nodes."""
    able = [rank for rank, sees in enumerate(gather(os.path.isdir(staging))) if sees or rank == 0]
    return able[:: math.ceil(len(able) / _WRITERS)]


def _write_all_but_weights(
    staging: Path, source: Path, changes: dict[str, Any], adapter: SavedAdapter | None, stops: Sequence[int]
) -> None:
    config = json.loads((source / "config.json").read_text(encoding="utf-8"))
    config.pop("torch_dtype", None)  # the older name of "dtype"
    config.pop("auto_map", None)  # it names code that is not copied; transformers has the family built in
    config.pop("transformers_weights", None)  # it names the source's weight file
    config.pop("num_labels", None)  # it would override a critic's one label
    config = without_quantization(config | changes)  # the weights are saved as they were trained
    (staging / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    for file in companions(source):
        (copied := staging / file.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copied)
    add_stop_tokens(staging, stops)
    if adapter is not None:
        _write_adapter(staging / ADAPTER_FOLDER, adapter)
        record(staging / ADAPTER_FOLDER, "adapter")


def write_adapter_folder(folder: Path, adapter: SavedAdapter) -> None:
    with exporting(folder, "adapter", lambda earlier: _named(folder, _ADAPTER)) as staging:
        if folder / ADAPTER_FOLDER / CONFIG_FILE in exported(folder, "model"):
            raise InputError(
                f"{folder} holds a merged model, to which transformers would apply the adapter a second time. "
                f"That model's adapter is in {folder / ADAPTER_FOLDER}. Save elsewhere."
            )
        _write_adapter(staging, adapter)


def _write_adapter(folder: Path, adapter: SavedAdapter) -> None:
    config = copy.copy(adapter.config)
    config.base_model_name_or_path = adapter.base
    config.save_pretrained(str(folder))
    save_file(adapter.factors, folder / WEIGHTS_FILE, metadata={"format": "pt"})


def _other_model(folder: Path, source: Path, earlier: set[Path]) -> set[Path]:
    """Return what transformers would load in place of the new weights, or with them."""
    weights = _named(folder, _MODEL)
    if folder / INDEX_FILE in weights - earlier:
        weights |= _indexed(folder)
    # Two tokenizers would be read as one. For example, a chat_template.jinja overrides the template in a config.
    if any(map(is_weights, weights - earlier)) or _named(source, _TOKENIZER):
        weights |= _named(folder, _TOKENIZER) | set(folder.glob(NAMED_TEMPLATES))
    return weights | _named(folder, _ADAPTER)


def _indexed(folder: Path) -> set[Path]:
    """Another writer's shards may have any names."""
    try:
        names = set(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values())
    except (ValueError, LookupError, TypeError, AttributeError):  # then it leads to none
        return set()
    return {file for file in folder.iterdir() if file.name in names}


def _named(folder: Path, pattern: re.Pattern[str]) -> set[Path]:
    return {file for file in folder.iterdir() if pattern.fullmatch(file.name)}
