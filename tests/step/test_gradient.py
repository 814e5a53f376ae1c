"""The ways in which a gradient goes silently wrong when a step is cut, masked, skipped or accumulated."""

import gc
import math
import weakref

import pytest
import torch
import torch.distributed as dist

from megatron_rl import MegatronWorker, Sample
from megatron_rl.losses import OPSM, GRPOLoss, LossOutput, Metric
from tests.support import reference
from tests.support.losses import loss_from
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.strategies import conversations
from tests.support.workers import config, step_gradient, train_once, weights

SAMPLES = make_samples()


def train_on_ranks(path, samples, loss, **sections):
    options = config(path, **sections)
    return on_ranks(options.parallel.world_size, lambda: train_once(options, samples, loss))[0]


@pytest.mark.parametrize(("reduction", "wanted"), [("token_mean", 2.5), ("sequence_mean", 2.0), ("sequence_sum", 5.0)])
@pytest.mark.parametrize(
    "cut", [{}, {"packing": {"max_tokens": 4}}, {"parallel": {"dp": 2}}], ids=["one", "two", "dp2"]
)
def test_loss_and_metrics_do_not_depend_on_the_cut(tiny, reduction, wanted, cut):
    def forward(policy, batch):
        values = batch.extra["value"]
        metrics = {name: Metric(values, name) for name in ("mean", "sequence_mean", "sum", "max", "min")}
        return LossOutput(values + policy.logprobs - policy.logprobs.detach(), {**metrics, "scalar": values.mean()})

    samples = [
        Sample(prompt=[3, 4, 5], response=[6], extra={"value": 1.0}),
        Sample(prompt=[7], response=[8, 9, 2], extra={"value": [3.0, 3.0, 3.0]}),
    ]
    metrics, gradient = train_on_ranks(tiny("qwen3"), samples, loss_from(forward, reduction=reduction), **cut)
    names = ("loss", "mean", "sequence_mean", "sum", "max", "min", "scalar")
    assert [metrics[name] for name in names] == pytest.approx([wanted, 2.5, 2, 10, 3, 1, 2.5])
    reference.assert_close(gradient, reference.gradient(tiny("qwen3"), samples, reference.chosen, reduction)[1])


@pytest.mark.parametrize("parallel", [{"cp": 2}, {"cp": 4}, {"dp": 4}], ids=str)
def test_ranks_without_a_trained_token_still_take_part(tiny, parallel):
    def forward(policy, batch):
        return LossOutput(policy.logprobs, {f"only-on-rank-{dist.get_rank()}": policy.logprobs})

    samples = [Sample(prompt=[1, 2, 3, 4, 5, 6, 7], response=[8])]
    metrics, gradient = train_on_ranks(tiny("qwen3"), samples, loss_from(forward), parallel=parallel)
    reference.assert_close(gradient, reference.gradient(tiny("qwen3"), samples, reference.chosen)[1])
    assert metrics["only-on-rank-0"] == pytest.approx(metrics["loss"])


@pytest.mark.parametrize(
    "cut",
    [{}, {"parallel": {"cp": 2, "tp": 2}}, {"parallel": {"dp": 2}, "packing": {"max_tokens": 76}}],
    ids=["one", "cp2-tp2", "dp2"],
)
def test_a_system_prompt_and_earlier_turns_are_computed_once(tiny, cut):
    samples = conversations()
    metrics, gradient = train_on_ranks(tiny("qwen3"), samples, GRPOLoss(), **cut)
    reference.assert_close(gradient, reference.gradient(tiny("qwen3"), samples)[1])
    sequences = [torch.cat([sample.prompt, sample.response]).tolist() for sample in samples]
    distinct = len({tuple(tokens[:end]) for tokens in sequences for end in range(1, len(tokens))})
    # Two ranks each need the system prompt, and two packs of each then repeat it with the task and the opening.
    assert metrics["tokens/computed"] == distinct + (19 + 2 * 53 if "packing" in cut else 0)


def test_filler_keeps_expert_ranks_in_step(tiny):
    samples = [
        Sample(prompt=[index + 2] * 3, response=[5, 9, 4, 7, index], advantages=index - 0.5) for index in range(3)
    ]
    cut = {"parallel": {"dp": 2, "ep": 2}, "packing": {"max_tokens": 8}}
    metrics, gradient = train_on_ranks(tiny("moe"), samples, GRPOLoss(), **cut)
    reference.assert_close(gradient, reference.gradient(tiny("moe"), samples)[1])
    assert metrics["tokens/trained"] == 15


@pytest.mark.parametrize("parallel", [{"cp": 2}, {"cp": 2, "pp": 2}, {"dp": 2}], ids=str)
def test_sequence_and_group_statistics_span_the_ranks(tiny, parallel):
    def forward(policy, batch):
        values = batch.sequence_mean(policy.logprobs).square() * batch.group_sum(policy.logprobs / 20).exp()
        return batch.per_sequence(values)

    def objective(model):
        own = [reference.chosen(reference.distribution(model, s), s)[reference.mask_of(s) == 1] for s in SAMPLES]
        groups = [sum(x.sum() for x, s in zip(own, SAMPLES, strict=True) if s.group == g) for g in range(5)]
        terms = [x.mean() ** 2 * (groups[s.group] / 20).exp() for x, s in zip(own, SAMPLES, strict=True) if len(x)]
        return sum(terms) / len(SAMPLES)

    loss = loss_from(forward, reduction="sequence_mean", whole_groups=True)
    cut = {"parallel": parallel, "packing": {"max_tokens": 24 // parallel.get("cp", 1)}}
    _, gradient = train_on_ranks(tiny("qwen3"), SAMPLES, loss, **cut)
    reference.assert_close(gradient, reference.gradient_of(tiny("qwen3"), objective)[1])


@pytest.mark.parametrize("reduction", ["token_mean", "sequence_mean"])
def test_several_calls_equal_one_on_all_their_samples(tiny, reduction):
    options, loss = config(tiny("qwen3-tied"), parallel={"dp": 2, "tp": 2}), GRPOLoss(reduction=reduction)

    def run():
        with MegatronWorker(options) as worker:
            worker.forward_backward(SAMPLES[:1], loss)
            worker.compute_logps(SAMPLES)
            worker.forward_backward(SAMPLES[1:], loss)
            return step_gradient(worker, worker.optimizer_step)

    metrics, gradient = on_ranks(4, run)[0]
    value, wanted = reference.gradient(tiny("qwen3-tied"), SAMPLES, reduction=reduction)
    reference.assert_close(gradient, wanted)
    assert metrics["loss"] == pytest.approx(value, rel=1e-5)


def test_skipped_samples_are_not_computed_but_count_in_the_denominator(tiny):
    samples = [Sample(prompt=[1, 2], response=[3, 4], advantages=1), Sample(prompt=[5], response=[6] * 9, advantages=0)]
    metrics, gradient = train_once(config(tiny("qwen3")), samples, GRPOLoss())
    assert (metrics["samples/skipped"], metrics["tokens/computed"], metrics["tokens/trained"]) == (1, 3, 11)
    reference.assert_close(gradient, reference.gradient(tiny("qwen3"), samples)[1])


@pytest.mark.parametrize("parallel", [{"dp": 2}, {"tp": 2, "cp": 2, "pp": 2}], ids=str)
def test_every_term_of_grpo_at_a_temperature_after_the_policy_has_moved(tiny, tmp_path, parallel):
    """Dual clip, OPSM, entropy and a KL term whose reference pass the worker runs itself."""
    loss = GRPOLoss(dual_clip=1.5, kl_coef=0.3, entropy_coef=0.1, corrections=(OPSM(delta=0.3),))
    options = config(tiny("qwen3"), parallel=parallel, temperature=0.7, packing={"head_chunk_logits": 111})

    def run():
        with MegatronWorker(options) as worker:
            worker.forward_backward(SAMPLES, GRPOLoss())
            worker.optimizer_step(lr=0.05)
            worker.save_hf(tmp_path)
            scores = worker.compute_logps(SAMPLES), worker.compute_ref_logps(SAMPLES)
            return *scores, *step_gradient(worker, lambda: worker.train_step(SAMPLES, loss))

    logprobs, ref_logprobs, metrics, gradient = on_ranks(options.parallel.world_size, run)[0]
    initial = reference.load(tiny("qwen3")).requires_grad_(False)
    reference.assert_logprobs_close(logprobs, reference.logprobs(reference.load(tmp_path), SAMPLES, 0.7))
    reference.assert_logprobs_close(ref_logprobs, reference.logprobs(initial, SAMPLES, 0.7))

    def token_loss(logprobs, sample):
        own, mask, advantages = reference.chosen(logprobs, sample), reference.mask_of(sample), sample.advantages
        clipped = reference.clipped_surrogate(logprobs, sample)
        clipped = torch.where(advantages < 0, torch.minimum(clipped, -1.5 * advantages), clipped)
        drift = ((sample.rollout_logprobs - own) * mask).sum() / mask.sum()
        gap = reference.chosen(reference.distribution(initial, sample, 0.7), sample) - own
        entropy = -(logprobs.exp() * logprobs).sum(-1)
        return clipped * ~((advantages < 0) & (drift > 0.3)) + 0.3 * (gap.exp() - 1 - gap) - 0.1 * entropy

    reference.assert_close(gradient, reference.gradient(tmp_path, SAMPLES, token_loss, temperature=0.7)[1])
    assert min(metrics["opsm_fraction"], metrics["clip_fraction"], metrics["kl"]) > 0


def test_logprobs_of_other_ids_are_differentiable_across_shards(tiny):
    samples = [s.replace(extra={"ids": torch.stack([s.response, (s.response + 19) % 37], 1)}) for s in SAMPLES]
    loss = loss_from(lambda policy, batch: policy.logprobs_at(batch.extra["ids"]).prod(1))
    _, gradient = train_on_ranks(tiny("qwen3"), samples, loss, parallel={"tp": 2, "cp": 2})
    wanted = reference.gradient(tiny("qwen3"), samples, lambda logprobs, s: logprobs.gather(1, s.extra["ids"]).prod(1))
    reference.assert_close(gradient, wanted[1])


def test_packed_samples_do_not_see_each_other(tiny):
    last = Sample(prompt=[4, 5], response=[6, 7, 8])
    others = [[], [Sample(prompt=[1, 2], response=[3, 3])], [Sample(prompt=[4, 5], response=[9, 10, 11])]]
    with MegatronWorker(config(tiny("qwen3"))) as worker:
        alone, *packed = (worker.compute_logps([*before, last])[-1] for before in others)
    torch.testing.assert_close(packed, [alone, alone], rtol=1e-6, atol=0)


def test_an_all_zero_mask_gives_zero_loss_and_gradient(tiny):
    samples = [Sample(prompt=[1], response=[2, 3], advantages=[math.nan, 1], loss_mask=[0, 0])]
    metrics, gradient = train_once(config(tiny("qwen3")), samples, GRPOLoss())
    assert (metrics["loss"], metrics["grad_norm"], reference.norm(gradient)) == (0, 0, 0)


def test_a_step_with_a_non_finite_gradient_is_skipped_on_every_rank(tiny):
    poisoned = loss_from(lambda policy, batch: policy.logprobs * (math.nan if dist.get_rank() == 3 else 1))
    options = config(tiny("moe"), parallel={"pp": 2, "dp": 2, "ep": 2})

    def run():
        with MegatronWorker(options) as worker:
            skipped, change = step_gradient(worker, lambda: worker.train_step(SAMPLES, poisoned))
            version = worker.weight_version
            return skipped, change, version, *step_gradient(worker, lambda: worker.train_step(SAMPLES, GRPOLoss()))

    for skipped, change, version, metrics, gradient in on_ranks(4, run):
        assert (skipped["skipped_step"], reference.norm(change), version, metrics["skipped_step"]) == (1, 0, 0, 0)
        assert math.isnan(skipped["loss"])
        reference.assert_close(gradient, reference.gradient(tiny("moe"), SAMPLES)[1])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_same_weights_give_a_ratio_of_one(tiny, dtype):
    def forward(policy, batch):
        output = GRPOLoss().forward(policy, batch)
        metrics = {"worst": Metric((output.metrics["ratio"] - 1).abs(), "max"), "sampler": batch["rollout_logprobs"]}
        return LossOutput(output.values, {**output.metrics, **metrics})

    with MegatronWorker(config(tiny("moe", attention_dropout=0.5), model={"dtype": dtype})) as worker:
        scored = zip(SAMPLES, worker.compute_logps(SAMPLES), strict=True)
        samples = [s.replace(old_logprobs=old, rollout_logprobs=[-10.03] * len(old)) for s, old in scored]
        metrics = worker.train_step(samples, loss_from(forward))
    assert (metrics["worst"], metrics["clip_fraction"], metrics["sampler"]) == (0, 0, pytest.approx(-10.03))


def test_balancing_terms_of_pretraining_stay_off(tiny):
    loss = loss_from(lambda policy, batch: policy.logprobs * 0)
    _, gradient = train_once(config(tiny("moe", router_aux_loss_coef=0.1)), SAMPLES, loss)
    assert reference.norm(gradient) == 0


def test_the_head_sees_only_trained_tokens_and_activations_die_with_their_micro_batch(tiny, monkeypatch):
    from megatron_rl.kernels.head import Head

    rows, alive, saved, scores = [], [], [], Head.scores

    def spy(self, hidden, ids):
        gc.collect()
        alive.extend(pointer for pointer in saved if pointer() is not None)
        rows.append(len(hidden))
        saved.append(weakref.ref(hidden))
        return scores(self, hidden, ids)

    monkeypatch.setattr(Head, "scores", spy)
    samples = [Sample(prompt=[index] * 56, response=[2] * 8, advantages=1) for index in range(3)]
    with MegatronWorker(config(tiny("qwen3"), packing={"max_tokens": 64})) as worker:
        worker.train_step(samples, GRPOLoss())
    assert (rows, alive) == ([8, 8, 8], [])


def test_recomputation_keeps_fewer_activations(tiny):
    def kept(recompute):
        sizes = []
        with (
            MegatronWorker(config(tiny("qwen3"), model={"recompute": recompute})) as worker,
            torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x),
        ):
            at_loss = loss_from(lambda policy, _: LossOutput(policy.logprobs, {"bytes": torch.tensor(sum(sizes))}))
            return worker.train_step(SAMPLES, at_loss)["bytes"]

    assert kept("full") < kept("none") / 5


def test_bf16_gradients_are_near_fp32_in_a_mixed_layout(tiny):
    samples = [sample.replace(old_logprobs=None) for sample in SAMPLES]
    options = config(tiny("qwen3-tied"), model={"dtype": "bfloat16"}, parallel={"tp": 2, "pp": 2, "cp": 2})
    _, gradient = on_ranks(8, lambda: train_once(options, samples, GRPOLoss()))[0]
    # bf16 keeps 8 bits, and the error of each rounding adds up over four layers.
    reference.assert_close(gradient, reference.gradient(tiny("qwen3-tied"), samples)[1], tolerance=0.1)


def test_the_callers_samples_are_left_alone(tiny):
    samples = make_samples()
    with MegatronWorker(config(tiny("qwen3"))) as worker:
        before = weights(worker)
        worker.train_step(
            samples, loss_from(lambda p, b: p.logprobs * b["advantages"].mul_(2), requires=("ref_logprobs",))
        )
        assert not torch.equal(before["lm_head.weight"], weights(worker)["lm_head.weight"])
    for used, fresh in zip(samples, SAMPLES, strict=True):
        assert used.ref_logprobs is None
        assert torch.equal(used.advantages, fresh.advantages)


def test_a_loss_that_draws_random_numbers_draws_the_same_on_every_shard(tiny):
    def forward(policy, batch):
        ids = torch.randint(37, policy.logprobs.shape)
        draws.append(ids)
        return policy.logprobs_at(ids)

    draws, sample = [], Sample(prompt=[1, 2], response=[3, 4, 5, 6, 7, 8])
    options = config(tiny("qwen3"), parallel={"tp": 2, "cp": 2})

    def run():
        torch.manual_seed(dist.get_rank())
        with MegatronWorker(options) as worker:
            _, gradient = step_gradient(worker, lambda: worker.train_step([sample], loss_from(forward)))
            worker.forward_backward([sample], loss_from(forward))
            return draws, gradient

    (first, second), gradient = on_ranks(4, run)[0]
    wanted = reference.gradient(tiny("qwen3"), [sample], lambda logprobs, _: logprobs.gather(1, first[:, None])[:, 0])
    reference.assert_close(gradient, wanted[1])
    assert not torch.equal(first, second)


def test_scoring_in_inference_mode_does_not_spoil_training(tiny):
    options = config(tiny("qwen3"), parallel={"tp": 2})

    def run():
        with MegatronWorker(options) as worker:
            with torch.inference_mode():
                worker.compute_ref_logps(SAMPLES)
            return step_gradient(worker, lambda: worker.train_step(SAMPLES, GRPOLoss()))[1]

    reference.assert_close(on_ranks(2, run)[0], reference.gradient(tiny("qwen3"), SAMPLES)[1])
