"""After an update the real server computes what the trainer does."""

import contextlib

import pytest
import torch
from peft import LoraConfig

from megatron_rl import InputError, MegatronWorker, Sample, WorkerGroup
from megatron_rl.losses import GRPOLoss
from tests.support import reference, servers
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.servers import client, engine, proxy, served_logprobs
from tests.support.workers import config, sharded

pytestmark = pytest.mark.sglang
TRANSPORTS = ["process_group", "shared_memory", "http", "disk"]
PROMPTS = [[3, 4, 5], [7]]


def sampled(server, **options):
    groups = server.generate(PROMPTS, samples_per_prompt=2, max_new_tokens=5, **options)
    return [
        Sample(
            prompt=prompt,
            response=one.tokens,
            rollout_logprobs=one.logprobs,
            routed_experts=one.routed_experts,
            weight_version=one.weight_version,
            advantages=1.0,
        )
        for prompt, group in zip(PROMPTS, groups, strict=True)
        for one in group
    ]


def gap(worker, samples):
    return float(
        (torch.cat(worker.compute_logps(samples)) - torch.cat([s.rollout_logprobs for s in samples])).abs().max()
    )


@pytest.mark.parametrize(
    ("name", "parallel"),
    [
        ("qwen3", {"tp": 2, "pp": 2}),
        ("llama3-tied", {"tp": 2, "pp": 2}),
        ("moe", {"tp": 2, "pp": 2, "ep": 2}),
    ],
)
def test_the_servers_logprobs_equal_the_trainers_after_a_step_by_each_transport(restored, tmp_path, name, parallel):
    start = restored(name)  # an earlier test may have left it with the weights of this very step
    url, options = start.url, config(start.model, parallel=parallel, optimizer={"lr": 0.01})

    def run():
        found, samples = {}, make_samples()
        with MegatronWorker(options) as worker:
            for transport in TRANSPORTS:
                worker.train_step(samples, GRPOLoss())
                ours = torch.cat(worker.compute_logps(samples))
                with engine(url, transport=transport, folder=tmp_path) as server:
                    before = served_logprobs(url, samples) if worker.parallel_info.rank == 0 else None
                    worker.update_weights(server)
                if worker.parallel_info.rank == 0:
                    found[transport] = ours, before, served_logprobs(url, samples), client(url).weight_version()
        return found

    found = on_ranks(4, run, deadline=250)[0]
    assert list(found) == TRANSPORTS
    for version, (ours, before, after, served_version) in enumerate(found.values(), 1):
        assert (before - ours).abs().max() > 0.05
        torch.testing.assert_close(after, ours, rtol=0, atol=1e-4)
        assert served_version == str(version)


def test_weights_trained_in_bf16_and_served_in_fp32_match_transformers_on_the_export(served, tmp_path):
    server, samples = served("moe"), [sample.replace(loss_mask=None) for sample in make_samples()]
    options = config(server.model, model={"dtype": "bfloat16"}, optimizer={"lr": 0.01})
    with MegatronWorker(options) as worker, engine(server.url) as rollout:
        worker.train_step(samples, GRPOLoss())
        worker.update_weights(rollout)
        worker.save_hf(tmp_path)
    model = reference.load(tmp_path)
    wanted = torch.cat(reference.logprobs(model, samples))
    torch.testing.assert_close(served_logprobs(server.url, samples), wanted.detach(), rtol=0, atol=1e-4)


def test_the_servers_own_specs_are_replayed(served):
    server = served("moe")
    with MegatronWorker(config(server.model, temperature=0.7)) as worker, engine(server.url) as rollout:
        worker.update_weights(rollout)
        samples = sampled(rollout, return_routes=True, temperature=0.7)
        _, own = worker.compute_logps([s.replace(routed_experts=None) for s in samples], return_routes=True)
        for sample, routes in zip(samples, own, strict=True):
            assert torch.equal(sample.routed_experts.sort().values, routes.sort().values)
        shifted = [sample.replace(routed_experts=(sample.routed_experts + 1) % 4) for sample in samples]
        assert gap(worker, shifted) > 0.01
        metrics = worker.train_step(samples, GRPOLoss())
    assert metrics["routing/mismatch"] == 0
    assert metrics["logprob_gap/max"] < 1e-4


def test_lora_goes_as_the_adapter_alone_or_merged(restored):
    server, lora = restored("llama3-tied"), LoraConfig(r=4, lora_alpha=12, target_modules="all-linear")
    with (
        MegatronWorker(config(server.model, lora=lora, optimizer={"lr": 0.02})) as worker,
        engine(server.url) as rollout,
    ):
        base, sizes = served_logprobs(server.url, make_samples()), []
        for adapter_only in (True, True, False):
            worker.train_step(make_samples(), GRPOLoss())
            sizes.append(worker.update_weights(rollout, adapter_only=adapter_only)["sync/bytes"])
            assert gap(worker, sampled(rollout)) < 1e-4
            assert torch.allclose(served_logprobs(server.url, make_samples()), base, atol=1e-4) == adapter_only
        assert sizes[0] == sizes[1] < sizes[2] / 3
        with pytest.raises(InputError, match="adapter would count twice"):
            worker.update_weights(rollout, adapter_only=True)
        assert sampled(rollout)[0].weight_version == 3


def test_the_engine_remembers_a_merge_for_the_next_worker_whose_first_update_is_verified(restored):
    server, lora = restored("llama3-tied"), LoraConfig(r=4, target_modules="all-linear")
    with proxy(server.url) as (url, routes), engine(url, transport="process_group") as rollout:
        with MegatronWorker(config(server.model, lora=lora)) as first:
            first.update_weights(rollout)
            routes.clear()
            first.update_weights(rollout)
            assert not {"/weights_checker", "/generate", "/init_weights_update_group"} & set(routes)
        assert routes[-1] == "/destroy_weights_update_group"
        with MegatronWorker(config(server.model, lora=lora)) as second:
            with pytest.raises(InputError, match="adapter would count twice"):
                second.update_weights(rollout, adapter_only=True)
            second.update_weights(rollout)
        assert {"/weights_checker", "/generate"} <= set(routes)


def test_the_worker_remembers_its_adapter_and_its_merge_for_the_next_engine(restored):
    server, lora = restored("llama3-tied"), LoraConfig(r=4, target_modules="all-linear")
    with (
        MegatronWorker(config(server.model, lora=lora)) as worker,
        proxy(server.url) as (url, routes),
        engine(url) as first,
        engine(url) as second,
    ):
        worker.update_weights(first, adapter_only=True)
        worker.update_weights(second)
        assert "/unload_lora_adapter" in routes
        with pytest.raises(InputError, match="adapter would count twice"):
            worker.update_weights(first, adapter_only=True)


def test_a_loaded_stream_does_not_spare_the_first_update_its_check_of_the_logprobs(restored):
    server = restored("llama3-tied")
    with proxy(server.url) as (url, routes), engine(url) as rollout, MegatronWorker(config(server.model)) as worker:
        rollout.load_weights(worker.export_weights(), version=0)
        worker.update_weights(rollout)
    assert "/generate" in routes


def test_a_groups_ranks_close_their_connections_at_shutdown(restored):
    server = restored("llama3-tied")
    with proxy(server.url) as (url, routes), engine(url, transport="process_group") as rollout:
        with WorkerGroup(config(server.model)) as actor:
            actor.update_weights(rollout)
        assert routes[-1] == "/destroy_weights_update_group"


def test_an_adapter_on_tied_embeddings_goes_alone_and_never_merged(restored):
    server, lora = restored("llama3-tied"), LoraConfig(r=4, target_modules=["embed_tokens", "o_proj", "lm_head"])
    with (
        MegatronWorker(config(server.model, lora=lora, optimizer={"lr": 0.02})) as worker,
        engine(server.url) as rollout,
    ):
        worker.train_step(make_samples(), GRPOLoss())
        with pytest.raises(InputError, match="the server's model ties them"):
            worker.update_weights(rollout)
        worker.update_weights(rollout, adapter_only=True)
        assert gap(worker, sampled(rollout)) < 1e-4


def test_several_replicas_are_served_by_different_ranks_and_stages(served):
    server = served("moe")
    options = config(server.model, parallel={"pp": 2, "dp": 2, "ep": 2}, optimizer={"lr": 0.01})
    seen = {"a": [], "b": []}

    def watch(name):
        def meddle(route, body):
            if route == "/update_weights_from_distributed":
                seen[name].append((body["group_name"], body["names"]))
            if name == "b" and route.endswith("_weight_update"):  # the two share one server, and so one session
                return 200, "{}"
            return None

        return meddle

    with proxy(server.url, watch("a")) as (first, _), proxy(server.url, watch("b")) as (second, _):

        def run():
            with MegatronWorker(options) as worker, engine([first, second], verify="logprobs") as rollout:
                worker.train_step(make_samples(), GRPOLoss())
                return worker.update_weights(rollout)["sync/replicas"], torch.cat(worker.compute_logps(make_samples()))

        replicas, ours = on_ranks(4, run)[0]
    assert replicas == 2
    torch.testing.assert_close(served_logprobs(server.url, make_samples()), ours, rtol=0, atol=1e-4)
    for calls in seen.values():
        names = [name for _, bucket in calls for name in bucket]
        assert sorted(names) == sorted(reference.as_checkpoint(reference.load(server.model)))
        assert len({group for group, _ in calls}) == 2


def test_releasing_and_resuming_take_turns_with_an_offloaded_worker(restored):
    server, calls = restored("qwen3"), []

    def watch(route, body):
        calls.append(route if route == "/generate" else (body or {}).get("tags"))

    with (
        MegatronWorker(config(server.model, optimizer={"lr": 0.01})) as worker,
        proxy(server.url, watch) as (url, _),
        engine(url) as rollout,
    ):
        rollout.release_memory()
        rollout.release_memory()
        worker.train_step(make_samples(), GRPOLoss())
        worker.offload_to_cpu(keep_weights=True)
        with pytest.raises(InputError, match="resume_memory"):
            sampled(rollout)
        rollout.resume_memory()
        with pytest.raises(InputError, match=r"dropped their weights.*update_weights"):
            sampled(rollout)
        rollout.release_memory()
        calls.clear()
        worker.update_weights(rollout)
        worker.offload_to_cpu()
        rollout.resume_memory()
        rollout.resume_memory()
        # The cache returns only when the trainer has left, and the check of the log-probs waits for it.
        assert [call for call in calls if call] == [["weights"], ["cuda_graph", "kv_cache"], "/generate"]
        samples = sampled(rollout)
        worker.reload_to_gpu()
        assert gap(worker, samples) < 1e-4


def test_releasing_waits_for_an_answered_request_to_leave_the_servers_queue(restored):
    server, refusals = restored("llama3-tied"), [(400, "Memory was not released because requests are still running")]

    def busy_once(route, body):
        return refusals.pop() if refusals and route == "/release_memory_occupation" else None

    with (
        MegatronWorker(config(server.model)) as worker,
        proxy(server.url, busy_once) as (url, routes),
        engine(url) as rollout,
    ):
        rollout.release_memory()
        worker.update_weights(rollout)
        rollout.resume_memory()
        assert gap(worker, sampled(rollout)) < 1e-4
    assert routes.count("/release_memory_occupation") == 2


def test_a_second_update_of_released_servers_keeps_the_check_that_waits_for_their_memory(restored):
    server = restored("llama3-tied")
    with MegatronWorker(config(server.model)) as worker, proxy(server.url) as (url, routes), engine(url) as rollout:
        rollout.release_memory()
        worker.update_weights(rollout)
        worker.update_weights(rollout)
        rollout.resume_memory()
    assert routes[-1] == "/generate"


def test_any_stream_of_buckets_can_be_loaded(served, tiny):
    server = served("qwen3")
    with MegatronWorker(config(tiny("qwen3", seed=1, intermediate_size=64))) as worker, engine(server.url) as rollout:
        rollout.load_weights(worker.export_weights(bucket_bytes=50_000), version=7)
        samples = sampled(rollout)
        assert gap(worker, samples) < 1e-4
        assert samples[0].weight_version == 7


def test_a_resumed_worker_gives_the_server_its_own_version(served, tmp_path):
    options = config(served("qwen3").model, optimizer={"lr": 0.01})
    with MegatronWorker(options) as worker:
        for _ in range(3):
            worker.train_step(make_samples(), GRPOLoss())
        worker.save_checkpoint(tmp_path / "saved")
    with MegatronWorker(options) as worker, engine(served("qwen3").url) as rollout:
        worker.load_checkpoint(tmp_path / "saved")
        worker.update_weights(rollout)
        samples = sampled(rollout)
        assert samples[0].weight_version == 3
        assert worker.train_step(samples, GRPOLoss())["logprob_gap/max"] < 1e-4


def _fsdp_gaps(url, path, folder, transports, **sections):
    """Return how far the server's log-probs are from those of two FSDP ranks, before and after each update."""

    def run():
        gaps, samples = [], make_samples()
        with MegatronWorker(sharded(path, optimizer={"lr": 0.01}, **sections)) as worker:
            for transport in transports:
                worker.train_step(samples, GRPOLoss())
                ours, before = torch.cat(worker.compute_logps(samples)), served_logprobs(url, samples)
                with engine(url, transport=transport, folder=folder) as server:
                    worker.update_weights(server)
                gaps.append([float((ours - one).abs().max()) for one in (before, served_logprobs(url, samples))])
        return gaps

    return on_ranks(2, run, deadline=250)[0]


def test_fsdp_updates_a_server_by_each_transport(restored, tmp_path):
    server = restored("moe")
    for before, after in _fsdp_gaps(server.url, server.model, tmp_path, TRANSPORTS):
        assert before > 0.05
        assert after < 1e-4


def test_fsdp_updates_a_server_of_a_family_that_megatron_lacks(architecture, tmp_path):
    path = architecture("olmo2")
    with contextlib.closing(servers.start(path)) as process:
        lora = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False}
        [(before, after)] = _fsdp_gaps(process.wait(240), path, tmp_path, TRANSPORTS[:1], lora=lora)
    assert before > 0.05
    assert after < 1e-4
