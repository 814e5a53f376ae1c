"""An export tokenizes, renders and stops as its source does, in transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from transformers import AutoTokenizer, GenerationConfig

from megatron_rl import InputError, MegatronWorker
from tests.support import reference
from tests.support.exports import write_alone
from tests.support.runs import save_tokenizer
from tests.support.workers import config

CODE = {
    "tokenization_mine.py": "from transformers import PreTrainedTokenizerFast\nfrom .word_lists import FILE\n\n"
    "class Mine(PreTrainedTokenizerFast):\n    vocab_files_names = {'tokenizer_file': 'tokenizer.json', 'own': FILE}\n",
    "word_lists.py": "FILE = 'words.dat'\nOTHERS = ['optimizer.pt', 'pytorch_model.bin']\n",
    "words.dat": "one two",
    "preprocessor_config.json": json.dumps({"auto_map": {"AutoImageProcessor": "vision_processing.Mine"}}),
    "vision_processing.py": "",
}
VOCABULARIES = ("qwen.tiktoken", "tekken.json", "spiece.model", "tokenizer.model.v3", "chat_template.json")
LEFTOVERS = (
    *("optimizer.pt", "trainer_state.json", "training_args.bin", "rng_state_0.pth", "modeling_mine.py", "rows.jsonl"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors", "original/tokenizer.model"),
    *("tokenizer_corpus.txt", "vocab_notes.csv"),
)


@pytest.fixture
def source(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "source")


def export(source, folder, **options):
    write_alone(folder, [{"w": torch.ones(1)}], source=source, changes={}, **options)
    return folder


def edit(file, **entries):
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))


def names(folder):
    return {file.relative_to(folder).as_posix() for file in folder.rglob("[!.]*") if file.is_file()}


def with_templates(folder, templates):
    tokenizer = save_tokenizer(folder)
    tokenizer.chat_template = templates
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize("where", ["folder", "hub"])
def test_an_export_has_the_whole_tokenizer_and_nothing_of_a_training_run(source, tmp_path, monkeypatch, where):
    with_templates(source, {"default": "plain", "tool_use": "with tools"})
    auto_map = {"AutoTokenizer": [None, "tokenization_mine.Mine"]}
    edit(source / "tokenizer_config.json", auto_map=auto_map, tokenizer_class="Mine", added_tokens_decoder={})
    for name, text in (CODE | dict.fromkeys(VOCABULARIES, "{}")).items():
        (source / name).write_text(text)
    wanted, snapshot = names(source), tmp_path / "snapshot"
    for name in LEFTOVERS:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).touch()

    def download(name, revision=None, **patterns):
        for file in filter_repo_objects(names(source), **patterns):
            (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
            if not (snapshot / file).exists():
                (snapshot / file).symlink_to(source / file)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda name, file: f"{download(name, allow_patterns=file)}/{file}"
    )
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    with MegatronWorker(config(source if where == "folder" else "someone/model")) as worker:
        monkeypatch.setattr("huggingface_hub.snapshot_download", None)  # a run's end does not depend on the hub
        worker.save_hf(tmp_path / "out")
    assert names(tmp_path / "out") == wanted
    assert not names(snapshot) & set(LEFTOVERS)
    loaded = AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert (type(loaded).__name__, loaded.chat_template) == ("Mine", {"default": "plain", "tool_use": "with tools"})


@pytest.mark.parametrize("earlier", ["export", "edited export", "tokenizer"])
def test_no_earlier_template_overrides_the_sources(source, tiny, tmp_path, earlier):
    folder, other = tmp_path / "out", shutil.copytree(tiny("llama"), tmp_path / "other")
    with_templates(folder if earlier == "tokenizer" else other, {"default": "old", "tool_use": "old tools"})
    if earlier != "tokenizer":
        export(other, folder)
    if earlier == "edited export":
        (folder / "additional_chat_templates/tool_use.jinja").write_text("my tools")
    (folder / "additional_chat_templates/notes.txt").write_text("mine")
    save_tokenizer(source)
    (source / "chat_template.jinja").unlink()
    edit(source / "tokenizer_config.json", chat_template="new")
    assert AutoTokenizer.from_pretrained(export(source, folder)).chat_template == "new"
    assert (folder / "additional_chat_templates/notes.txt").exists()
    assert (folder / "earlier-1/additional_chat_templates/tool_use.jinja").exists() == (earlier != "export")


def test_a_tokenizer_in_the_target_stays_if_the_source_has_none(source, tmp_path):
    template = save_tokenizer(tmp_path / "out").chat_template
    assert AutoTokenizer.from_pretrained(export(source, tmp_path / "out")).chat_template == template


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({"eos_token_id": 9, "temperature": 0.6}, [9, 1, 5]),  # without do_sample, which transformers would not save
        ({"eos_token_id": [5, 9], "temperature": 0.6, "_from_model_config": True}, [5, 9, 1]),
        ({"temperature": 0.6}, [1, 5, 9]),
        (None, [4, 1, 5, 9]),
    ],
)
def test_the_stop_tokens_are_the_sources_then_the_tokenizers_then_the_given(source, tmp_path, settings, wanted):
    save_tokenizer(source)
    edit(source / "config.json", eos_token_id=4, bos_token_id=2, **{} if settings else {"temperature": 0.6})
    (source / "generation_config.json").write_text(json.dumps(settings))
    if settings is None:
        (source / "generation_config.json").unlink()
    loaded = GenerationConfig.from_pretrained(export(source, tmp_path / "out", stops=[5, 9]))
    assert (loaded.eos_token_id, loaded.temperature, loaded.bos_token_id) == (wanted, 0.6, None if settings else 2)


def test_a_tokenizer_that_cannot_be_loaded_gives_its_eos_through_its_config_or_costs_a_warning(source, tmp_path):
    file = source / "tokenizer_config.json"
    file.write_text(json.dumps({"auto_map": {"AutoTokenizer": ["a.B", None]}, "eos_token": {"content": "[EOS]"}}))
    with pytest.warns(UserWarning, match=r"no id for '\[EOS\]'"):
        assert GenerationConfig.from_pretrained(export(source, tmp_path / "out")).eos_token_id == 1
    edit(file, added_tokens_decoder={"6": {"content": "[BOS]"}, "7": {"content": "[EOS]"}})
    assert GenerationConfig.from_pretrained(export(source, tmp_path / "out")).eos_token_id == [1, 7]


def test_generate_ends_at_a_stop_token_of_save_hf(source, tmp_path):
    def generate(path):
        return reference.load(path).generate(torch.tensor([[3, 4]]), max_new_tokens=4, do_sample=False)[0, 2:].tolist()

    first, *rest = generate(source)
    with MegatronWorker(config(source)) as worker:
        for bad in (5, [-1], [37], ["</s>"], [None]):
            with pytest.raises(InputError, match="must be a list of integers from 0 to 36"):
                worker.save_hf(tmp_path / "out", stop_token_ids=bad)
        worker.save_hf(tmp_path / "out", stop_token_ids=np.array([first]))
    assert rest
    assert generate(tmp_path / "out") == [first]


def test_an_edited_template_does_not_outlive_its_tokenizer(source, tmp_path):
    save_tokenizer(source)
    (export(source, tmp_path / "out") / "chat_template.jinja").write_text("edited")
    for name in ("tokenizer_config.json", "chat_template.jinja"):
        (source / name).unlink()
    assert AutoTokenizer.from_pretrained(export(source, tmp_path / "out")).chat_template is None
    assert (tmp_path / "out/earlier-1/chat_template.jinja").read_text() == "edited"
