"""Hold a server in mid-generation, and check interrupted responses against transformers at each version."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from megatron_rl import Sample
from megatron_rl.losses import GRPOLoss
from megatron_rl.rollout.sglang.drafts import Draft
from tests.support import reference
from tests.support.models import make_samples
from tests.support.routes import routed_distribution
from tests.support.servers import client, engine, proxy


def slow_down(url, seconds):
    client(url).call("/slow_down", {"forward_sleep_time": seconds})


@contextmanager
def stalling(server, monkeypatch, meddle=lambda route, body: None, **options):
    """Yield an engine whose server can be frozen in mid-generation, until the engine aborts its requests.

    `stall(samples)` returns a function, which waits until that many have got a further token and then freezes the
    server. Until then each forward pass is slowed, so that a response would take many seconds to end.
    """
    real, extend, counts, arrived = client(server.url), Draft.extend, {}, threading.Condition()

    def counting(draft, tokens, *rest):
        extend(draft, tokens, *rest)
        with arrived:
            counts[draft] = counts.get(draft, 0) + len(tokens)
            arrived.notify_all()

    def stall(samples, mode="in_place", tokens=1):
        def freeze():
            with arrived:
                assert arrived.wait_for(lambda: sum(count >= tokens for count in counts.values()) == samples, 60)
            real.call("/pause_generation", {"mode": mode})
            slow_down(server.url, None)

        counts.clear()
        slow_down(server.url, 0.2)
        return freeze

    def thaw_at_the_abort(route, body):
        if route == "/abort_request":
            real.call(route, body)
            real.unpause()
            return 200, ""
        return meddle(route, body)

    monkeypatch.setattr(Draft, "extend", counting)
    events = []
    with (
        proxy(server.url, thaw_at_the_abort, events.append) as (url, routes),
        ThreadPoolExecutor() as pool,
        engine(url, verify="none", retries=0, **options) as rollout,
    ):
        try:
            yield SimpleNamespace(engine=rollout, pool=pool, stall=stall, events=events, routes=routes)
        finally:
            slow_down(server.url, None)
            real.unpause()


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
