"""The balancing terms of pre-training: off unless asked for, and then the same in every layout."""

import pytest
import torch
from safetensors.torch import load_file

from megatron_rl import InputError, MegatronWorker
from megatron_rl.losses import GRPOLoss
from tests.support import reference
from tests.support.losses import loss_from
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.strategies import conversations
from tests.support.workers import config, train_once, weights

# The model reads no further than a sample's last trained token, so the balance loss ends there too.
SAMPLES = [sample.replace(loss_mask=None) for sample in make_samples()]
COEF = 0.5


def balance(model, sample):
    """Equations 17 to 20 of the DeepSeek-V3 report, added over the layers."""
    terms = []

    def note(router, _, output):
        logits, chosen = output[0][:-1], output[2][:-1]
        scores = logits.sigmoid() if hasattr(router, "e_score_correction_bias") else logits.exp()
        shares = chosen.flatten().bincount(minlength=logits.shape[1]) * logits.shape[1] / chosen.numel()
        terms.append((shares * (scores / scores.sum(1, keepdim=True)).mean(0)).sum())

    routers = [layer.mlp.gate for layer in model.model.layers if hasattr(layer.mlp, "gate")]
    hooks = [router.register_forward_hook(note) for router in routers]
    logprobs = reference.distribution(model, sample)
    for hook in hooks:
        hook.remove()
    return logprobs, sum(terms)


@pytest.mark.parametrize(
    ("name", "reduction", "recompute", "parallel"),
    [
        ("moe", "token_mean", "none", {}),
        ("moe", "token_mean", "full", {"cp": 2}),
        ("deepseek", "sequence_mean", "none", {"tp": 2, "cp": 2, "ep": 2}),
        ("moe-mixed", "sequence_mean", "full", {"pp": 2, "vpp": 2, "dp": 2, "ep": 2}),
    ],
    ids=str,
)
def test_the_auxiliary_gradient_matches_its_formula(tiny, name, reduction, recompute, parallel):
    terms = []

    def objective(model):
        losses = []
        for sample in SAMPLES:
            logprobs, term = balance(model, sample)
            terms.append(term.detach().expand(len(sample.response)))
            losses.append(reference.clipped_surrogate(logprobs, sample) + COEF * term)
        return reference.reduce(losses, SAMPLES, reduction)

    sections = {"moe": {"aux_loss_coef": COEF}, "model": {"recompute": recompute}, "packing": {"max_tokens": 28}}
    options, loss = config(tiny(name), parallel=parallel, **sections), GRPOLoss(reduction=reduction)
    metrics, gradient = on_ranks(options.parallel.world_size, lambda: train_once(options, SAMPLES, loss))[0]
    reference.assert_close(gradient, reference.gradient_of(tiny(name), objective)[1])
    assert metrics["routing/aux_loss"] == pytest.approx(reference.reduce(terms, SAMPLES, reduction).item(), rel=1e-5)
    assert metrics["samples/skipped"] == 0  # one has no advantage, but its routing counts


def test_a_token_of_a_prefix_tree_counts_in_every_sample_that_has_it(tiny):
    samples = conversations()

    def objective(model):
        both = [(*balance(model, sample), sample) for sample in samples]
        losses = [reference.clipped_surrogate(logprobs, sample) + COEF * term for logprobs, term, sample in both]
        return reference.reduce(losses, samples, "token_mean")

    options = config(tiny("moe"), parallel={"cp": 2}, moe={"aux_loss_coef": COEF})
    _, gradient = on_ranks(2, lambda: train_once(options, samples, GRPOLoss()))[0]
    reference.assert_close(gradient, reference.gradient_of(tiny("moe"), objective)[1])


@pytest.mark.parametrize("name", ["moe", "deepseek"])
def test_nothing_moves_without_a_signal_whatever_the_checkpoint_says(tiny, name):
    path = tiny(name, router_aux_loss_coef=0.001, aux_loss_alpha=0.001, seq_aux=True)
    with MegatronWorker(config(path)) as worker:
        metrics = worker.train_step(SAMPLES, loss_from(lambda policy, batch: 0 * policy.logprobs))
        torch.testing.assert_close(weights(worker), load_file(f"{path}/model.safetensors"), rtol=0, atol=0)
    assert (metrics["grad_norm"], metrics["samples/skipped"]) == (0, 0)
    assert metrics["tokens/computed"] > 0


def test_moe_options_on_a_dense_model_are_refused(tiny):
    with pytest.raises(InputError, match="has no experts"):
        MegatronWorker(config(tiny("llama"), moe={"aux_loss_coef": 0.1}))
