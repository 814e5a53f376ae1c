"""In True On-Policy mode the trainer's log-probs are the embedded engine's, and the gradient is right."""

import functools
import re

import pytest
import torch

from megatron_rl import InputError, MegatronWorker
from megatron_rl.losses import GKDLoss, GRPOLoss
from megatron_rl.ranks import on_first_rank
from megatron_rl.rollout import EmbeddedEngine
from tests.support import reference
from tests.support.models import make_samples
from tests.support.on_policy import GRADIENT_TOLERANCE, TEMPERATURE, draw, exact_config, unequal
from tests.support.ranks import on_ranks
from tests.support.workers import PROBE_LR, config, step_gradient, weights

RECOMPUTE = {"model": {"recompute": "full"}}
FSDP = {"backend": "fsdp", "packing": {"max_tokens": 512}}
SMALL_UNSHARED = {"packing": {"share_prefixes": False, "max_tokens": 300, "head_chunk_logits": 1000}}
OVERLAP = {"optimizer": {"name": "sgd", "lr": PROBE_LR, "clip_grad": 0, "overlap": True}}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def case(model, parallel, sections=None, param=pytest.param):
    name = "-".join([model, *(f"{axis}{size}" for axis, size in parallel.items()), *(sections or ())])
    return param(model, {"parallel": parallel, **(sections or {})}, id=name)


LAYOUTS = [
    case("llama3-tied", {}),
    case("moe-mixed", {}, SMALL_UNSHARED),
    case("qwen3", {"tp": 2}),
    case("moe", {"dp": 2, "ep": 2}, RECOMPUTE),
    case("moe-mixed", {"dp": 2}, FSDP | RECOMPUTE),
    case("qwen3", {"tp": 4}, param=slow),
    case("llama3-tied", {"dp": 2}, FSDP, param=slow),
    case("qwen3", {}, FSDP, param=slow),
    case("llama3-tied", {"pp": 2}, param=slow),
    case("qwen3", {"cp": 2}, param=slow),
    case("llama3-tied", {"dp": 2}, param=slow),
    case("moe", {"tp": 2, "ep": 2}, param=slow),
    case("llama3-tied", {"tp": 2, "sequence_parallel": False}, RECOMPUTE, param=slow),
    case("moe-mixed", {"pp": 2, "cp": 2, "ep": 2}, param=slow),
]


def on_its_ranks(options, function):
    size = options.parallel.world_size
    return [function()] if size == 1 else on_ranks(size, function)


@pytest.fixture(scope="module")
def tiny(tiny):
    return functools.partial(tiny, num_hidden_layers=2)


@pytest.fixture(scope="module")
def rollout(tiny):
    @functools.cache
    def sample(name, dtype="bfloat16", *sizes):
        return draw(EmbeddedEngine(tiny(name), dtype=dtype, batch_size=56, true_on_policy=True), *sizes)

    return sample


@pytest.mark.parametrize(("name", "sections"), LAYOUTS)
def test_no_logprob_differs_before_or_after_a_weight_update(tiny, rollout, name, sections):
    path, samples = tiny(name), rollout(name)
    options = exact_config(path, **sections)

    def draw_with(updated):
        engine = EmbeddedEngine(path, true_on_policy=True)
        engine.load_weights([updated], version=1)
        return draw(engine)

    def run():
        with MegatronWorker(options) as worker:
            logprobs, gap = worker.compute_logps(samples), worker.train_step(samples, GRPOLoss())["logprob_gap/max"]
            fresh = on_first_rank(functools.partial(draw_with, weights(worker)))
            after = worker.compute_logps([*samples[:8], *fresh])
        return unequal(logprobs, samples), gap, unequal(after[8:], fresh), unequal(after[:8], samples[:8])

    before, gap, after, stale = on_its_ranks(options, run)[0]
    assert (before, gap, after) == ((0, 1024), 0.0, (0, 1024))
    assert stale[0] > 100  # of 128, so the step did change the weights


def test_with_the_mode_off_most_logprobs_differ_and_a_worker_with_it_on_is_unharmed(tiny, rollout):
    path, ordinary = tiny("moe"), draw(EmbeddedEngine(tiny("moe")))
    with MegatronWorker(exact_config(path, true_on_policy=False)) as plain:
        alone = plain.compute_logps(ordinary)
        with MegatronWorker(exact_config(path)) as exact:
            assert unequal(exact.compute_logps(rollout("moe")), rollout("moe")) == (0, 1024)
            assert torch.equal(torch.cat(plain.compute_logps(ordinary)), torch.cat(alone))
    assert unequal(alone, ordinary)[0] > 500


def test_replayed_routes_in_any_order_and_the_reference_keep_the_logprobs_equal(tiny):
    engine = EmbeddedEngine(tiny("moe", num_experts=8, num_experts_per_tok=3), true_on_policy=True)
    samples = draw(engine, 2, 4, return_routes=True)
    turned = [sample.replace(routed_experts=sample.routed_experts.flip(2)) for sample in samples]
    with MegatronWorker(exact_config(tiny("moe", num_experts=8, num_experts_per_tok=3), **RECOMPUTE)) as worker:
        metrics = worker.train_step(turned, GRPOLoss())
        assert (metrics["logprob_gap/max"], metrics["routing/mismatch"]) == (0, 0)
        assert unequal(worker.compute_ref_logps(samples), samples) == (0, 128)
        worker.update_weights(engine)
        fresh = draw(engine, 2, 4)
        assert unequal(worker.compute_logps(fresh), fresh) == (0, 128)


@pytest.mark.parametrize(("name", "sections"), [*LAYOUTS[:7], *LAYOUTS[-3:], case("moe", {"dp": 2}, OVERLAP, slow)])
def test_in_fp32_no_logprob_differs_and_the_gradient_matches_transformers(tiny, rollout, name, sections):
    """In so small a model, bf16 could round another order of a sum away."""
    options = config(tiny(name), true_on_policy=True, temperature=TEMPERATURE, **sections)
    sampled = rollout(name, "float32", 2, 4, 8)

    def run():
        with MegatronWorker(options) as worker:
            found = unequal(worker.compute_logps(sampled), sampled)
            return found, step_gradient(worker, lambda: worker.train_step(make_samples(), GRPOLoss()))[1]

    found, gradient = on_its_ranks(options, run)[0]
    assert found == (0, 64)
    wanted = reference.gradient(tiny(name), make_samples(), temperature=TEMPERATURE)[1]
    reference.assert_close(gradient, wanted, GRADIENT_TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [GRPOLoss(entropy_coef=0.3), GKDLoss(sft_coef=0.3), GKDLoss(top_k=5)])
def test_the_balance_loss_the_entropy_and_a_teacher_give_the_ordinary_gradient(tiny, loss):
    sections = {"moe": {"aux_loss_coef": 0.5}, "packing": {"max_tokens": 64, "head_chunk_logits": 500}, **RECOMPUTE}

    def gradient(mode):
        options = config(tiny("moe-mixed"), true_on_policy=mode, temperature=TEMPERATURE, **sections)
        with MegatronWorker(options) as worker:
            worker.init_teacher_model(tiny("qwen2"))
            return step_gradient(worker, lambda: worker.train_step(make_samples(), loss))[1]

    reference.assert_close(gradient(True), gradient(False), GRADIENT_TOLERANCE)


def test_a_teacher_and_a_critic_of_another_family_keep_the_ordinary_kernels(tiny):
    samples, other = make_samples(), tiny("qwen2")
    with MegatronWorker(config(tiny("qwen3"), true_on_policy=True)) as worker:
        worker.init_teacher_model(other)
        taught = worker.compute_teacher_logps(samples)
    reference.assert_logprobs_close(taught, reference.logprobs(reference.load(other), samples))
    values = []
    for mode in (False, True):
        with MegatronWorker(config(tiny("qwen2", critic=True), model={"head": "value"}, true_on_policy=mode)) as critic:
            values.append(torch.cat(critic.compute_values(samples)))
    assert torch.equal(*values)


@pytest.mark.parametrize(
    ("name", "sections", "named"),
    [
        ("qwen2", {}, "model_type='qwen2' (covered: 'llama', 'qwen3', 'qwen3_moe')"),
        ("qwen3-yarn", {}, "rope_type='yarn'"),
        ("qwen3", {"lora": {"r": 2}}, "lora"),
        ("qwen3", {"model": {"dtype": "bfloat16", "fp8": "blockwise"}}, "model.fp8='blockwise'"),
        ("qwen3", {"model": {"layers": "transformer_engine"}}, "model.layers='transformer_engine'"),
        ("qwen3", {"parallel": {"tp": 3}}, "parallel.tp=3"),
        ("qwen3", {"packing": {"max_tokens": 600000}, "parallel": {"cp": 2}}, "parallel.cp = 1200000"),
        ("moe", {"parallel": {"dp": 2, "etp": 2}}, "parallel.etp=2"),
        ("moe", {"moe": {"dispatcher": "allgather", "experts": "sequential"}}, "'alltoall'); moe.experts='sequential'"),
    ],
)
def test_a_worker_refuses_by_name_what_is_not_covered(tiny, name, sections, named):
    with pytest.raises(InputError, match=f"true_on_policy does not cover .*{re.escape(named)}"):
        MegatronWorker(config(tiny(name), true_on_policy=True, **sections))


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, "attention_bias=True .* mlp_bias=True"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("qwen3", {"head_dim": 264}, "head_dim=264"),
        ("moe", {"use_sliding_window": True, "sliding_window": 8}, "sliding_window=8"),
        ("moe", {"moe_intermediate_size": 12}, "moe_intermediate_size=12"),
    ],
)
def test_the_engine_refuses_by_name_what_is_not_covered(tiny, name, changes, named):
    with pytest.raises(InputError, match=f"true_on_policy does not cover {named}"):
        EmbeddedEngine(tiny(name, **changes), true_on_policy=True)


def test_the_engine_refuses_a_sequence_that_is_too_long_for_the_kernels(tiny):
    with pytest.raises(InputError, match=r"prompts\[1\] .* 1048577 tokens.* up to 1048576"):
        EmbeddedEngine(tiny("llama"), true_on_policy=True).generate([[3], [3, 4]], max_new_tokens=2**20 - 1)
