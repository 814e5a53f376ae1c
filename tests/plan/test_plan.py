import re

import pytest

from megatron_rl.bridges.registry import read_family
from megatron_rl.config import ParallelConfig
from megatron_rl.plan.parameters import Parameters
from tests.support import reference
from tests.support.large_models import save_architectures

RUN = """\
model: {path: Qwen/Qwen3-235B-A22B, recompute: full}
parallel: {tp: 4, pp: 4, cp: 2, dp: 2, ep: 16}
optimizer: {offload: true}
data: {path: absent.jsonl}
rollout:
  prompts_per_step: 64
  samples_per_prompt: 8
  max_new_tokens: 4096
  sglang: {urls: ["http://sampler.invalid:30000"]}
updates_per_rollout: 4
steps: 10
output_dir: out
"""


def row(result, name):
    return [float(cell) for cell in re.search(rf"^  {name}  (.*)$", result.output, re.MULTILINE)[1].split()]


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Qwen/Qwen3-30B-A3B", 30.5),
        ("Qwen/Qwen3-235B-A22B", 235),
        ("zai-org/GLM-4.5", 355),
        ("deepseek-ai/DeepSeek-V3", 671),
    ],
)
def test_parameter_counts_match_the_published_ones(tmp_path, name, billions):
    counted = Parameters(read_family(str(save_architectures(tmp_path) / name)))
    assert counted.total == pytest.approx(billions * 1e9, rel=0.01)


@pytest.mark.parametrize("name", ["qwen2-tied", "qwen2-moe", "mixtral", "granite", "deepseek-lite"])
def test_a_single_rank_holds_the_whole_checkpoint(tiny, name):
    counted = Parameters(read_family(tiny(name)))
    assert counted.base(ParallelConfig(), 0).total == reference.load(tiny(name)).num_parameters()


def test_it_prints_the_pipeline_split_and_the_batch_arithmetic(plan):
    result = plan()
    assert result.exit_code == 0, result.output
    assert [row(result, stage)[0] for stage in "0123"] == [23, 24, 24, 23]
    assert (
        "64 prompts x 8 samples = 512 responses of up to 4096 tokens; an update takes 128 of them, or 64 per DP rank, "
        "in micro-batches of up to 16384 tokens."
    ) in result.output


def test_the_routes_of_prompts_and_of_rollouts_drawn_ahead_are_counted(plan):
    """512 samples of 8,192 tokens, with 94 layers and top 8, have 2.9 GiB."""
    corrected = "loss.corrections='[{name: importance_sampling}]'"
    output = plan(f"data.max_prompt_tokens=4096 rollout.max_staleness=1 {corrected}").output
    assert "holds up to 5.9 GiB of routes, and Ray's object store on its node up to 2.9 GiB more" in output


def test_every_error_is_listed_at_once_with_layouts_that_would_fit(plan):
    result = plan(
        "parallel.tp=3 parallel.ep=5 parallel.dp=4 rollout.max_new_tokens=20000 --nodes 2 "
        "teacher='{path: zai-org/GLM-4.5, parallel: {ep: 7}}'"
    )
    assert result.exit_code == 2
    for message in (
        "tp=3 does not divide the model's 64 attention heads",
        "tp=3 does not divide the 8 GPUs of a node",
        "ep=5 does not divide the model's 128 experts",
        "For the teacher, parallel.ep=7 does not divide the model's 160 experts",
        "max_new_tokens=20000 leaves no room",
        "A teacher section goes with a loss that distills",
        "needs 97 GPUs, but there are 2 nodes of 8",
        "would fit on 96 GPUs",
    ):
        assert message in result.output


@pytest.mark.parametrize(
    ("other", "cause"), [("lora.target_modules=[q_proj]", "LoRA needs"), ("model.layers=local", "model.layers is")]
)
def test_fp8_is_refused_with_what_needs_the_local_layers(plan, other, cause):
    result = plan(f"model.fp8=blockwise {other}")
    assert result.exit_code == 2
    assert cause in " ".join(result.output.split())


def test_a_teacher_on_the_students_ranks_must_take_their_options(plan):
    result = plan("loss.name=gkd teacher.path=openai/gpt-oss-120b moe.experts=sequential")
    assert result.exit_code == 2
    assert "For the teacher, moe.experts='sequential' cannot compute" in result.output


def test_a_run_that_is_too_large_fails_and_each_offered_layout_passes(plan):
    small = "optimizer.offload=false model.recompute=none parallel.dp=1 parallel.ep=8"
    result = plan(small)
    assert result.exit_code == 1
    assert "does NOT fit" in result.output
    offers = re.findall(r"^ +(\S+) GiB  (parallel\..*)$", result.output, re.MULTILINE)
    assert offers
    for peak, overrides in (offers[0], offers[-1]):
        tried = plan(f"{small} {overrides}")
        assert tried.exit_code == 0
        assert row(tried, "train")[0] == float(peak)


def test_offloading_moves_the_optimizer_to_the_host(plan):
    kept, moved = plan("optimizer.offload=false"), plan()
    shard = 235.1e9 / 64 / 2**30  # each weight's state is on exactly one rank
    assert row(kept, "train")[0] - row(moved, "train")[0] == pytest.approx(12 * shard, rel=0.05)
    assert row(moved, "offloaded optimizer and teacher")[0] == pytest.approx(8 * 16 * shard, rel=0.05)
    assert "offloaded optimizer" not in kept.output


def test_a_colocated_sampler_takes_turns_and_another_takes_further_gpus(plan):
    launched = "rollout.sglang='{replicas: 8, tp: 8, colocate: %s, flags: {mem-fraction-static: 0.8}}'"
    together, apart = plan(launched % "true"), plan(launched % "false")
    assert "takes 64 GPUs" in together.output
    assert "takes 128 GPUs" in apart.output
    assert row(together, "generate")[0] == row(apart, "generate")[0] == 64
    weights = row(together, "1")[1]
    assert row(together, "parked while the samplers run")[0] == pytest.approx(8 * weights, abs=0.5)
    assert "parked" not in apart.output
    extra = row(together, "update the sampler")[0] - row(apart, "update the sampler")[0]
    copies = 94 * 2 * 128 * 4096 * 4 + 7 * 94 * 128 * 4096  # a second of each key-value head, and 7 more of the routers
    assert extra == pytest.approx(2 * (235.1e9 + copies) / 8 / 2**30 - row(together, "1")[2], abs=0.3)


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        ("{replicas: 4, tp: 12}", "Make rollout.sglang.tp=12 a multiple of 8"),
        ("{replicas: 4, tp: 3}", "tp=3 does not divide the model's 64 attention heads"),
        ("{replicas: 9, tp: 8, colocate: true}", "72 GPUs, but the policy has 64"),
        ("{replicas: 2, tp: 4}", "109.5 GiB of weights"),
    ],
)
def test_a_sampler_that_cannot_start_is_refused(plan, sampler, message):
    result = plan(f"rollout.sglang='{sampler}'")
    assert result.exit_code == 2
    assert message in result.output


def test_a_critic_and_a_teacher_of_their_own_add_their_gpus(plan):
    result = plan(
        "advantage.name=gae critic.path=Qwen/Qwen3-30B-A3B critic.parallel='{tp: 4, dp: 4, ep: 8}' "
        "teacher.path=Qwen/Qwen3-235B-A22B teacher.parallel='{tp: 4, pp: 2, dp: 2, ep: 8}' teacher.advantage_coef=1"
    )
    assert result.exit_code == 0, result.output
    assert "takes 96 GPUs on 12 nodes" in result.output
    assert 2 * 235e9 / 16 / 2**30 < row(result, "teacher's group")[0] < 40
