"""DPO from a config, against TRL's own trainer on the same file."""

import json
from pathlib import Path

import datasets
import pytest
import torch
import trl
from safetensors.torch import load_file

from megatron_rl import InputError
from megatron_rl.bridges import Family
from megatron_rl.compat.ray import loopback_ray
from megatron_rl.trainer.config_file import read_config
from tests.support import reference
from tests.support.runs import in_this_process, make_run_folder, save_tokenizer, train_here, untimed

DPO = ["loss={name: dpo, beta: 0.5}", "data.path=pairs.jsonl", "rollout.prompts_per_step=4", "optimizer.name=sgd"]
HELD_OUT = "eval.data.path=held_out.jsonl"


def pair(n):
    def reply(text):
        return [{"role": "assistant", "content": text}]

    return {
        "prompt": [{"role": "user", "content": f"say {n}"}],
        "chosen": reply(f"{n}"),
        "rejected": reply("9 " * n + "8"),
    }


TRAINING, OTHERS = [pair(n) for n in range(4)], [pair(n) for n in range(4, 7)]


@pytest.fixture(autouse=True)
def tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(make_run_folder(tmp_path))
    tokenizer = save_tokenizer(tmp_path / "model")
    tokenizer.chat_template = tokenizer.chat_template.replace("{% endfor %}", "</s> {% endfor %}")
    tokenizer.pad_token = "</s>"
    tokenizer.save_pretrained(tmp_path / "model")
    for name, rows in (("pairs.jsonl", TRAINING), ("held_out.jsonl", OTHERS + TRAINING[:1])):
        Path(name).write_text("\n".join(map(json.dumps, rows)))
    with in_this_process():
        yield tokenizer


def change(weights):
    start = load_file("model/model.safetensors")
    return {name: tensor - start[name] for name, tensor in weights.items()}


@pytest.mark.parametrize("layout", ["{}", "{tp: 2}"], ids=["one-rank", "tp2"])
def test_the_steps_and_the_held_out_scores_are_trls(tokenizer, layout):
    options = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 3, "max_steps": 2, "logging_steps": 1}
    options |= {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "save_strategy": "no"}
    theirs = trl.DPOTrainer(
        reference.load("model"),
        reference.load("model"),
        trl.DPOConfig("theirs", beta=0.5, use_cpu=True, bf16=False, report_to="none", **options),
        train_dataset=datasets.Dataset.from_list(TRAINING),
        eval_dataset=datasets.Dataset.from_list(OTHERS),
        processing_class=tokenizer,
    )
    theirs.train()
    theirs.evaluate()
    *steps, _, held_out = theirs.state.log_history
    with loopback_ray() if "tp" in layout else in_this_process():
        first, *lines = train_here(*DPO, HELD_OUT, "optimizer.lr=1", f"parallel={layout}")
    assert [line["phase"] for line in lines] == ["dpo"] * 2
    for name in ("loss", "grad_norm"):
        assert [line[name] for line in lines] == pytest.approx([step[name] for step in steps], rel=1e-4)
    reference.assert_close(
        change(load_file("out/model/model.safetensors")), change(reference.as_checkpoint(theirs.model))
    )
    names = {"loss": "loss", "margin": "rewards/margins", "accuracy": "rewards/accuracies"}
    assert [lines[-1][f"eval/{name}"] for name in names] == pytest.approx(
        [held_out[f"eval_{name}"] for name in names.values()], rel=1e-4
    )
    assert (first["eval/data/rows"], first["eval/seen/data/rows"]) == (3, 1)
    assert lines[-1]["eval/score"] == -lines[-1]["eval/loss"]


def test_a_supervised_term_imitates_only_the_chosen_response(tokenizer):
    def objective(model):
        total = tokens = 0
        for row in TRAINING:
            start = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])
            ids = [
                tokenizer.apply_chat_template(row["prompt"] + row[key])["input_ids"] for key in ("chosen", "rejected")
            ]
            tokens += sum(len(one) - start for one in ids)
            chosen = torch.tensor(ids[0])
            logits = model(chosen[None]).logits[0, start - 1 : -1]
            total += torch.nn.functional.cross_entropy(logits, chosen[start:], reduction="sum")
        return -total / tokens  # a step goes against the gradient

    loss = "loss={name: sum, terms: [{name: dpo, weight: 0}, {name: sft}]}"
    train_here(*DPO[1:], loss, "steps=1", "optimizer.clip_grad=0", "optimizer.lr=1")
    reference.assert_close(
        change(load_file("out/model/model.safetensors")), reference.gradient_of("model", objective)[1]
    )


def test_a_run_resumes_with_its_supervised_model_as_the_reference():
    options = [*DPO, "sft={steps: 2, batch_size: 3}", "rollout.prompts_per_step=3", "checkpoint={}"]
    whole = train_here(*options, "steps=3", into="whole")
    train_here(*options, "steps=1")
    assert untimed(train_here(*options, "steps=3")) == untimed(whole)
    assert [line["phase"] for line in whole] == ["sft"] * 2 + ["dpo"] * 3
    assert whole[2]["margin"] == pytest.approx(0, abs=1e-6)
    assert abs(whole[4]["margin"]) > 1e-3


def test_a_set_with_a_reward_is_sampled_beside_one_of_pairs():
    sums = "eval.sets.sums={data: {path: prompts.jsonl}, reward: {name: last_number}, temperature: 0}"
    *_, last = train_here(*DPO, HELD_OUT, sums)
    assert last["eval/score"] == last["eval/sums/reward/mean"]
    assert last["eval/loss"] > 0


def test_pairs_are_not_scored_against_a_reference_that_is_about_to_change():
    lines = train_here(*DPO, HELD_OUT, "eval.every=1", "sft={steps: 1, batch_size: 2}", "steps=1")
    assert [(line["phase"], "eval/score" in line) for line in lines] == [("eval", True), ("sft", False), ("dpo", True)]


@pytest.mark.parametrize(("budget", "share", "dropped"), [(10, True, 1), (15, False, 2)])
def test_a_pair_that_fits_only_apart_is_passed_over(budget, share, dropped):
    lines = train_here(
        *DPO, f"packing={{max_tokens: {budget}, share_prefixes: {share}}}", "rollout.max_new_tokens=null"
    )
    assert lines[-1]["data/dropped"] == dropped


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("data.path=prompts.jsonl", r"None of \['rejected'.*Set data\.rejected_key"),
        ("advantage.name=rloo", "the advantage section has no effect"),
        ("rollout.sglang={}", r"rollout\.sglang has no effect"),
        ("reward.name=math", r"reward\.name has no effect"),
        ("eval={data: {path: held_out.jsonl}, temperature: 0}", "Held-out pairs are not sampled"),
        ("loss={name: sum, terms: [{name: dpo}, {name: grpo}]}", r"no \['advantages'\]"),
    ],
)
def test_what_would_have_no_effect_on_pairs_is_refused(option, message):
    with pytest.raises(InputError, match=message):
        train_here(*DPO, option)
    assert not Path("out").exists()


def test_the_example_is_a_run_on_pairs():
    examples = Path(__file__).parents[2] / "examples"
    config = read_config(examples / "dpo.yaml", [])
    lines = train_here(f"loss={config.loss}", f"data.path={examples.parent / config.data.path}", "steps=1")
    assert (lines[0]["data/rows"], lines[0]["data/dropped"]) == (36, 0)


def test_a_held_out_pair_with_the_token_for_an_image_is_dropped_like_a_training_one(tokenizer, monkeypatch):
    monkeypatch.setattr(Family, "placeholders", {tokenizer.convert_tokens_to_ids("5"): "an image"})
    first, _ = train_here(*DPO, HELD_OUT, "steps=1")
    assert (first["eval/data/rows"], first["eval/data/dropped"]) == (2, 1)
