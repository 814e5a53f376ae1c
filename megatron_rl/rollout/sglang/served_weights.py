"""Refuse a teacher whose checkpoint SGLang reads otherwise than transformers does.

SGLang skips a tensor whose name it does not know, and serves whatever its memory held in that place. An update repairs
that for a rollout server, but a teacher gets none.
"""

import logging
import os
from collections.abc import Collection
from pathlib import Path

import torch

from megatron_rl.bridges.checkpoint import ADAPTER_CONFIG, INDEX_FILE, is_hub_name, read_json, weight_files
from megatron_rl.bridges.reader import CheckpointReader
from megatron_rl.bridges.served_names import first_missing
from megatron_rl.errors import InputError
from megatron_rl.rollout.sglang.served_model import ServedModel
from megatron_rl.rollout.sglang.server import Server

_LOG = logging.getLogger(__name__)


def check_served_weights(servers: list[Server], model: ServedModel, *, is_given: bool) -> None:
    """`is_given` says that the user named the model. Otherwise its path is only that of the servers' tokenizer."""
    if model.form is None:  # the names that SGLang takes for another family are not known
        return
    # A version that is a number comes from an update, which has replaced what the server loaded.
    paths = {server.facts["model_path"] or "": server for server in servers if not server.weight_version().isdigit()}
    for path, server in paths.items():
        if is_given and not os.path.isdir(path) and not is_hub_name(path):  # a folder of another machine
            path = model.path
        try:
            fault = _folder_fault(Path(path), model) if os.path.isdir(path) else _skipped(_hub_names(path), model)
        except InputError as error:
            _LOG.warning("Whether %s has loaded all of its weights is unknown. %s", server.url, error)
            continue
        if fault:
            raise InputError(
                f"{server.url} does not hold the model that transformers loads from {path}: {fault}. "
                "Load that model in a worker, and serve the folder that its save_hf writes."
            )


def _hub_names(name: str) -> Collection[str]:
    """Only the files' headers are downloaded."""
    from huggingface_hub import get_safetensors_metadata

    if not is_hub_name(name):
        raise InputError(f"This machine cannot read {name!r}. Pass model=... to say where a copy is.")
    try:
        return get_safetensors_metadata(name).weight_map
    except Exception as error:
        raise InputError(f"{name!r} is not a folder, and the hub did not list its tensors: {error}") from error


def _skipped(names: Collection[str], model: ServedModel) -> str | None:
    missing = first_missing(model.shapes, names, may_stack=model.model_type in ("qwen3_5_moe", "qwen3_5_moe_text"))
    return missing and f"SGLang takes {missing} under no other name, and the checkpoint lacks it"


def _folder_fault(folder: Path, model: ServedModel) -> str | None:
    if (folder / ADAPTER_CONFIG).is_file():
        return "SGLang does not apply the adapter beside its weights"
    files = weight_files(str(folder), folder)
    indexed = read_json(folder / INDEX_FILE).get("weight_map", {}) if (folder / INDEX_FILE).is_file() else {}
    theirs = {folder / name for name in indexed.values()} or set(folder.glob("*.safetensors"))
    for other in sorted(theirs.difference(files)):
        if CheckpointReader([other]).tensors().keys() & model.shapes.keys():
            return f"SGLang reads other weights, from {other.name}"
    tensors = CheckpointReader(files).tensors()
    assert model.form is not None
    tied = model.form.embedding_weight, model.form.output_layer
    if model.config.tie_word_embeddings and tensors.keys() >= set(tied):
        embedding, output = (tensors[name].contiguous() for name in tied)
        if not torch.equal(embedding, output.to(embedding.dtype)):
            return "SGLang ties the embedding and the output layer, which differ"
    return _skipped(tensors, model)
