"""An export deletes only an earlier export's files, and never writes over what the worker reads."""

import itertools
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file

from megatron_rl import InputError, MegatronWorker
from megatron_rl.losses import GRPOLoss
from megatron_rl.weights.hf_folder import SavedAdapter, write_adapter_folder
from tests.support import reference
from tests.support.exports import write_alone
from tests.support.models import make_samples
from tests.support.runs import save_tokenizer
from tests.support.workers import config, weights

LORA = {"r": 2, "target_modules": ["q_proj"]}
UNRELATED = ("model_best.safetensors", "model-ema.safetensors", "tokenizer_notes.txt", "README.md", ".partial-x/a")


def contents(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files if "megatron-rl" not in str(file)}


def adapter(value):
    return SavedAdapter({"factor": torch.full((2,), value)}, LoraConfig(r=2), "base")


@pytest.fixture
def export(tiny):
    def write(folder, value, shards=1, **options):
        tensors = {f"w{n}": torch.full((4,), value) for n in range(shards)}
        write_alone(folder, [tensors], source=Path(tiny("llama")), changes={}, shard_bytes=16, **options)
        return contents(folder)

    return write


def test_an_earlier_export_is_replaced_whole_and_unrelated_files_stay(export, tmp_path):
    folder, theirs = tmp_path / "out", dict.fromkeys(UNRELATED, b"a week of training")
    for name, content in theirs.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    shapes = [{}, {}, {"shards": 3}, {"shards": 3, "adapter": adapter(1.0)}, {"adapter": adapter(2.0)}, {"shards": 2}]
    for step, shape in enumerate(shapes):
        assert export(folder, float(step), **shape) == export(tmp_path / str(step), float(step), **shape) | theirs
    assert [path.name for path in folder.iterdir() if path.is_dir()] == [".partial-x"]


@pytest.mark.parametrize("layout", ["one file", "shards", "named shards", "pickle", "over our export"])
def test_another_model_moves_aside_whole(export, tiny, tmp_path, layout):
    folder = tmp_path / "out"
    if layout == "over our export":
        export(folder, 0.0)
    reference.load(tiny("qwen3")).save_pretrained(folder, max_shard_size="50KB" if "shards" in layout else "1GB")
    save_tokenizer(folder)
    if layout == "pickle":
        (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    if layout == "named shards":
        index = folder / "model.safetensors.index.json"
        index.write_text(index.read_text().replace("model-0", "part-0"))
        for shard in folder.glob("model-0*"):
            shard.rename(shard.with_name(shard.name.replace("model", "part")))
    theirs = {f"earlier-1/{name}": content for name, content in contents(folder).items()}
    for value in (1.0, 2.0):
        assert export(folder, value) == export(tmp_path / str(value), value) | theirs


def test_a_file_that_the_user_edited_is_kept(export, tmp_path):
    export(tmp_path / "out", 1.0)
    (tmp_path / "out" / "generation_config.json").write_bytes(b"{}")
    wanted = export(tmp_path / "new", 2.0) | {"earlier-1/generation_config.json": b"{}"}
    assert export(tmp_path / "out", 2.0) == wanted


def test_only_our_own_adapter_is_replaced_and_none_stays_beside_a_merged_model(export, tiny, tmp_path):
    folder = tmp_path / "out"
    PeftModel(reference.load(tiny("llama")), LoraConfig(**LORA)).save_pretrained(folder)
    theirs = contents(folder)
    for value in (1.0, 2.0):
        write_adapter_folder(folder, adapter(value))
        assert load_file(folder / "adapter_model.safetensors")["factor"].tolist() == [value] * 2
    assert contents(folder / "earlier-1") | {"README.md": (folder / "README.md").read_bytes()} == theirs
    assert not (folder / "earlier-2").exists()

    export(folder, 3.0, adapter=adapter(3.0))
    assert not list(folder.glob("adapter_*"))
    assert load_file(folder / "earlier-2/adapter_model.safetensors")["factor"].tolist() == [2.0] * 2
    with pytest.raises(InputError, match="a second time"):
        write_adapter_folder(folder, adapter(4.0))


@pytest.mark.parametrize("shards", [1, 3])
def test_at_no_moment_is_a_file_lost_or_a_mix_loadable_and_a_failure_changes_nothing(export, tmp_path, shards):
    old, new = export(tmp_path / "old", 1.0, shards), export(tmp_path / "new", 2.0, shards)

    def watched(real):
        def move(source, target):
            now = contents(folder)  # what a kill would leave
            visible = {name: content for name, content in now.items() if "/" not in name}
            assert visible in (old, new) or (shards > 1 and "config.json" not in visible)
            assert set(old.values()) <= set(now.values()) or visible == new
            if next(calls) == failing:
                raise OSError("Input/output error")
            return real(source, target)

        return move

    for failing in itertools.count():
        folder, calls = tmp_path / str(failing), itertools.count()
        export(folder, 1.0, shards)
        try:
            with mock.patch.multiple(Path, rename=watched(Path.rename), replace=watched(Path.replace)):
                export(folder, 2.0, shards)
            break
        except InputError:
            assert contents(folder) == old
    assert failing > 3
    assert contents(folder) == new


def test_no_export_goes_where_the_model_the_teacher_or_the_adapter_came_from(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with MegatronWorker(config(tiny("llama"), lora=LORA)) as worker:
        worker.save_hf("weights")
    shutil.copytree(tiny("qwen3"), "teacher")
    Path("base").mkdir()
    for name in ("config.json", "model.safetensors"):
        Path("base", name).symlink_to(tmp_path / "weights" / name)
    Path("link").symlink_to("teacher")
    shutil.copytree("weights/adapter", "run/adapter")
    before = contents(tmp_path)
    with MegatronWorker(config("~/base", lora="~/run/adapter")) as worker:
        worker.init_teacher_model("./teacher")
        refused = {"base": "starting", "weights": "starting", "link": "teacher", "run/adapter": "adapter"}
        for save, (target, what) in itertools.product((worker.save_hf, worker.save_adapter), refused.items()):
            with pytest.raises(InputError, match=f"holds .*{what}"):
                save(target)
        with pytest.raises(InputError, match="holds the adapter"):
            worker.save_hf("run")
        assert contents(tmp_path) == before
        worker.save_adapter("~/next")
    base = json.loads(Path("next/adapter_config.json").read_text())["base_model_name_or_path"]
    assert base == os.fspath(tmp_path / "base")


def test_save_hf_keeps_the_training_that_a_merge_in_bf16_rounds_away(tiny, tmp_path):
    options = config(tiny("llama"), model={"dtype": "bfloat16"}, lora=LORA, optimizer={"lr": 1e-6})
    with MegatronWorker(options) as worker:
        worker.train_step(make_samples(), GRPOLoss())
        worker.save_hf(tmp_path)
        factors = {name: one for bucket in worker.export_weights(adapter_only=True) for name, one in bucket.items()}
        merged = weights(worker)
    assert all(factor.any() for factor in factors.values())
    torch.testing.assert_close(load_file(tmp_path / "adapter/adapter_model.safetensors"), factors, rtol=0, atol=0)
    loaded = reference.load(tmp_path)
    assert not [name for name, _ in loaded.named_parameters() if "lora" in name]
    torch.testing.assert_close(reference.as_checkpoint(loaded), merged, rtol=0, atol=0, check_dtype=False)
