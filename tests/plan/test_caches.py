"""What `plan` says of launched samplers, against arithmetic on the models' published sizes.

tests/sglang/test_plan_sizes.py compares the same code with the models that SGLang builds.
"""

import re
import shlex

import pytest
from typer.testing import CliRunner

from megatron_rl.cli import app
from megatron_rl.plan.job import Hardware, Job
from megatron_rl.trainer.config_file import read_config
from tests.support.large_models import save_architectures

GIB = 2**30
QWEN, GLM, DEEPSEEK = "Qwen/Qwen3-235B-A22B", "zai-org/GLM-4.5", "deepseek-ai/DeepSeek-V3"
RUN = """\
model: {path: Qwen/Qwen3-235B-A22B, recompute: full}
parallel: {tp: 4, pp: 4, cp: 2, dp: 2, ep: 16}
optimizer: {offload: true}
data: {path: absent.jsonl}
rollout: {prompts_per_step: 64, max_new_tokens: 8192}
steps: 10
output_dir: out
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(save_architectures(tmp_path))
    (tmp_path / "run.yaml").write_text(RUN)


def plan(sampler, more=""):
    return CliRunner().invoke(app, ["plan", "run.yaml", f"rollout.sglang={{{sampler}}}", *shlex.split(more)])


def replica(model, sampler, *more):
    run = read_config("run.yaml", [f"model.path={model}", f"rollout.sglang={{{sampler}}}", *more])
    return Job.read(run, Hardware()).replica


@pytest.mark.parametrize(
    ("model", "sampler", "token_bytes"),
    [
        (QWEN, "tp: 8", 94 * 2 * 128 * 2),  # one of the four key-value heads, on two GPUs each
        (QWEN, "tp: 16, attention_dp: 8", 94 * 2 * 256 * 2),
        (QWEN, "tp: 8, flags: {kv_cache_dtype: fp8_e4m3}", 94 * 2 * 128),
        (DEEPSEEK, "tp: 32, flags: {load_format: dummy}", 61 * (512 + 64) * 2),  # the whole latent on every GPU
        ("openai/gpt-oss-120b", "tp: 8", (18 + 0.8 * 18) * 2 * 64 * 2),
    ],
)
def test_a_token_takes_its_keys_and_values_on_a_gpu(model, sampler, token_bytes):
    found = replica(model, sampler)
    assert found.cache.tokens == pytest.approx(found.cache_bytes / token_bytes, abs=1)


def test_fsdp_plans_the_same_sampler_without_weight_rules():
    sampler = "tp: 16, ep: 16, attention_dp: 4"
    by_rules, without = replica(QWEN, sampler), replica(QWEN, sampler, "backend=fsdp", "parallel={dp: 64}")
    assert without.cache.tokens == pytest.approx(by_rules.cache.tokens, rel=0.02)


def test_attention_dp_copies_the_attention_and_the_embedding():
    attention, embedding = 94 * 4096 * 128 * (2 * 64 + 2 * 4), 151936 * 4096
    more = (
        replica(QWEN, "tp: 16, attention_dp: 16").weight_bytes - replica(QWEN, "tp: 16, attention_dp: 4").weight_bytes
    )
    assert more == pytest.approx(2 * (attention + embedding) * 3 / 4, rel=1e-3)


def test_an_fp8_checkpoint_is_served_in_fp8_unless_the_servers_start_empty(tmp_path):
    model = save_architectures(tmp_path / "short", num_hidden_layers=4) / DEEPSEEK
    fp8, bf16 = (replica(model, f"tp: 16, ep: 16, flags: {flags}") for flags in ("{}", "{load_format: dummy}"))
    mlps = 3 * 7168 * (3 * 18432 + 257 * 2048)
    divided, whole = 128 * (1536 * 192 + 512 * 256 + 128 * 7168), 7168 * (1536 + 576)  # of a layer's attention
    assert bf16.weight_bytes - fp8.weight_bytes == pytest.approx((mlps + 4 * divided) / 16 + 4 * whole, rel=1e-3)


def test_recurrent_states_bound_the_sequences_of_a_hybrid():
    found = replica("Qwen/Qwen3.5-397B-A17B", "tp: 32, attention_dp: 8, flags: {max_mamba_cache_size: 400}")
    assert found.at_once(100) == 400 // 5


def test_it_prints_the_cache_beside_what_a_step_asks_and_the_waves():
    result = plan("replicas: 2, tp: 16, ep: 16, attention_dp: 4, flags: {max_total_tokens: 100000}")
    assert result.exit_code == 0, result.output
    assert "each on 2 nodes" in result.output
    assert "takes 96 GPUs on 12 nodes" in result.output
    assert "caches 400,000 tokens, and a step may ask it for 2,097,152: 256 sequences of 8192 tokens" in result.output
    assert "It runs 48 of that length at once, so a step needs up to 6 waves." in result.output


def test_a_cache_that_cannot_hold_the_longest_sequence_is_refused_and_the_offer_passes():
    small = "replicas: 8, tp: 8, colocate: true, flags: {mem_fraction_static: 0.748}"
    result = plan(small)
    assert (result.exit_code, "cannot hold one sequence of 16,384 tokens" in result.output) == (2, True), result.output
    assert plan(small, re.search("would start:\n(.*)", result.output)[1]).exit_code == 0
    limited = "tp: 8, flags: {max_total_tokens: 9000}"
    assert [plan(limited, f"data.max_prompt_tokens={tokens}").exit_code for tokens in (808, 809)] == [0, 2]


@pytest.mark.parametrize("section", ["rollout", "eval"])
def test_the_cache_must_hold_a_held_out_response_that_is_over_the_token_budget(section):
    options = f"steps=0 eval.data.path=held.jsonl data.max_prompt_tokens=1000 {section}.max_new_tokens=30000"
    results = [plan(f"tp: 8, flags: {{max_total_tokens: {tokens}}}", options) for tokens in (31_000, 30_999)]
    assert [result.exit_code for result in results] == [0, 2]
    assert "cannot hold one sequence of 31,000 tokens" in results[1].output


@pytest.mark.parametrize(
    ("model", "sampler", "message"),
    [
        (GLM, "tp: 64, ep: 32", "tp=64 does not divide the model's 96 attention heads"),
        (GLM, "tp: 24, attention_dp: 2", "tp / attention_dp=12 does not divide the model's 8 key-value heads"),
        (GLM, "tp: 64, ep: 64, attention_dp: 8", "ep=64 does not divide the model's 160 experts"),
        (GLM, "tp: 256, ep: 32, attention_dp: 32", "above the model's 160 experts"),
        (GLM, "tp: 32, attention_dp: 4, flags: {ep_size: 64}", "ep=64 does not divide"),
    ],
)
def test_sizes_that_sglang_cannot_divide_are_named(model, sampler, message):
    assert message in "\n".join(replica(model, sampler).layout_problems())
