import pytest
import torch

from megatron_rl import MegatronWorker
from megatron_rl.losses import SFTLoss
from tests.support.models import make_samples
from tests.support.workers import config, step_gradient


@pytest.mark.parametrize("layer", ["self_attention.linear_proj", "mlp.experts.linear_fc2"])
def test_a_weight_accumulates_in_place_and_keeps_a_gradient_that_comes_another_way(tiny, layer):
    gradients, from_autograd = [], []
    for extra in (0, 1):
        with MegatronWorker(config(tiny("moe"))) as worker:

            def step(worker=worker, extra=extra):
                weight = worker.model_chunks[0].decoder.layers[1].get_submodule(layer).weight
                with weight.register_hook(from_autograd.append):
                    tokens = worker.forward_backward(make_samples(), SFTLoss())["tokens/trained"]
                (extra * tokens * weight.sum()).backward()  # as a penalty in a user's own method would
                worker.optimizer_step()

            gradients.append(step_gradient(worker, step)[1])
    assert all(grad is None for grad in from_autograd)
    changes = {name: gradients[1][name] - plain for name, plain in gradients[0].items()}
    changed = {name: change for name, change in changes.items() if change.abs().max() > 1e-4}
    assert len(changed) == (1 if layer.startswith("self") else 4)
    for name, change in changed.items():
        assert gradients[0][name].any()
        torch.testing.assert_close(change, torch.ones_like(change))
