"""Evaluation under a model's published settings, on several sets."""

import itertools
import json
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

import pytest
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_rl import InputError
from megatron_rl.losses import GRPOLoss
from megatron_rl.rollout import EmbeddedEngine
from megatron_rl.trainer.checkpoints import Checkpoints
from megatron_rl.trainer.config_file import read_config
from megatron_rl.trainer.data import PromptFile
from megatron_rl.trainer.evaluation import Evaluation
from megatron_rl.trainer.grader import Grader
from megatron_rl.trainer.sampler import Sampler
from tests.support import reference
from tests.support.runs import in_this_process, make_run_folder, train_here, untimed

STORED = Path(__file__).parents[1] / "stored" / "54e4c8a" / "run"
ALONE = ["steps=0", "eval.data.path=a.jsonl"]
SETS = "eval.sets={a: {data: {path: a.jsonl}}, b: {data: {path: b.jsonl}}}"
graded = []


def record(attempt):
    graded.append(attempt)
    return 0.0


def listed(attempt):
    """A row lists the rewards of its attempts, in order. Reading a null fails."""
    graded.append(attempt)
    rewards = attempt.row.get("rewards", [0])
    return float(rewards[(sum(one.row == attempt.row for one in graded) - 1) % len(rewards)])


def length(attempt):
    return len(attempt.text)


async def two_turns(episode, task):
    await episode.generate(max_new_tokens=3, stop_token_ids=[])
    episode.observe([5])
    await episode.generate(stop_token_ids=[])
    graded.append(sample := episode.sample(reward=1.0))
    return sample.replace(old_logprobs=sample.rollout_logprobs)


def reward(function):
    return f"reward={{name: '{__name__}:{function.__name__}', timeout: null, max_failed_fraction: 0.5}}"


def write(name, *rewards, first=7):
    rows = [{"prompt": f"say {first + at}", "rewards": own} for at, own in enumerate(rewards)]
    Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(make_run_folder(tmp_path))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    write("a", [0], [0])
    write("b", [0], first=9)
    graded.clear()
    with in_this_process():
        yield


def prompt_ids(text):
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    chat = [{"role": "user", "content": text}]
    return tokenizer, tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("greedy", ["temperature=0", "temperature=1e-9", "top_k=1"])
def test_a_greedy_evaluation_draws_the_response_of_transformers_once_and_past_the_token_budget(greedy):
    options = [f"eval.{greedy}", "eval.samples_per_prompt=4", "eval.max_new_tokens=20", "packing.max_tokens=12"]
    train_here(reward(record), *ALONE, *options)
    model, wanted = reference.load("model"), []
    for tokenizer, ids in map(prompt_ids, ("say 7", "say 8")):
        wanted.append(tokenizer.decode(reference.greedy(model, ids, 20), skip_special_tokens=True))
    assert [one.text for one in graded] == wanted
    assert max(len(text.split()) for text in wanted) > 12


def test_an_evaluation_draws_from_the_tokens_that_transformers_keeps():
    section = "eval={data: {path: b.jsonl}, temperature: 0.6, top_k: 6, top_p: 0.7, samples_per_prompt: 500}"
    train_here(reward(record), "steps=0", section, "eval.max_new_tokens=1")
    tokenizer, ids = prompt_ids("say 9")
    kept = reference.truncated(reference.load("model"), ids, 0.6, 6, 0.7).nonzero()
    assert {one.text for one in graded} == set(tokenizer.batch_decode(kept, skip_special_tokens=True))


def test_every_turn_of_a_held_out_episode_is_greedy():
    options = [f"rollout.function={__name__}:two_turns", "eval.temperature=0", "eval.max_new_tokens=9"]
    [line] = train_here("reward.name=none", *ALONE, *options, "eval.samples_per_prompt=2")
    model = reference.load("model")
    for sample in graded:
        first = reference.greedy(model, sample.prompt.tolist(), 3, eos_token_id=None).tolist()
        second = reference.greedy(model, [*sample.prompt.tolist(), *first, 5], 5, eos_token_id=None).tolist()
        assert sample.response.tolist() == [*first, 5, *second]
    assert (len(graded), line["eval/pass@2"]) == (4, 1)


def test_training_samples_as_it_would_without_the_evaluations_settings():
    options = ["eval.every=1", "eval.sets.a.temperature=0", "eval.top_k=3", "eval.max_new_tokens=9"]
    lines, plain = train_here(reward(length), SETS, *options), train_here(reward(length), into="plain")
    assert [{k: v for k, v in line.items() if "eval" not in k} for line in untimed(lines[1:])] == untimed(plain)


def test_a_named_set_scores_as_it_would_alone_and_may_turn_the_sections_settings_off():
    shared = [reward(length), "steps=0", "eval.samples_per_prompt=8"]
    own = ["eval.sets.b.top_k=-1", "eval.sets.b.top_p=1", "eval.sets.b.samples_per_prompt=5"]
    [both] = train_here(*shared, SETS, "eval.top_k=3", "eval.top_p=0.9", *own)
    [a] = train_here(*shared, "eval.data.path=a.jsonl", "eval.top_k=3", "eval.top_p=0.9")
    [b] = train_here(*shared, "eval.data.path=b.jsonl", "eval.samples_per_prompt=5")
    wanted = {"eval/score": fmean([a["eval/reward/mean"], b["eval/reward/mean"]])}
    for name, line in (("a", a), ("b", b)):
        wanted |= {f"eval/{name}/{key[5:]}": value for key, value in line.items() if key.startswith("eval/")}
    assert {key: value for key, value in both.items() if key.startswith("eval/")} == wanted


@pytest.mark.parametrize(
    ("options", "ks", "least"),
    [([], [1, 2, 4, 6], 1), (["eval.pass_at=[5, 3]", "eval.pass_threshold=0"], [3, 5], 0)],
)
def test_pass_at_k_is_the_share_of_all_choices_of_k_attempts_that_hold_a_pass(options, ks, least):
    rows = [[1, 0, 0.5, 0, 2, None], [-1, None, -1, -1, -1, -1], [0.7 + 0.2 + 0.1, 0, 0, 0, -1, 0]]
    write("a", *rows)
    [line] = train_here(reward(listed), *ALONE, "eval.samples_per_prompt=6", *options)
    passes = [[one is not None and round(one, 9) >= least for one in row] for row in rows]
    wanted = {f"eval/pass@{k}": fmean(any(c) for row in passes for c in itertools.combinations(row, k)) for k in ks}
    assert {key: value for key, value in line.items() if "pass" in key} == pytest.approx(wanted)


def test_the_best_checkpoint_has_the_best_mean_of_the_sets_unseen_prompts(capsys):
    write("a", [0, 9, 6, 0], [0, 9, 6, 0], [0, 9, 6, 0])
    write("b", [0, 0, 0, 99], [0, 0, 0, 0, 4, 4, 9, 9], first=4)  # the first is a training prompt
    options = ["eval.sets.b.samples_per_prompt=2", "eval.every=1", "steps=3", "log.tensorboard=true"]
    lines = train_here(reward(listed), SETS, *options, "checkpoint={keep_last: 1, keep_best: true}")
    assert [line["eval/score"] for line in lines] == [0, 4.5, 5, 4.5]
    assert [line["eval/b/seen/pass@2"] for line in lines] == [0, 1, 0, 1]
    assert Checkpoints("out/checkpoints").best().step == 2
    assert "a reward 6 | b reward 4 | b pass@2 1 | b reward on seen prompts 0" in capsys.readouterr().out
    events = EventAccumulator("out/tensorboard").Reload()
    assert [one.value for one in events.Scalars("eval/b/pass@2")] == [0, 0, 1, 1]


def test_sets_share_the_tokenizer_and_a_grader_unless_one_has_a_reward_of_its_own(monkeypatch):
    started, start = [], Grader.__init__
    monkeypatch.setattr(Grader, "__init__", lambda *call, **more: started.append(call[1].name) or start(*call, **more))
    own = f"eval.sets.b.reward.name={__name__}:length"
    config = read_config(Path("run.yaml"), [reward(record), SETS, *ALONE, own])
    with ExitStack() as cleanup:
        sampler = Sampler(config, data := PromptFile(config.data), None, cleanup)
        with monkeypatch.context() as patch:
            patch.delattr(transformers.AutoTokenizer, "from_pretrained")
            Evaluation(config, GRPOLoss(), data, sampler, cleanup, print)
    assert started == [f"{__name__}:record", f"{__name__}:length"]
    [line] = train_here(reward(record), SETS, *ALONE, own)
    assert line["eval/reward/mean"] == line["eval/a/reward/mean"] == 0 < line["eval/b/reward/mean"]


def test_the_setting_changes_with_what_changes_the_score_and_with_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))

    def setting(*overrides):
        config = read_config(Path("config.yaml"), ["reward.timeout=null", *overrides])
        with ExitStack() as cleanup:
            data = PromptFile(config.data)
            return Evaluation(config, GRPOLoss(), data, Sampler(config, data, None, cleanup), cleanup, print).setting

    stored = "20cf4866c9a00eb1"  # in checkpoints from before eval had top_k or sets
    assert (
        setting() == setting("eval.top_k=0") == setting("eval.top_k=-1", "eval.top_p=1", "eval.pass_at=[3]") == stored
    )
    second = "eval.sets.b.data.path=held_out.jsonl"
    changes = [["eval.temperature=0"], ["eval.top_k=5"], ["eval.top_p=0.5"], ["eval.max_new_tokens=5"], [second]]
    changes += [[second, "eval.sets.b.top_k=5"], [f"eval.reward.name={__name__}:length"]]
    changes += [["data.chat_template_kwargs.enable_thinking=false"]]
    assert len({stored, *(setting(*change) for change in changes)}) == 1 + len(changes)


def test_a_stored_run_goes_on_with_a_new_set_and_names_that_change_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    shutil.copy("out/run.yaml", "run.yaml")
    line = train_here("eval.sets.b.data.path=held_out.jsonl", "steps=3")[-1]
    assert line["eval/b/reward/mean"] == line["eval/reward/mean"]
    assert "Changed since that checkpoint: eval.sets, steps." in capsys.readouterr().out


def test_a_run_with_sets_reads_back_from_its_run_yaml_and_an_override_removes_a_set():
    options = [
        reward(record),
        "steps=0",
        SETS,
        "eval.top_k=3",
        "eval.sets.a.top_k=0",
        "eval.sets.b.data.system_prompt=7",
    ]
    train_here(*options)
    config = read_config(Path("out/run.yaml"))
    assert config == read_config(Path("run.yaml"), options)
    assert config.eval_sets["b"].data["system_prompt"] == "7"
    assert list(read_config(Path("out/run.yaml"), ["eval.sets.a=null"]).eval_sets) == ["b"]


@pytest.mark.parametrize(("text", "paths"), [("*.jsonl", ["*.jsonl"]), ("007", ["007"]), ("[a, b]", ["a", "b"])])
def test_an_override_gives_one_path_as_typed_or_a_list(text, paths):
    config = read_config(Path("run.yaml"), [f"data.path={text}", f"eval.sets.a.data.path={text}"])
    assert config.data.paths == config.eval_sets["a"].data_config(config.data).paths == list(map(Path, paths))


def test_a_set_inherits_the_templates_variables_but_no_option_of_training():
    options = ["data.chat_template_kwargs.enable_thinking=false", "data.train_on=all_turns", "data.rejected_key=worse"]
    config = read_config(Path("run.yaml"), [SETS, *options, "eval.sets.b.data.chat_template=false"])
    assert [one.data_config(config.data).model_dump(exclude_defaults=True) for one in config.eval_sets.values()] == [
        {"path": Path("a.jsonl"), "chat_template_kwargs": {"enable_thinking": False}},
        {"path": Path("b.jsonl"), "chat_template": False},
    ]


def test_a_limit_that_the_context_cannot_give_is_named_once(capsys):
    settings = json.loads((file := Path("model/config.json")).read_text())
    file.write_text(json.dumps(settings | {"max_position_embeddings": 12}))
    lines = train_here(reward(length), SETS, "eval.sets.a.max_new_tokens=99", "steps=1")
    assert 4 < lines[0]["eval/a/response/mean_tokens"] <= 8
    assert capsys.readouterr().out.count("eval.sets.a has max_new_tokens=99, but the engine's context") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ([f"eval.sets.{name}.data.path=a.jsonl"], "cannot name a set")
            for name in ("reward", "seen", "pass@1", "a/b")
        ),
        (["eval.every=1"], "nothing to evaluate on"),
        ([SETS, "eval.sets.c.top_k=5"], r"eval\.sets\.c\.data: Field required"),
        ([SETS, "eval.sets.a.data.pth=x"], r"eval\.sets\.a\.data: Unknown key 'pth'"),
        ([SETS, "eval.sets.a.reward.workers=0"], r"eval\.sets\.a\.reward\.workers"),
        ([SETS, "eval.sets.b.data.path=out/model/b.jsonl"], "would also write there"),
        ([SETS, "eval.sets.b.data.path=[b.jsonl, 'out/*.jsonl']"], "would also write there"),
        ([SETS, "eval.data.system_prompt=Be brief"], "Named sets do not inherit it"),
        (
            [SETS, "eval.samples_per_prompt=8", "eval.sets.few={data: {path: a}, samples_per_prompt: 2, pass_at: [8]}"],
            "at least 8",
        ),
        ([SETS, "eval.pass_at=[8]"], "samples_per_prompt must be at least 8"),
        ([SETS, "eval.top_p=95"], r"eval\.top_p"),
        ([SETS, "eval.temperature=-1"], r"eval\.temperature"),
        ([SETS], r"eval\.sets\.a section needs a reward"),
        ([SETS, "temperature=0"], "temperature: Input should be greater than 0"),
        ([SETS, "rollout.top_p=0.9"], "Unknown key 'top_p'"),
    ],
)
def test_options_that_could_not_work_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        train_here("reward.timeout=null", *options)


@pytest.mark.parametrize(
    ("option", "wanted"),
    [
        ("eval.every=1", [0, 1, 2]),
        ("rollout.max_staleness=1", [0, 1, 2]),
        ("sft={steps: 1, batch_size: 2}", [0, 1, 2, 3]),  # the weights change between the evaluation and the rollout
    ],
)
def test_a_rollout_uses_the_weights_that_the_evaluation_before_it_sent(monkeypatch, option, wanted):
    def load_weights(engine, buckets, *, version):
        sent.append(version)
        load(engine, buckets, version=version)

    sent, load = [], EmbeddedEngine.load_weights
    monkeypatch.setattr(EmbeddedEngine, "load_weights", load_weights)
    Path("prompts.jsonl").write_text('{"prompt": "say 1", "response": "1"}')
    lines = train_here(reward(length), "eval.data.path=prompts.jsonl", option)
    assert sent == wanted
    assert all(line["sync/seconds"] > 0 for line in lines if line["phase"] == "rl")
