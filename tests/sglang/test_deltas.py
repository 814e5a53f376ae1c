"""After a delta a real server holds, bit for bit, what a full update would leave. Any doubt brings a full update."""

import base64
import pickle

import pytest
import torch
import torch.distributed as dist

from megatron_rl import InputError, MegatronWorker, RolloutError
from megatron_rl.losses import GRPOLoss
from megatron_rl.rollout.sglang.checks import checksums, scramble
from tests.sglang.test_families import save, serving
from tests.support import servers
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.servers import client, engine, proxy, reporting
from tests.support.workers import config, sharded, weights

pytestmark = pytest.mark.sglang
BF16 = {"model": {"dtype": "bfloat16"}, "optimizer": {"lr": 1e-5}}  # a step changes a few elements in a hundred
_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 8]}
FP8 = {"load_format": "dummy", "json_model_override_args": {"quantization_config": _BLOCKS}}


def state(url):
    """The log-probs also depend on derived tensors that are no parameters. One sample a time, so that they repeat."""
    return checksums(client(url)), servers.served_logprobs(url, make_samples()[:1]).tolist()


def compared_with_full(worker, url, **options):
    """Return the metrics of a first update, of a delta after a step and of a full update, each with its `state`."""
    found = []

    def update(rollout):
        metrics = worker.update_weights(rollout)
        found.append((metrics, *(state(url) if dist.get_rank() == 0 else ())))

    with engine(url, delta=True, verify="none", **options) as rollout:
        update(rollout)
        worker.train_step(make_samples(), GRPOLoss())
        update(rollout)
    with engine(url, verify="none", **options) as rollout:
        update(rollout)
    return found


def check_delta(found):
    (first, before, old), (delta, after, logprobs), (full, *wanted) = found
    assert (first["sync/full_updates"], delta["sync/full_updates"]) == (1, 0)
    assert first["sync/bytes"] == full["sync/bytes"]
    assert delta["sync/bytes"] < 0.15 * full["sync/bytes"]
    assert sum(before[name] != after[name] for name in after) > len(after) / 4
    assert logprobs != old
    assert [after, logprobs] == wanted


@pytest.mark.parametrize(
    ("name", "parallel", "transports"),
    [
        ("qwen3", {"tp": 2}, ["http", "disk"]),
        ("moe", {"tp": 2, "pp": 2, "ep": 2}, ["process_group", "shared_memory"]),
    ],
)
def test_a_delta_from_a_sharded_trainer_leaves_the_checksums_of_a_full_update(
    served, tmp_path, name, parallel, transports
):
    url, options = served(name).url, config(served(name).model, parallel=parallel, **BF16)

    def run():
        with MegatronWorker(options) as worker:
            found = [compared_with_full(worker, url, transport=one, folder=tmp_path) for one in transports]
            return found, sum(map(len, worker._training.models.outputs._connections.baseline.buckets.values()))

    found, kept = zip(*on_ranks(parallel["tp"] * parallel.get("pp", 1), run, deadline=250), strict=True)
    for by_transport in found[0]:
        check_delta(by_transport)
    assert sum(kept) == found[0][0][0][0]["sync/bytes"]
    assert max(kept) < 1.2 * min(kept)


@pytest.mark.large
def test_a_delta_from_the_fsdp_backend_reaches_tied_weights(restored):
    server = restored("llama3-tied")
    url, options = server.url, sharded(server.model, **BF16)

    def run():
        with MegatronWorker(options) as worker:
            return compared_with_full(worker, url)

    check_delta(on_ranks(2, run, deadline=250)[0])


@pytest.mark.parametrize("flags", [pytest.param({}, id="bf16"), pytest.param(FP8, marks=pytest.mark.large, id="fp8")])
def test_deltas_reach_expert_parallel_ranks_and_latent_attention(tiny, flags):
    """SGLang joins two of MLA's projections as it loads them, and derives two more tensors from a third."""
    sizes = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "v_head_dim": 8}
    model = tiny("deepseek", intermediate_size=64, **sizes)
    with serving(model, tp_size=2, ep_size=2, **flags) as url:
        options = config(model, parallel={"dp": 2, "ep": 2}, **BF16)

        def run():
            with MegatronWorker(options) as worker:
                return [compared_with_full(worker, url, transport=one) for one in ("process_group", "http")]

        for found in on_ranks(2, run, deadline=250)[0]:
            check_delta(found)
            assert found[1][0]["sync/rank_bytes"] < found[1][0]["sync/bytes"]


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen3_5_moe", {"tp_size": 2}),
        ("gpt-oss", {"dtype": "float32"}),
        ("gemma4-moe", {}),
        ("nemotron-3", {}),
        ("kimi-k25", {}),
        ("moe", {"tp_size": 2, "dtype": "bfloat16", "true_on_policy": True}),
    ],
)
def test_a_delta_goes_through_each_kind_of_loader(tmp_path, name, flags):
    model = save(tmp_path, name, 0)
    with serving(model, **flags) as url, MegatronWorker(config(model, **BF16)) as worker:
        check_delta(compared_with_full(worker, url))


def test_a_server_in_doubt_gets_a_full_update_and_then_deltas_again(served, caplog):
    server, damaging = served("moe"), []
    direct = client(server.url)

    def damage(route, body):
        if damaging and route == "/update_weights_from_tensor":
            bucket = pickle.loads(base64.b64decode(body["serialized_named_tensors"][1]))
            bucket["flattened_tensor"] ^= damaging.pop()
            body["serialized_named_tensors"][1] = base64.b64encode(pickle.dumps(bucket)).decode()

    def load_another_version_under_this_name():
        direct.call("/update_weights_from_disk", {"model_path": server.model, "flush_cache": False})

    def release():
        rollout.release_memory()
        rollout.resume_memory()

    faults = {
        "a damaged delta on one rank": (lambda: damaging.append(1), True),
        "another version": (lambda: direct.set_weight_version("default"), False),
        "other weights": (load_another_version_under_this_name, False),
        "released memory": (release, False),
        "noise": (lambda: scramble(direct), True),
    }
    with (
        MegatronWorker(config(server.model, **BF16)) as worker,
        proxy(server.url, damage) as (url, _),
        engine(url, delta=True, transport="http", verify="none", bucket_bytes=None) as rollout,
    ):
        full, found = worker.update_weights(rollout)["sync/bytes"], []
        worker.train_step(make_samples(), GRPOLoss())
        for name, (fault, fails_the_checksum) in faults.items():
            caplog.clear()
            fault()
            metrics = worker.update_weights(rollout)
            assert (metrics["sync/full_updates"], metrics["sync/bytes"] > full) == (1, fails_the_checksum), name
            assert ("differ from the trainer's" in caplog.text) == fails_the_checksum, name
            found.append(checksums(direct))
            assert worker.update_weights(rollout)["sync/bytes"] < 0.01 * full, name
        assert rollout.generate([[3]], max_new_tokens=1)[0][0].weight_version == worker.weight_version
        with engine(server.url, verify="none") as plain:
            worker.update_weights(plain)
    assert found == [checksums(direct)] * len(faults)


@pytest.mark.parametrize("verify", ["all", "none"])
def test_a_tensor_that_the_full_update_does_not_mend_either_is_an_error(served, verify):
    server, is_lost = served("moe"), []

    def lose(route, body):
        if is_lost and route == "/update_weights_from_tensor":
            bucket = pickle.loads(base64.b64decode(body["serialized_named_tensors"][1]))
            bucket["metadata"] = [one for one in bucket["metadata"] if "o_proj" not in one.name]
            body["serialized_named_tensors"][1] = base64.b64encode(pickle.dumps(bucket)).decode()

    with (
        MegatronWorker(config(server.model, **BF16)) as worker,
        proxy(server.url, lose) as (url, _),
        engine(url, delta=True, transport="http", verify=verify, bucket_bytes=None) as rollout,
    ):
        worker.update_weights(rollout)
        worker.train_step(make_samples(), GRPOLoss())
        is_lost.append(True)
        for _ in range(2):  # a second try must not take the tensor for one that the server cannot read back
            with pytest.raises(RolloutError, match=r"not wholly written.*o_proj"):
                worker.update_weights(rollout)
        is_lost.clear()
        assert [worker.update_weights(rollout)["sync/full_updates"] for _ in range(2)] == [1, 0]


def test_a_dense_change_costs_no_more_bytes_than_a_full_update(served):
    server = served("qwen3")
    with (
        MegatronWorker(config(server.model, optimizer={"lr": 0.01})) as worker,
        engine(server.url, delta=True, transport="http") as rollout,
    ):
        full = worker.update_weights(rollout)["sync/bytes"]
        worker.train_step(samples := make_samples(), GRPOLoss())
        metrics = worker.update_weights(rollout)
        assert (metrics["sync/bytes"], metrics["sync/full_updates"]) == (full, 0)
        wanted = torch.cat(worker.compute_logps(samples))
        torch.testing.assert_close(servers.served_logprobs(server.url, samples), wanted, rtol=0, atol=1e-4)
        rollout.load_weights([weights(worker)], version=7)  # a stream has no baseline
        assert worker.update_weights(rollout)["sync/full_updates"] == 1


@pytest.mark.large
def test_a_replica_that_has_missed_an_update_alone_gets_a_full_one(served):
    first, is_down = served("moe"), []
    with (
        serving(first.model) as second,
        MegatronWorker(config(first.model, **BF16)) as worker,
        proxy(second, lambda route, body: False if is_down else None) as (flaky, _),
        engine([first.url, flaky], delta=True) as rollout,
    ):
        counts = []
        for is_down[:] in ([], [True], [], []):
            worker.train_step(make_samples(), GRPOLoss())
            metrics = worker.update_weights(rollout)
            counts.append((metrics["sync/replicas"], metrics["sync/full_updates"]))
        found = [checksums(client(url)) for url in (first.url, second)]
        with engine([first.url, second]) as other:
            worker.update_weights(other)
        assert found == [checksums(client(url)) for url in (first.url, second)]
    assert counts == [(2, 2), (1, 0), (2, 1), (2, 0)]


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"megatron_rl_plugin": None}, "lacks the plugin.*serve.py"),
        ({"pp_size": 2}, "pp_size"),
        ({"enable_eplb": True}, "moves its experts"),
    ],
)
def test_a_server_that_could_take_no_delta_is_refused(served, facts, message):
    with reporting(served("qwen3").url, **facts) as (url, routes), pytest.raises(InputError, match=message):
        engine(url, delta=True)
    assert "/pause_generation" not in routes


@pytest.mark.large
def test_a_server_that_rounds_the_weights_gets_them_whole_with_a_warning(tiny, caplog):
    with (
        serving(tiny("llama"), dtype="bfloat16") as url,
        MegatronWorker(config(tiny("llama"))) as worker,
        engine(url, delta=True) as rollout,
    ):
        first, second = worker.update_weights(rollout), worker.update_weights(rollout)
    assert caplog.text.count("100% of the bytes must always go whole") == 1
    assert (second["sync/bytes"], second["sync/full_updates"]) == (first["sync/bytes"], 0)
