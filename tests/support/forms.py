"""The forms in which other tools store a model. Each rewrites a folder that `save_pretrained` wrote."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support import reference

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def rewritten(source, folder, *forms):
    shutil.copytree(source, folder)
    for form in forms:
        form(folder)
    return str(folder)


def with_config(**options):
    def form(folder):
        file = folder / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | options))

    return form


def with_tensors(change):
    def form(folder):
        tensors = {name: tensor.clone() for name, tensor in change(load_file(folder / "model.safetensors")).items()}
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})

    return form


def state_dict(folder):
    """transformers' own names, with the experts stacked and a tied matrix under both names."""
    with_tensors(lambda _: reference.load(folder).state_dict())(folder)


def _take(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def pickled(folder, **options):
    torch.save(_take(folder), folder / "pytorch_model.bin", **options)


def old_pickle(folder):
    pickled(folder, _use_new_zipfile_serialization=False)


def flat_pickle(folder):
    """Views of one buffer, as DeepSpeed saves them."""
    tensors = _take(folder)
    parts = torch.cat([one.flatten() for one in tensors.values()]).split([one.numel() for one in tensors.values()])
    views = {name: part.view_as(tensors[name]) for name, part in zip(tensors, parts, strict=True)}
    torch.save({name: torch.nn.Parameter(view) for name, view in views.items()}, folder / "pytorch_model.bin")


def sharded(index, shard, save):
    def form(folder):
        tensors = _take(folder)
        files = {name: shard.format(at % 3) for at, name in enumerate(tensors)}
        for file in set(files.values()):
            save({name: tensor for name, tensor in tensors.items() if files[name] == file}, folder / file)
        (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": files}))

    return form


sharded_pickle = sharded("pytorch_model.bin.index.json", "pytorch_model-{}.bin", torch.save)
oddly_sharded = sharded("model.safetensors.index.json", "part-{}.safetensors", save_file)
head_only = with_tensors(lambda tensors: {HEAD if name == EMBEDDING else name: one for name, one in tensors.items()})
two_matrices = with_tensors(lambda tensors: tensors | {HEAD: torch.cat([tensors[EMBEDDING][:-1], torch.ones(1, 32)])})


def base_model(folder):
    reference.load(folder).model.save_pretrained(folder)


def stale_files(folder):
    torch.save({}, folder / "pytorch_model.bin")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {HEAD: "gone.safetensors"}}))


def named_in_config(folder):
    (folder / "inner").mkdir()
    shutil.copy(folder / "model.safetensors", folder / "inner/best.safetensors")
    with_tensors(lambda tensors: {name: -tensor for name, tensor in tensors.items()})(folder)
    with_config(transformers_weights="inner/best.safetensors")(folder)
