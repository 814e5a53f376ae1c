"""Check responses that weight updates have interrupted, against transformers at each version."""

import torch

from megatron_rl import Sample
from megatron_rl.losses import GRPOLoss
from tests.support import reference
from tests.support.models import make_samples
from tests.support.routes import routed_distribution


def train(worker, folder):
    """Take a step, and return transformers' model with the new weights."""
    worker.train_step(make_samples(), GRPOLoss())
    worker.save_hf(folder / str(worker.weight_version))
    return reference.load(folder / str(worker.weight_version))


@torch.no_grad()
def assert_each_token_is_of_its_version(models, prompt, drawn):
    """A position's routes are of the version that drew the next token, and the prompt's are of the first version."""
    sample, versions = Sample(prompt=prompt, response=drawn.tokens), torch.tensor(drawn.token_versions)
    row_versions = torch.cat([versions[:1].expand(len(prompt) - 1), versions])
    for version in versions.unique().tolist():
        natural, own = {}, versions == version
        wanted = reference.chosen(routed_distribution(models[version], sample, natural), sample)
        ours = torch.tensor(drawn.logprobs)
        torch.testing.assert_close(ours[own], wanted[own], rtol=0, atol=1e-4)
        assert own.all() or (ours - wanted)[~own].abs().max() > 1e-3  # the versions can be told apart
        if drawn.routed_experts is not None:
            routes = torch.stack(list(natural.values()), 1).sort().values
            same = (drawn.routed_experts.sort().values == routes).flatten(1).all(1)
            assert same[row_versions == version].all()
