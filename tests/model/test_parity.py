"""Log-probs and whole gradients against transformers, in every layout."""

import functools

import pytest
import torch
from safetensors.torch import load_file

from megatron_rl import MegatronWorker
from megatron_rl.losses import GRPOLoss
from tests.support import reference
from tests.support.models import MODELS, make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import config, step_gradient, weights

SAMPLES = make_samples()
REDUCTIONS = ("token_mean", "sequence_mean", "sequence_sum")
# Per micro-batch: one or two samples; a divided group; everything.
BUDGETS = (16, 28, 400)

LAYOUTS = {
    "single": ("qwen3", {}),
    "dp2": ("qwen3", {"dp": 2}),
    "dp3": ("llama", {"dp": 3}),
    "tp2": ("qwen3-tied", {"tp": 2, "sequence_parallel": False}),
    "tp2-sp": ("qwen3", {"tp": 2}),
    "tp2-sp-bias": ("qwen2", {"tp": 2}),
    "tp4-over-2-kv-heads": ("qwen3", {"tp": 4}),
    "pp2": ("llama", {"pp": 2}),
    "pp2-tied": ("llama3-tied", {"pp": 2}),
    "pp3-uneven": ("qwen3-5-layers", {"pp": 3}),
    "pp2-vpp2": ("qwen2-tied", {"pp": 2, "vpp": 2}),
    "pp2-vpp2-uneven": ("qwen3-5-layers", {"pp": 2, "vpp": 2}),
    "cp2": ("qwen3", {"cp": 2}),
    "cp4": ("llama3-tied", {"cp": 4}),
    "tp2-cp2": ("qwen3", {"tp": 2, "cp": 2}),
    "pp2-dp2-tied": ("qwen3-tied", {"pp": 2, "dp": 2}),
    "ep2": ("moe", {"dp": 2, "ep": 2}),
    "ep2-over-cp": ("moe-mixed", {"cp": 2, "ep": 2}),
    "moe-tp2-copied-experts": ("moe", {"tp": 2}),
    "tp2-ep2": ("moe-tied", {"tp": 2, "ep": 2}),
    "dp2-etp2": ("moe", {"dp": 2, "etp": 2}),
    "tp2-dp2-ep2-etp2": ("moe", {"tp": 2, "dp": 2, "ep": 2, "etp": 2}),
    "pp2-ep2-dense-layers": ("moe-mixed", {"pp": 2, "vpp": 2, "dp": 2, "ep": 2}),
    "8-ranks": ("moe-tied", {"tp": 2, "pp": 2, "vpp": 2, "cp": 2, "ep": 2}),
    "8-ranks-dp": ("moe", {"tp": 2, "cp": 2, "dp": 2, "ep": 4}),
}
LARGE_FAMILIES = ["mixtral", "qwen2-moe", "granite", "glm", "deepseek", "deepseek-lite"]
FAMILY_LAYOUTS = {
    "tp2-cp2-ep2-etp2": {"tp": 2, "cp": 2, "ep": 2, "etp": 2},
    "tp2-pp2-cp2-ep4": {"tp": 2, "pp": 2, "cp": 2, "ep": 4},
}


@functools.cache
def expected(path, reduction):
    return reference.gradient(path, SAMPLES, reduction=reduction)


def measure(worker_config, reduction):
    with MegatronWorker(worker_config) as worker:
        loaded, logprobs = weights(worker), worker.compute_logps(SAMPLES)
        return (
            loaded,
            logprobs,
            *step_gradient(worker, lambda: worker.train_step(SAMPLES, GRPOLoss(reduction=reduction))),
        )


def check(path, reduction, result):
    loaded, logprobs, metrics, gradient = result
    loss, wanted = expected(path, reduction)
    torch.testing.assert_close(loaded, load_file(f"{path}/model.safetensors"), rtol=0, atol=0)
    reference.assert_logprobs_close(logprobs, reference.logprobs(reference.load(path), SAMPLES))
    reference.assert_close(gradient, wanted)
    assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
    assert metrics["grad_norm"] == pytest.approx(reference.norm(wanted), rel=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_match_transformers(tiny, layout):
    """Sharing on and off each meet every reduction and every budget, and each reduction meets recomputation."""
    name, parallel = LAYOUTS[layout]
    path, cases = tiny(name), []
    for turn, share in enumerate((True, False)):
        for number, reduction in enumerate(REDUCTIONS):
            packing = {"max_tokens": BUDGETS[(number + turn) % 3] // parallel.get("cp", 1), "share_prefixes": share}
            model = {"recompute": "full" if (number + turn) % 2 else "none"}
            cases.append((config(path, parallel=parallel, packing=packing, model=model), reduction))
    ranks = on_ranks(cases[0][0].parallel.world_size, lambda: [measure(*case) for case in cases])
    for (_, reduction), result in zip(cases, ranks[0], strict=True):
        check(path, reduction, result)
    for results in ranks[1:]:
        torch.testing.assert_close(results, ranks[0], rtol=0, atol=0)


@pytest.mark.parametrize("layout", FAMILY_LAYOUTS)
def test_the_large_families_match_transformers_in_mixed_layouts(tiny, subtests, layout):
    parallel, paths = FAMILY_LAYOUTS[layout], {name: tiny(name) for name in LARGE_FAMILIES}
    model = {"recompute": "full" if "pp" in parallel else "none"}
    cases = [config(path, parallel=parallel, packing={"max_tokens": 14}, model=model) for path in paths.values()]
    results = on_ranks(cases[0].parallel.world_size, lambda: [measure(case, "token_mean") for case in cases])[0]
    for (name, path), result in zip(paths.items(), results, strict=True):
        with subtests.test(name):
            check(path, "token_mean", result)


@pytest.mark.parametrize(
    ("moe", "parallel"),
    [
        ({"experts": "sequential"}, {"tp": 2, "dp": 2, "ep": 2, "etp": 2}),
        ({"dispatcher": "allgather"}, {"tp": 2, "cp": 2, "ep": 2, "etp": 2}),
    ],
    ids=["sequential", "allgather"],
)
def test_moe_options_leave_the_gradient_alone(tiny, moe, parallel):
    options = config(tiny("qwen2-moe"), parallel=parallel, moe=moe, packing={"max_tokens": 28})
    check(tiny("qwen2-moe"), "token_mean", on_ranks(4, lambda: measure(options, "token_mean"))[0])


@pytest.mark.parametrize("name", MODELS)
def test_every_family_matches_transformers(tiny, name):
    check(tiny(name), "token_mean", measure(config(tiny(name)), "token_mean"))
