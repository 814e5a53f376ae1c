"""Which checkpoints a teacher may be served from. tests/sglang shows what a real server makes of the others."""

import json
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import huggingface_hub
import pytest
from safetensors.torch import load_file, save_file

from megatron_rl import InputError
from megatron_rl.rollout import SGLangTeacher
from tests.support import forms
from tests.support.models import MODELS
from tests.support.servers import listening


@contextmanager
def describing(path, tokenizer=None, version="default"):
    info = {"model_path": path, "tokenizer_path": tokenizer or path, "weight_version": version, "max_req_input_len": 99}
    # A real server of DeepSeek-V3 does not start without these.
    info["json_model_override_args"] = {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    with listening(lambda request, body: (200, json.dumps(info))) as url:
        yield url


def connect(path, model=None, **facts):
    with describing(path, **facts) as url:
        SGLangTeacher(url, model=model).shutdown()


def beside(name):
    return lambda folder: shutil.copy(folder / "model.safetensors", folder / name)


def old_shard(folder):
    beside("old.safetensors")(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {forms.HEAD: "old.safetensors"}}))


def value_head(folder):
    save_file({"v_head.weight": load_file(folder / "model.safetensors")[forms.HEAD]}, folder / "head.safetensors")


def quantized(folder):
    forms.with_config(quantization_config={"quant_method": "awq"})(folder)
    forms.with_tensors(lambda held: {name.replace("proj.weight", "proj.qweight"): one for name, one in held.items()})(
        folder
    )


@pytest.mark.parametrize(
    ("name", "changes", "fault"),
    [
        ("moe", [forms.state_dict], r"experts\.0\.gate_proj\.weight under no other name"),
        ("moe", [forms.state_dict, forms.sharded_pickle], "under no other name"),
        ("mixtral", [forms.state_dict], "block_sparse_moe.* under no other name"),
        ("qwen3-tied", [forms.head_only], r"embed_tokens\.weight under no other name"),
        ("qwen3-tied", [forms.with_config(tie_word_embeddings=False)], r"lm_head\.weight under no other name"),
        ("qwen3-tied", [forms.two_matrices], "which differ"),
        ("llama", [forms.named_in_config], r"other weights, from model\.safetensors"),
        ("llama", [beside("backup.safetensors")], r"other weights, from backup\.safetensors"),
        ("llama", [old_shard], r"other weights, from old\.safetensors"),
        ("llama", [lambda folder: (folder / "adapter_config.json").write_text("{}")], "does not apply the adapter"),
    ],
)
def test_a_checkpoint_that_sglang_misreads_is_refused(tiny, tmp_path, name, changes, fault):
    model = forms.rewritten(tiny(name), tmp_path / "model", *changes)
    with pytest.raises(InputError, match=fault):
        connect(model)
    with pytest.raises(InputError, match=fault):
        connect(str(tmp_path / "on-another-machine"), model)
    connect(model, version="3")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, []) for name in MODELS),
        ("qwen3-tied", [forms.state_dict]),
        ("moe", [forms.pickled]),
        ("moe", [beside("consolidated.safetensors"), forms.oddly_sharded]),
        ("moe", [quantized]),
        ("llama", [value_head]),
    ],
)
def test_other_checkpoints_pass_in_silence(tiny, tmp_path, caplog, name, changes):
    model = forms.rewritten(tiny(name), tmp_path / "model", *changes)
    caplog.clear()
    connect(model)
    assert caplog.text == ""


def test_each_replicas_own_folder_is_read(tiny, tmp_path):
    stacked = forms.rewritten(tiny("moe"), tmp_path / "model", forms.state_dict)
    with (
        describing(tiny("moe")) as first,
        describing(stacked) as second,
        pytest.raises(InputError, match=f"{second} does not hold"),
    ):
        SGLangTeacher([first, second])


def test_a_hub_name_is_checked_by_its_listed_tensors(tiny, monkeypatch):
    names = dict.fromkeys(load_file(f"{tiny('qwen3-tied')}/model.safetensors"))
    monkeypatch.setattr(huggingface_hub, "get_safetensors_metadata", lambda name: SimpleNamespace(weight_map=names))
    connect("some/teacher", tiny("qwen3-tied"))
    names[forms.HEAD] = names.pop(forms.EMBEDDING)
    with pytest.raises(InputError, match=r"some/teacher: SGLang takes model\.embed_tokens"):
        connect("some/teacher", tiny("qwen3-tied"))


def test_weights_that_cannot_be_read_from_here_are_reported(tiny, tmp_path, caplog):
    shutil.copy(f"{tiny('llama')}/config.json", tmp_path)
    connect(str(tmp_path / "on-another-machine"), tmp_path)
    connect("./on-another-machine", tokenizer=tiny("llama"))
    assert caplog.text.count("has loaded all of its weights is unknown") == 2
