"""Under expert parallelism, each rank of a real server is sent only its own experts, and lacks no weight."""

import base64
import io
import json
import math
import pickle
import re
from collections import defaultdict
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from megatron_rl import InputError, MegatronWorker, RolloutError
from megatron_rl.losses import GRPOLoss
from megatron_rl.rollout.sglang.checks import checksums
from megatron_rl.rollout.sglang.config import SGLangConfig
from tests.sglang.test_families import save, serving
from tests.support import reference, servers
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.servers import client, engine, proxy, reporting, served_logprobs
from tests.support.workers import config, sharded

pytestmark = pytest.mark.sglang
TRANSPORTS = ["process_group", "shared_memory", "http"]
HALVES, ALL = [range(2), range(2, 4)], range(1000)


@pytest.fixture(scope="module")
def running(tiny):
    model = tiny("moe", intermediate_size=64)
    with closing(servers.start(model, tp_size=2, ep_size=2)) as process:
        url = process.wait(240)
        yield SimpleNamespace(
            url=url, model=model, loaded=checksums(client(url)), logprobs=served_logprobs(url, make_samples())
        )


class _WithoutBuffers(pickle.Unpickler):
    """Opening a handle here would use up the server's turn."""

    def find_class(self, module, name):
        return (lambda *arguments: None) if "rebuild" in name else super().find_class(module, name)


class Wire:
    """What a proxy has seen go to each rank of a server: names with their bytes, as often as they were sent."""

    def __init__(self, ranks):
        self.ranks, self.seen = range(ranks), defaultdict(list)

    def __call__(self, route, body):
        if route == "/update_weights_from_tensor":
            for rank, payload in enumerate(body["serialized_named_tensors"]):
                records = _WithoutBuffers(io.BytesIO(base64.b64decode(payload))).load()["metadata"]
                self.seen[rank] += [(record.name, record.numel) for record in records]
        elif route == "/update_weights_from_distributed":
            self._broadcast(self.ranks, body)
        elif route == "/plugin_weight_update":
            for group in body["payload"]["groups"]:
                self._broadcast([] if "join" in group else group["ranks"], group["receive"])

    def _broadcast(self, ranks, told):
        sizes = [math.prod(s) * getattr(torch, d).itemsize for s, d in zip(told["shapes"], told["dtypes"], strict=True)]
        for rank in ranks:
            self.seen[rank] += zip(told["names"], sizes, strict=True)

    def by_rank(self):
        return [sorted(self.seen[rank]) for rank in self.ranks]


def expected(model, blocks):
    """The checkpoint's tensors for each rank, given its experts."""
    stored = {name: tensor.nbytes for name, tensor in load_file(f"{model}/model.safetensors").items()}
    experts = {name: int(match[1]) for name in stored if (match := re.search(r"experts\.(\d+)", name))}
    return [sorted(pair for pair in stored.items() if experts.get(pair[0], own[0]) in own) for own in blocks]


def test_a_server_with_expert_parallelism_computes_what_transformers_does(running):
    wanted = reference.logprobs(reference.load(running.model), make_samples())
    torch.testing.assert_close(running.logprobs, torch.cat(wanted), rtol=0, atol=1e-4)


def test_each_rank_gets_its_share_once_and_ends_with_the_checksums_of_its_own_load(running):
    url, wanted = running.url, expected(running.model, HALVES)
    client(url).call("/update_weights_from_disk", {"model_path": running.model, "flush_cache": False})
    options = config(running.model, parallel={"pp": 2, "dp": 2, "ep": 2}, optimizer={"lr": 0.01})

    def run():
        found, samples = [], make_samples()
        with MegatronWorker(options) as worker:
            is_first = worker.parallel_info.rank == 0
            for transport in TRANSPORTS:
                with proxy(url, wire := Wire(2)) as (own, routes), engine(own, transport=transport) as rollout:
                    metrics = worker.update_weights(rollout)
                if is_first:
                    found.append((metrics, wire.by_rank(), routes.count("/weights_checker"), checksums(client(url))))
            with engine(url) as rollout:  # the second update goes through groups that exist
                for _ in range(2):
                    worker.train_step(samples, GRPOLoss())
                    worker.update_weights(rollout)
            return found, torch.cat(worker.compute_logps(samples))

    found, trained = on_ranks(4, run, deadline=250)[0]
    for metrics, seen, checks, digests in found:
        assert (seen, checks, digests) == (wanted, 3, running.loaded)  # checksums, noise, checksums
        assert metrics["sync/rank_bytes"] == sum(size for _, size in wanted[0])
        assert metrics["sync/bytes"] == sum(size for _, size in expected(running.model, [ALL])[0])
    assert (trained - running.logprobs).abs().max() > 0.05
    torch.testing.assert_close(served_logprobs(url, make_samples()), trained, rtol=0, atol=1e-4)


def test_a_server_without_the_plugin_takes_the_broadcast_beside_one_that_has_it(running, served):
    other, options = served("moe").url, config(running.model, parallel={"pp": 2})
    with (
        proxy(running.url, routed := Wire(2)) as (first, _),
        reporting(other, whole := Wire(2), ep_size=2, megatron_rl_plugin=None) as (second, _),
    ):

        def run():
            with MegatronWorker(options) as worker, engine([first, second], verify="logprobs") as rollout:
                worker.update_weights(rollout)

        on_ranks(2, run, deadline=100)
    assert (routed.by_rank(), whole.by_rank()) == (expected(running.model, HALVES), expected(running.model, [ALL] * 2))


def test_a_refused_group_or_bucket_reaches_every_rank_and_can_be_retried(running):
    options, refusals = config(running.model, parallel={"dp": 2, "ep": 2}), ["a join", None, "a bucket"]

    def refuse(route, body):
        if route != "/plugin_weight_update" or not refusals:
            return None
        [group, *_] = body["payload"]["groups"]
        is_due = group["ranks"] == [1] if refusals[0] == "a join" else "join" not in group
        return (400, json.dumps({"message": f"no luck with {what}"})) if is_due and (what := refusals.pop(0)) else None

    with proxy(running.url, refuse) as (url, _):

        def run():
            with MegatronWorker(options) as worker, engine(url) as rollout:
                for message in ("rank 1: .*no luck with a join", "rank 0: .*no luck with a bucket"):
                    with pytest.raises(RolloutError, match=message):
                        worker.update_weights(rollout)
                worker.update_weights(rollout)

        on_ranks(2, run, deadline=100)
    assert checksums(client(running.url)) == running.loaded


@pytest.mark.large
def test_a_stream_of_tensors_and_the_fsdp_backend_are_routed_too(running):
    url, options = running.url, sharded(running.model)
    with proxy(url, wire := Wire(2)) as (own, _), engine(own, verify="none") as rollout:
        rollout.load_weights([load_file(f"{running.model}/model.safetensors")], version=7)
    assert wire.by_rank() == expected(running.model, HALVES)
    with proxy(url, wire := Wire(2)) as (own, _):

        def run():
            with MegatronWorker(options) as worker, engine(own) as rollout:
                worker.update_weights(rollout)

        on_ranks(2, run, deadline=100)
    assert (wire.by_rank(), checksums(client(url))) == (expected(running.model, HALVES), running.loaded)


@pytest.mark.parametrize(("facts", "cause"), [({"pp_size": 2}, "later stages"), ({"nnodes": 2}, "spans several nodes")])
def test_memory_is_not_shared_with_readers_that_we_cannot_find_or_wait_for(running, facts, cause):
    with (
        reporting(running.url, **facts) as (url, routes),
        engine(url, transport="shared_memory") as rollout,
        MegatronWorker(config(running.model)) as worker,
        pytest.raises(InputError, match=cause),
    ):
        worker.update_weights(rollout)
    assert "/pause_generation" not in routes


@pytest.mark.large
def test_a_tensor_that_a_later_stage_has_missed_fails_the_update(running):
    def lose(route, body):
        if route == "/update_weights_from_tensor":
            bucket = pickle.loads(base64.b64decode(body["serialized_named_tensors"][0]))
            bucket["metadata"] = [one for one in bucket["metadata"] if one.name != "model.norm.weight"]
            body["serialized_named_tensors"] = [base64.b64encode(pickle.dumps(bucket)).decode()] * 2

    with serving(running.model, pp_size=2) as url, MegatronWorker(config(running.model)) as worker:
        with (
            proxy(url, lose) as (lossy, _),
            engine(lossy) as rollout,
            pytest.raises(RolloutError, match=r"1 of its tensors were not wholly written.*model.norm.weight of rank 1"),
        ):
            worker.update_weights(rollout)
        with engine(url) as rollout:
            assert worker.update_weights(rollout)["sync/replicas"] == 1


def test_stages_that_give_no_checksums_are_not_filled_with_noise(running):
    with (
        reporting(running.url, pp_size=2, megatron_rl_plugin=None) as (url, routes),
        engine(url) as rollout,
        MegatronWorker(config(running.model)) as worker,
        pytest.raises(InputError, match=r"only its first stage.*serve.py.*verify='logprobs'"),
    ):
        worker.update_weights(rollout)
    assert "/pause_generation" not in routes


def test_gpt_oss_is_refused_with_expert_parallelism_before_a_server_starts(tmp_path):
    path = save(tmp_path, "gpt-oss", 0)
    SGLangConfig(tp=2).check_servers(path, routes=False)
    with pytest.raises(InputError, match="Serve it with ep=1"):
        SGLangConfig(tp=2, ep=2).check_servers(path, routes=False)


EP2 = {"tp_size": 2, "ep_size": 2}
_SWAPPED = json.dumps({"physical_to_logical_map": [[3, 0, 1, 2]] * 4})
PLACEMENTS = {
    "moe-tp": ({"tp_size": 4, "ep_size": 2}, [0, 0, 1, 1]),
    "stages": (EP2 | {"pp_size": 2}, [0, 1, 0, 1]),
    "attention-dp": (EP2 | {"attn_dp_size": 2}, [0, 1]),
    "redundant": (EP2 | {"ep_num_redundant_experts": 2}, None),
    "own-map": (EP2 | {"init_expert_location": _SWAPPED}, None),
}
ONE_BY_ONE = ["mixtral", "qwen2-moe", "glm", "deepseek", "glm4-moe-lite", "kimi-k2", "kimi-k25", "minimax-m2"]
ONE_BY_ONE += ["qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text", "nemotron-3"]
STACKED = ["granite"]


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "flags", "parts"),
    [
        *(pytest.param("moe", *case, id=key) for key, case in PLACEMENTS.items()),
        *(pytest.param(name, EP2, [0, 1], id=name) for name in ONE_BY_ONE),
        *(pytest.param(name, EP2, None, id=name) for name in STACKED),
    ],
)
def test_no_rank_lacks_a_weight_in_any_family_or_placement(tmp_path, name, flags, parts):
    path, ranks = save(tmp_path, name, 0), flags["tp_size"] * flags.get("pp_size", 1)
    with serving(path, **flags) as url, MegatronWorker(config(path)) as worker:
        loaded = checksums(client(url))
        for transport in ["http"] if "pp_size" in flags else TRANSPORTS:
            with proxy(url, wire := Wire(ranks)) as (own, _), engine(own, transport=transport) as rollout:
                worker.update_weights(rollout)
            assert checksums(client(url)) == loaded
            got = [{int(id) for key, _ in seen for id in re.findall(r"experts\.(\d+)", key)} for seen in wire.by_rank()]
            half = len(everything := set().union(*got)) // 2
            blocks = [set(range(half * part, half * (part + 1))) for part in parts] if parts else [everything] * ranks
            assert got == blocks
            assert half or name in STACKED
