"""Random routes for the tiny MoEs, and transformers with its routers overridden."""

import functools

import torch

from tests.support import reference


def with_random_routes(samples):
    """Even groups agree on their prompt's routes, and odd ones do not."""

    def draw(seed, rows):
        return torch.rand(rows, 4, 4, generator=torch.Generator().manual_seed(seed)).argsort()[..., :2]

    return [
        sample.replace(
            routed_experts=torch.cat(
                [
                    draw(100 + index if sample.group % 2 else sample.group, len(sample.prompt)),
                    draw(200 + index, len(sample.response) - 1),
                ]
            )
        )
        for index, sample in enumerate(samples)
    ]


def routed_distribution(model, sample, natural=None):
    """Force the sample's routes, if it has them. `natural` gets what each router would have chosen."""

    def override(layer, router, _, output):
        logits, _, chosen = output
        if natural is not None:
            natural[layer] = chosen[:-1]
        if sample.routed_experts is None:
            return output
        chosen = torch.cat([sample.routed_experts[:, layer].long(), chosen[-1:]])
        biased = hasattr(router, "e_score_correction_bias")
        weights = (logits.sigmoid() if biased else logits.softmax(1)).gather(1, chosen)
        weights = weights / weights.sum(1, keepdim=True) if router.norm_topk_prob else weights
        return logits, weights * (router.routed_scaling_factor if biased else 1), chosen

    sparse = [(number, layer.mlp.gate) for number, layer in enumerate(model.model.layers) if hasattr(layer.mlp, "gate")]
    hooks = [gate.register_forward_hook(functools.partial(override, number)) for number, gate in sparse]
    logprobs = reference.distribution(model, sample)
    for hook in hooks:
        hook.remove()
    return logprobs
