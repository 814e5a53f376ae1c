"""Tiny versions of the example configs, and the trainer's other modes, on one Ray instance."""

import json
import shutil
from pathlib import Path
from statistics import fmean
from unittest import mock

import pytest
import transformers
from safetensors.torch import load_file

from megatron_rl import InputError
from megatron_rl.bridges.registry import FAMILIES
from megatron_rl.compat.ray import loopback_ray
from megatron_rl.trainer.config_file import read_config
from megatron_rl.trainer.loop import train
from tests.support import reference
from tests.support.architectures import save_architecture
from tests.support.models import VOCAB, save_model
from tests.support.runs import in_this_process, make_run_folder, read_metrics, save_tokenizer

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = ["model.path=model", "device=cpu", "data.path=prompts.jsonl", "output_dir=out", "rollout.max_new_tokens=4"]
REWARD = "reward.name=tests.support.rewards:small_numbers"
SERVED = "teacher.sglang.urls=['http://127.0.0.1:1']"  # refused before it is asked


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    with loopback_ray(), in_this_process():
        yield


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(make_run_folder(tmp_path))
    save_tokenizer(save_model(tmp_path / "teacher", "qwen3", hidden_size=24, initializer_range=0.4))
    rows = [{"prompt": f"say {n}", "response": f"{n} {n}", "hint": f"{n} {n} say {n}"} for n in range(5)]
    Path("prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def start(config, *overrides):
        train(read_config(EXAMPLES / config, [*TINY, *overrides]))
        return read_metrics(tmp_path / "out")

    return start


def column(lines, name):
    return [line[name] for line in lines]


def test_distillation_from_prompts_alone_is_the_same_with_the_teacher_in_its_own_group(run):
    options = [
        "teacher.path=teacher",
        "optimizer.lr=1e-2",
        "rollout.samples_per_prompt=1",
        "rollout.prompts_per_step=32",
    ]
    colocated = column(run("distill.yaml", *options, "teacher.offload=true", "steps=20"), "divergence")
    apart = column(run("distill.yaml", *options, "teacher.parallel={tp: 2}", "steps=2"), "divergence")
    assert fmean(colocated[-3:]) < 0.85 * fmean(colocated[:3])
    assert apart == pytest.approx(colocated[:2], rel=1e-4)


@mock.patch.dict(FAMILIES)
def test_lora_on_a_family_from_outside_saves_an_adapter_that_a_later_run_starts_from(run, tmp_path):
    shutil.copy(EXAMPLES / "custom_family.py", tmp_path)
    save_tokenizer(save_model(tmp_path / "seed", "llama", model_type="seed_oss", head_dim=8, pad_token_id=None))
    options = [REWARD, "model.path=seed", "families=['custom_family:SeedOss']", "optimizer.lr=1e-2", "steps=2"]
    lines = run("demo.yaml", *options, "lora={r: 2, target_modules: all-linear}")
    assert lines[1]["logprob_gap/max"] < 1e-4
    assert all(factor.any() for factor in load_file("out/adapter/adapter_model.safetensors").values())
    with pytest.raises(InputError, match="reads out/adapter and would also write there"):
        run("demo.yaml", *options, "lora=out/adapter")
    run("demo.yaml", *options, "lora=out/adapter", "output_dir=next", "optimizer.lr=0", "steps=1")
    assert Path("next/model/model.safetensors").read_bytes() == Path("out/model/model.safetensors").read_bytes()


def test_self_distillation_on_a_mix_of_sampled_and_ready_made_responses(run):
    options = [
        "teacher={}",
        "data.teacher_prompt_key=hint",
        "rollout.on_policy_fraction=0.5",
        "loss.sft_coef=1",
        "steps=3",
    ]
    lines = run("distill.yaml", *options)
    assert 0 < fmean(column(lines, "response/ready_made_fraction")) < 1
    assert all(line["loss"] > line["divergence"] > 0 and line["logprob_gap/max"] < 1e-4 for line in lines)


def test_the_teacher_alone_can_supply_the_advantage(run):
    options = [
        "teacher={path: teacher, advantage_coef: 1}",
        "rollout.samples_per_prompt=1",
        "rollout.prompts_per_step=64",
    ]
    lines = run("demo.yaml", *options, "optimizer.lr=1e-2", "steps=20")
    reverse_kl = column(lines, "loss")  # on-policy, the loss is minus the mean advantage
    assert fmean(reverse_kl[-3:]) < 0.8 * fmean(reverse_kl[:3])


def test_sft_then_grpo_with_two_updates_per_rollout(run):
    lines = run("sft_then_grpo.yaml", REWARD, "sft.lr=1e-2", "sft.steps=6", "optimizer.lr=1e-3", "steps=2")
    assert (column(lines, "phase"), column(lines, "step")) == (["sft"] * 6 + ["rl"] * 2, list(range(1, 9)))
    assert lines[5]["loss"] < 0.7 * lines[0]["loss"]
    assert lines[6]["logprob_gap/max"] < 1e-4  # the sampler has the supervised weights
    assert 0 < lines[6]["kl"] < 0.05  # the reference is the supervised model, and the second update has left it
    assert lines[6]["ratio"] != 1


def test_ppo_warms_the_critic_up_and_learns(run):
    lines = run(
        "ppo.yaml", REWARD, "optimizer.lr=1e-2", "critic.optimizer.lr=1e-2", "critic.parallel={tp: 2}", "steps=16"
    )
    assert ["grad_norm" in line for line in lines] == [False] * 2 + [True] * 14
    assert (lines[2]["reward/kl"], lines[0]["critic/value"]) == (0, 0)
    assert lines[-1]["reward/kl_coef"] != 0.005
    assert fmean(column(lines[-3:], "reward/mean")) > lines[0]["reward/mean"] + 0.3
    assert lines[-1]["critic/value"] > 0.3


@pytest.mark.parametrize(
    "options",
    [
        ["loss={name: opmd}", "advantage={name: opmd, baseline: logavgexp}"],
        [
            "loss={name: sum, terms: [{name: gspo}, {name: sft, weight: 0.01}]}",
            "advantage={name: rloo, kl_coef: 0.001}",
        ],
        ["loss={name: cispo, corrections: [{name: importance_sampling}]}", "advantage.name=reinforce_pp"],
    ],
    ids=["opmd", "gspo+sft-rloo", "cispo-reinforce++"],
)
def test_other_objectives_learn_by_config_alone(run, options):
    rewards = column(run("demo.yaml", REWARD, "optimizer.lr=1e-2", "steps=12", *options), "reward/mean")
    assert fmean(rewards[-3:]) > rewards[0] + 0.3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "Every advantage would be 0"),
        ([REWARD, "rollout.samples_per_prompt=1"], "at least 2 rollout.samples_per_prompt"),
        (["loss={name: gkd}"], "A teacher section goes with"),
        ([REWARD, "teacher.path=teacher"], "A teacher section goes with"),
        ([REWARD, "rollout.on_policy_fraction=0.5"], "Ready-made responses have no advantages"),
        (["advantage.name=gae"], "need each other"),
        (["advantage.lam=0.5"], "lam has no effect"),
        (["updates_per_rollout=5"], "Each update needs a whole group"),
        (["output_dir=."], "would also write there"),
        (["loss={name: value}"], "ValueLoss cannot run in this trainer"),
        ([REWARD, "rollout.max_new_tokens=9000"], "leaves no room for a prompt"),
        (["rollout.max_staleness=1", "rollout.sglang.colocate=true"], "needs servers with GPUs of their own"),
        (["rollout.sglang={urls: ['http://127.0.0.1:1'], tp: 2}"], "tp has no effect on the running servers"),
        (["rollout.sglang.flags={api-key: secret}"], "api_key cannot be passed through"),
        (["rollout.sglang.adapter_only=true"], "needs a lora section"),
        ([REWARD, "rollout.function=tests.support.runs:read_metrics"], "must be an `async def`"),
        ([SERVED, "loss={name: gkd}"], "needs the loss gkd with a top_k"),
        ([SERVED, "loss={name: gkd, top_k: 4, temperature: 2}"], "temperature=2.0 cannot be honoured"),
        ([SERVED, "teacher.advantage_coef=1", "temperature=0.5"], "temperature=0.5 cannot be honoured"),
    ],
)
def test_a_run_that_could_not_work_is_refused_before_it_starts(run, options, message):
    with pytest.raises(InputError, match=message):
        run("demo.yaml", *options)
    assert not Path("out/metrics.jsonl").exists()


def test_a_moe_trains_on_the_samplers_routes(run):
    save_tokenizer(save_model("moe", "moe"))
    lines = run("demo.yaml", REWARD, "model.path=moe", "parallel={dp: 2, ep: 2}", "steps=2")
    assert column(lines, "routing/mismatch") == [0, 0]  # both are in fp32
    assert max(column(lines, "logprob_gap/max")) < 1e-4


def test_a_moe_trains_on_its_routes_beside_a_dense_critic(run):
    save_tokenizer(save_model("moe", "moe"))
    [line] = run("ppo.yaml", REWARD, "model.path=moe", "critic={path: model, parallel: {dp: 2}}", "steps=1")
    assert (line["routing/mismatch"], line["critic/grad_norm"] > 0) == (0, True)


def test_colocation_refuses_an_allocator_under_which_memory_cannot_be_released(run, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64,expandable_segments:True")
    with pytest.raises(InputError, match="PYTORCH_CUDA_ALLOC_CONF has expandable_segments"):
        run("demo_sglang.yaml")


def test_a_base_model_stops_at_the_templates_end_token_in_the_run_and_in_transformers(run):
    tokenizer = save_tokenizer(Path("model"))
    vocabulary = json.loads(Path("model/tokenizer.json").read_text())
    vocabulary["model"]["vocab"]["<end>"] = vocabulary["model"]["vocab"].pop("9")
    Path("model/tokenizer.json").write_text(json.dumps(vocabulary))
    Path("model/chat_template.jinja").write_text(tokenizer.chat_template.replace("{% endfor", "<end> {% endfor"))
    Path("prompts.jsonl").write_text(json.dumps({"prompt": "say 1", "response": "2", "answer": 2}))
    options = ["sft={steps: 20, batch_size: 1, lr: 0.01}", "steps=0", "eval={data: {path: prompts.jsonl}, top_k: 1}"]
    *_, last = run("sft_then_grpo.yaml", *options, "data.system_prompt=null", "reward.name=last_number")
    assert (last["eval/seen/reward/mean"], last["eval/seen/response/mean_tokens"]) == (1, 2)
    saved = transformers.AutoTokenizer.from_pretrained("out/model")
    prompt = saved.apply_chat_template([{"role": "user", "content": "say 1"}], add_generation_prompt=True)["input_ids"]
    assert saved.convert_ids_to_tokens(reference.greedy(reference.load("out/model"), prompt, 6)) == ["2", "<end>"]


def test_a_reward_model_with_less_padding_than_the_policy_is_its_critic(run):
    save_tokenizer(save_model(Path("padded"), "llama", vocab_size=2 * VOCAB))
    save_tokenizer(save_model(Path("reward"), "llama", critic=True))
    [line] = run("ppo.yaml", REWARD, "model.path=padded", "critic.path=reward", "steps=1")
    assert line["critic/value"] != 0


@pytest.mark.slow
def test_fsdp_trains_a_recurrent_model_on_ray_with_a_critic_and_resumes_on_one_rank(run, tmp_path):
    save_tokenizer(save_architecture(tmp_path / "hybrid", "nemotron_h"))
    options = [REWARD, "model.path=hybrid", "backend=fsdp", "packing.max_tokens=64", "optimizer.lr=1e-2"]
    options += ["checkpoint={}", "critic.warmup_steps=0"]
    run("ppo.yaml", *options, "parallel.dp=2", "steps=8")
    lines = run("ppo.yaml", *options, "steps=10")
    rewards = column(lines, "reward/mean")
    assert len(rewards) == 10
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.1
    assert max(column(lines, "logprob_gap/max")) < 1e-3
