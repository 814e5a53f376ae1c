"""The balance loss under each recent family's router."""

import pytest
import torch

from megatron_rl.bridges import read_family
from megatron_rl.losses import GRPOLoss
from tests.support import recent, reference
from tests.support.ranks import on_ranks
from tests.support.workers import config, train_once

# The model reads no further than a sample's last trained token, so the balance loss ends there too.
SAMPLES = [sample.replace(loss_mask=None) for sample in recent.tree_samples()[3:9]]
COEF = 0.5
pytestmark = [pytest.mark.slow, pytest.mark.large]


def objective(model, sample):
    """Return the loss of each token, and the sample's balance loss, from what transformers' routers give."""
    terms = []

    def note(is_sigmoid, router, inputs, output):
        scores, chosen = output[0][:-1], output[2][:-1]
        if not hasattr(router, "per_expert_scale"):  # Gemma 4's gives probabilities, and the others logits
            scores = scores.sigmoid() if is_sigmoid else scores.exp()
        shares = chosen.flatten().bincount(minlength=scores.shape[1]) * scores.shape[1] / chosen.numel()
        terms.append((shares * (scores / scores.sum(1, keepdim=True)).mean(0)).sum())

    hooks = []
    for block in (module for module in model.modules() if hasattr(module, "experts")):
        router = block.gate if hasattr(block, "gate") else block.router
        is_sigmoid = any(hasattr(one, "e_score_correction_bias") for one in (block, router))
        hooks.append(router.register_forward_hook(lambda *call, kind=is_sigmoid: note(kind, *call)))
    logprobs = reference.distribution(model, sample)
    for hook in hooks:
        hook.remove()
    return reference.clipped_surrogate(logprobs, sample) + COEF * sum(terms), sum(terms).detach()


def has_experts(case):
    options = case.config().get_text_config().to_dict()
    if "layers_block_type" in options:
        return "moe" in options["layers_block_type"]
    return bool(options.get("num_experts_per_tok") or options.get("enable_moe_block"))


@pytest.mark.parametrize("name", [name for name, case in recent.cases().items() if has_experts(case)])
def test_the_auxiliary_gradient_matches_its_formula(tmp_path, name):
    path = recent.save_case(tmp_path, name)
    assert read_family(path).experts
    sections = {"moe": {"aux_loss_coef": COEF}, "model": {"recompute": "full"}, "parallel": {"tp": 2, "ep": 2}}
    metrics, found = on_ranks(2, lambda: train_once(config(path, **sections), SAMPLES, GRPOLoss()))[0]

    model = recent.load(name, path)
    losses, terms = zip(*(objective(model, sample) for sample in SAMPLES), strict=True)
    reference.reduce(losses, SAMPLES, "token_mean").backward()
    error, tensor = recent.worst_error(found, recent.as_gradient(model))
    print(f"{name}: {error:.1e} in {tensor}")
    assert error <= 3e-5  # as in tests/families, against transformers in fp32
    lengths = torch.tensor([len(sample.response) for sample in SAMPLES])
    assert metrics["routing/aux_loss"] == pytest.approx(float(torch.stack(terms) @ (lengths / lengths.sum())), rel=1e-5)
