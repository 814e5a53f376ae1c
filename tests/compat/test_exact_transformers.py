"""A transformers model with the exact layers computes what the untouched model does, and changes no other model."""

import pytest
import torch
from transformers import AttentionInterface

from megatron_rl.compat.exact_transformers import use_exact_layers
from megatron_rl.kernels.head import Head
from megatron_rl.kernels.sets import choose_kernels
from megatron_rl.packing.pack import build_pack
from megatron_rl.rollout import EmbeddedEngine
from tests.support import reference
from tests.support.models import VOCAB, make_samples
from tests.support.on_policy import GRADIENT_TOLERANCE, TEMPERATURE, draw, unequal

KERNELS = choose_kernels(torch.device("cpu"), true_on_policy=True)


def over_spans(module, query, key, value, mask, scaling, spans, **unused):
    return KERNELS.attention(*(one[0].transpose(0, 1) for one in (query, key, value)), spans, scaling)[None], None


def packed_logprobs(model, samples):
    """As a training backend runs the model: one pack with shared prefixes, and the library's head."""
    AttentionInterface.register("exact_over_spans", over_spans)
    model.set_attn_implementation("exact_over_spans")
    use_exact_layers(model, KERNELS)
    pack = build_pack(samples, share=True)
    output = model.model(pack.tokens[None], position_ids=pack.positions[None], spans=pack.spans, use_cache=False)
    head = Head(
        weight=model.lm_head.weight, vocab_size=VOCAB, temperature=TEMPERATURE, chunk_tokens=16, kernels=KERNELS
    )
    return head.logprobs(output.last_hidden_state[0, pack.sources], pack.targets[:, None])[:, 0]


@pytest.mark.parametrize("name", ["llama3-tied", "moe", "moe-mixed"])
def test_fp32_gradients_match_the_untouched_model(tiny, name):
    samples = [sample.replace(loss_mask=None) for sample in make_samples()]
    factors = torch.randn(sum(len(sample.response) for sample in samples), generator=torch.Generator().manual_seed(0))

    def untouched(model):
        return torch.cat([reference.chosen(reference.distribution(model, one, TEMPERATURE), one) for one in samples])

    _, found = reference.gradient_of(tiny(name), lambda model: packed_logprobs(model, samples) @ factors)
    _, wanted = reference.gradient_of(tiny(name), lambda model: untouched(model) @ factors)
    reference.assert_close(found, wanted, GRADIENT_TOLERANCE)


def test_a_pack_gives_the_engines_bits_and_another_model_keeps_its_own(tiny):
    other, tokens = reference.load(tiny("moe")), torch.arange(9)[None]
    before = other(tokens).logits
    samples = draw(EmbeddedEngine(tiny("moe"), true_on_policy=True), 4, 2)
    assert unequal([packed_logprobs(reference.load(tiny("moe")).bfloat16(), samples)], samples) == (0, 128)
    assert torch.equal(other(tokens).logits, before)
