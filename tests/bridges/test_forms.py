"""A worker loads each form of a checkpoint as transformers does, and saves it in the usual form."""

import fnmatch
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from megatron_rl import InputError, MegatronWorker, Sample
from megatron_rl.bridges.checkpoint import HFCheckpoint
from megatron_rl.bridges.reader import CheckpointReader
from megatron_rl.losses import GKDLoss, GRPOLoss
from megatron_rl.rollout import EmbeddedEngine
from tests.support import forms, reference
from tests.support.adapters import random_adapter
from tests.support.forms import rewritten, with_config, with_tensors
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import config, weights

SAMPLES = make_samples()[:4]
EXACT = {"rtol": 0, "atol": 0}
MOES = ["moe", "qwen2-moe", "mixtral", "granite", "glm", "deepseek"]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
LEFTOVERS = {
    "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4),
    "model.layers.0.self_attn.rotary_emb.cos_cached": torch.ones(4),
    "v_head.summary.weight": torch.ones(1, 32),
}
FORMS = {
    "stacked-bin": ("mixtral", forms.state_dict, forms.pickled),
    "sharded-bin": ("moe", forms.sharded_pickle),
    "old-bin": ("qwen2-tied", forms.state_dict, forms.old_pickle),
    "flat-bin": ("llama", forms.flat_pickle),
    "head-only": ("granite", forms.head_only),
    "two-matrices": ("qwen3-tied", forms.two_matrices),
    "base-model": ("moe-tied", forms.base_model),
    "wrapped": (
        "llama",
        with_tensors(lambda tensors: {f"model.{name}": one for name, one in tensors.items()}),
        with_config(architectures=["FSDPLlamaForCausalLM"]),
    ),
    "leftovers": ("llama", with_tensors(lambda tensors: tensors | LEFTOVERS), forms.stale_files),
    "mixed-dtypes": ("qwen2", with_tensors(lambda all_: {n: all_[n].to(DTYPES[i % 4]) for i, n in enumerate(all_)})),
    "named-in-config": ("llama", forms.named_in_config),
}


def assert_like_transformers(logprobs, path):
    reference.assert_logprobs_close(logprobs, reference.logprobs(reference.load(path), SAMPLES))


@pytest.mark.parametrize("form", FORMS)
def test_a_form_loads_trains_resumes_and_saves(tiny, tmp_path, form):
    name, *changes = FORMS[form]
    path = rewritten(tiny(name), tmp_path / "source", *changes)
    options = config(path, optimizer={"lr": 0.01})
    with MegatronWorker(options) as worker:
        assert_like_transformers(worker.compute_logps(SAMPLES), path)
        worker.train_step(SAMPLES, GRPOLoss())
        worker.save_checkpoint(tmp_path / "checkpoint")
        trained = worker.compute_logps(SAMPLES)
    with MegatronWorker(options) as worker:
        worker.load_checkpoint(tmp_path / "checkpoint")
        assert_like_transformers(worker.compute_ref_logps(SAMPLES), path)
        worker.save_hf(tmp_path / "saved")
        exported = weights(worker)
    assert_like_transformers(trained, tmp_path / "saved")
    saved, usual = (transformers.AutoConfig.from_pretrained(folder) for folder in (tmp_path / "saved", tiny(name)))
    assert saved.architectures == usual.architectures
    assert saved.tie_word_embeddings == (forms.HEAD not in exported)
    torch.testing.assert_close(load_file(tmp_path / "saved/model.safetensors"), exported, **EXACT)
    assert exported.keys() - {forms.HEAD} == load_file(f"{tiny(name)}/model.safetensors").keys() - {forms.HEAD}


def test_each_rank_reads_only_its_own_slices_of_separate_and_stacked_experts(tiny, tmp_path):
    runs = [(tiny("moe"), tiny("moe"), {"tp": 2, "pp": 2, "ep": 2})]
    for name in MOES:
        stacked = rewritten(tiny(name), tmp_path / name, forms.state_dict, with_config(tie_word_embeddings=False))
        runs.append((stacked, tiny(name), {"tp": 2, "dp": 2, "ep": 2, "etp": 2}))

    def run():
        sizes, read, found = [], CheckpointReader.read, []
        CheckpointReader.read = lambda *args: (sizes.append((part := read(*args)).nbytes), part)[1]
        for path, _, parallel in runs:
            sizes.clear()
            with MegatronWorker(config(path, parallel=parallel)) as worker:
                held = sum(tensor.nbytes for tensor in worker._training.models.policy.tensors())
                found.append((sum(sizes), held, weights(worker)))
        return found

    for found in on_ranks(4, run):
        for (path, usual, _), (read, held, exported) in zip(runs, found, strict=True):
            assert read <= held < (0.27 if path == usual else 0.5) * os.path.getsize(f"{path}/model.safetensors")
            wanted = load_file(f"{usual}/model.safetensors")
            torch.testing.assert_close({name: exported[name] for name in wanted}, wanted, **EXACT)


def test_ranks_agree_on_a_tie_that_only_one_of_them_sees_broken(tiny, tmp_path):
    ties = [forms.head_only, forms.state_dict, forms.two_matrices]
    paths = [rewritten(tiny("qwen3-tied"), tmp_path / str(at), form) for at, form in enumerate(ties)]

    def run():
        found = []
        for path in paths:
            with MegatronWorker(config(path, parallel={"pp": 2})) as worker:
                found.append((worker.compute_logps(SAMPLES), forms.HEAD in weights(worker)))
        return found

    for found in on_ranks(2, run):
        assert [untied for _, untied in found] == [False, False, True]
        for path, (logprobs, _) in zip(paths, found, strict=True):
            assert_like_transformers(logprobs, path)


@pytest.mark.parametrize("form", ["stacked-bin", "head-only", "two-matrices", "base-model"])
def test_a_teacher_and_its_head_alone_load_from_a_form(tiny, tmp_path, form):
    name, *changes = FORMS[form]
    path = rewritten(tiny(name), tmp_path / "teacher", *changes)
    with MegatronWorker(config(path)) as student:
        student.init_teacher_model(path)
        assert_like_transformers(student.compute_teacher_logps(SAMPLES), path)
        hidden = student.compute_teacher_hidden(SAMPLES)
        student.init_teacher_model(path, head_only=True)
        taught = [sample.replace(teacher_hidden=states) for sample, states in zip(SAMPLES, hidden, strict=True)]
        assert student.forward_backward(taught, GKDLoss())["loss"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("form", ["stacked-bin", "head-only", "two-matrices", "base-model", "named-in-config"])
def test_the_embedded_engine_starts_from_a_form_and_takes_an_update(tiny, tmp_path, form):
    name, *changes = FORMS[form]
    path = rewritten(tiny(name), tmp_path / "source", *changes)
    engine = EmbeddedEngine(path, dtype="float32", device="cpu")
    with MegatronWorker(config(path, optimizer={"lr": 0.01})) as worker:
        worker.train_step(SAMPLES, GRPOLoss())
        worker.update_weights(engine)
        ((drawn,),) = engine.generate([[3, 4]], max_new_tokens=6, stop_token_ids=[])
        logprobs = worker.compute_logps([Sample(prompt=[3, 4], response=drawn.tokens)])
    reference.assert_logprobs_close(logprobs, [torch.as_tensor(drawn.logprobs)])


def test_the_embedded_engine_refuses_to_make_up_an_output_layer(tiny):
    with pytest.raises(InputError, match=r"would be random.*lm_head"):
        EmbeddedEngine(tiny("llama", critic=True), device="cpu")


def test_prediction_layers_that_share_memory_in_a_pickle_are_saved(tiny, tmp_path):
    shared = torch.arange(15.0).view(3, 5)
    ahead = {f"model.layers.4.{part}.weight": shared for part in ("embed_tokens", "shared_head.head")}
    path = rewritten(tiny("glm"), tmp_path / "source", with_config(num_nextn_predict_layers=1), forms.pickled)
    torch.save(torch.load(f"{path}/pytorch_model.bin") | ahead, f"{path}/pytorch_model.bin")
    with MegatronWorker(config(path)) as worker:
        worker.save_hf(tmp_path / "saved")
    wanted = load_file(f"{tiny('glm')}/model.safetensors") | ahead
    torch.testing.assert_close(load_file(tmp_path / "saved/model.safetensors"), wanted, **EXACT)


class Maker:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_is_not_plain_weights_is_refused_and_runs_nothing(tiny, tmp_path, zipped):
    path = rewritten(tiny("llama"), tmp_path / "source", forms.pickled)
    file = Path(path, "pytorch_model.bin")
    state, whole = torch.load(file), file.read_bytes()
    hollow = {name: tensor.to("meta") for name, tensor in state.items()}
    for content in ({**state, "hook": Maker(tmp_path / "ran")}, {"state_dict": state}, [1], hollow, whole[:-99], b""):
        if isinstance(content, bytes):
            file.write_bytes(content)
        else:
            torch.save(content, file, _use_new_zipfile_serialization=zipped)
        with pytest.raises(InputError, match=r"pytorch_model\.bin (is damaged, or holds something other|cannot be)"):
            MegatronWorker(config(path))
    assert not (tmp_path / "ran").exists()


def test_an_adapter_beside_the_weights_is_never_left_out_silently(tiny, tmp_path):
    path = rewritten(tiny("llama"), tmp_path / "both")
    random_adapter(tiny("llama"), path, {"target_modules": ["q_proj"]})
    with pytest.raises(InputError, match="holds an adapter beside its weights"):
        MegatronWorker(config(path))
    with MegatronWorker(config(path, lora=path)) as worker:
        assert_like_transformers(worker.compute_logps(SAMPLES), path)
        engine = EmbeddedEngine(path, dtype="float32", device="cpu")
        for _ in ("as loaded", "updated"):
            ((drawn,),) = engine.generate([[3, 4]], max_new_tokens=6, stop_token_ids=[])
            logprobs = worker.compute_logps([Sample(prompt=[3, 4], response=drawn.tokens)])
            reference.assert_logprobs_close(logprobs, [torch.as_tensor(drawn.logprobs)])
            worker.update_weights(engine)


def test_an_adapter_in_a_hub_repository_is_noticed_and_one_alone_is_no_model(tiny, tmp_path, monkeypatch):
    random_adapter(tiny("llama"), tmp_path / "alone", {"target_modules": ["q_proj"]})
    with pytest.raises(InputError, match="holds only an adapter"):
        MegatronWorker(config(tmp_path / "alone"))
    remote = shutil.copytree(tmp_path / "alone", rewritten(tiny("llama"), tmp_path / "remote"), dirs_exist_ok=True)

    def download(name, allow_patterns):
        (cache := tmp_path / "cache").mkdir(exist_ok=True)
        for pattern in allow_patterns:
            for file in Path(remote).glob(pattern):
                shutil.copy(file, cache)
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    HFCheckpoint("me/both").refuse_other_adapter("me/both")
    with pytest.raises(InputError, match="me/both holds an adapter beside its weights"):
        HFCheckpoint("me/both").refuse_other_adapter(None)


def test_no_export_goes_over_weights_that_the_config_names(tiny, tmp_path):
    path = rewritten(tiny("llama"), tmp_path / "source", forms.named_in_config)
    with MegatronWorker(config(path)) as worker, pytest.raises(InputError, match="holds the starting weights"):
        worker.save_hf(f"{path}/inner")


@pytest.mark.parametrize(
    ("form", "wanted"),
    [
        (forms.pickled, ["pytorch_model.bin"]),
        (forms.sharded_pickle, [f"pytorch_model-{at}.bin" for at in range(3)]),
        (forms.oddly_sharded, [f"part-{at}.safetensors" for at in range(3)]),
        (forms.stale_files, ["model.safetensors"]),
        (forms.named_in_config, ["inner/best.safetensors"]),
    ],
)
def test_a_hub_name_downloads_no_pickle_that_is_not_used(tiny, tmp_path, monkeypatch, form, wanted):
    repository, cache = Path(rewritten(tiny("llama"), tmp_path / "hub", form)), tmp_path / "cache"
    (repository / "training_args.bin").touch()

    def download(name, allow_patterns):
        for file in filter(Path.is_file, repository.rglob("*")):
            inside = file.relative_to(repository)
            if any(fnmatch.fnmatch(str(inside), pattern) for pattern in allow_patterns):
                (cache / inside).parent.mkdir(exist_ok=True)
                shutil.copy(file, cache / inside)
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    checkpoint = HFCheckpoint("someone/model")
    assert checkpoint.files == [cache / name for name in wanted]
    assert set(cache.glob("*.bin")) <= set(checkpoint.files)
    assert checkpoint.open().keys() == load_file(f"{tiny('llama')}/model.safetensors").keys()
