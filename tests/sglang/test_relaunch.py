"""Replicas that span two Ray nodes, and what a run does when one dies."""

import itertools
import os
import re
import shutil
import signal
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import ray
import torch

from megatron_rl import MegatronWorker, RolloutError, WorkerGroup
from megatron_rl.compat.ray import _starting, cluster_node
from megatron_rl.dispatch import cluster
from megatron_rl.losses import GRPOLoss
from megatron_rl.ranks import LOOPBACK, environment
from megatron_rl.rollout import SGLangEngine
from megatron_rl.rollout.sglang.keepers import Keepers
from megatron_rl.rollout.sglang.placement import reserved
from megatron_rl.rollout.sglang.sender import SGLangSender
from megatron_rl.rollout.sglang.server import Server
from megatron_rl.trainer.learner import Learner
from tests.support.models import make_samples, save_model
from tests.support.runs import in_this_process, make_run_folder, read_metrics, save_tokenizer, train_here
from tests.support.servers import KEYS, served_logprobs, sglang_python
from tests.support.workers import config

pytestmark = pytest.mark.sglang
RUN = ["model.path=moe", "reward.name=tests.support.rewards:small_numbers", "rollout.replay_routes=true"]
RUN += ["rollout.sglang.python=./python", "rollout.sglang.flags={skip_tokenizer_init: true}"]
# A server waits here for as long as the file `gate` exists, so a test decides how long a start takes.
PYTHON = '#!/bin/sh\ncase "$1" in *serve.py) while [ -e {gate} ]; do sleep 0.1; done; esac\nexec {python} "$@"\n'


@pytest.fixture(scope="module")
def nodes():
    """Two Ray nodes of one CPU, so that tp=2 takes both. Their GPUs are only numbers."""
    with ExitStack() as cleanup:
        with environment(RAY_OVERRIDE_RESOURCES='{"CPU": 1, "GPU": 4}'):
            head = cleanup.enter_context(cluster_node(LOOPBACK, None))
            cleanup.enter_context(cluster_node(LOOPBACK, head.gcs_address))
        with _starting():
            ray.init(address=head.gcs_address, _node_ip_address=LOOPBACK, logging_level="warning")
        cleanup.callback(ray.shutdown)
        wait_until(lambda: len(ray.nodes()) == 2)
        yield


class Run:
    """A run on a tiny MoE, whose replicas a test can reach."""

    def __init__(self, folder, monkeypatch):
        self.gate, self._monkeypatch, self.engine, self.logs = folder / "gate", monkeypatch, None, set()
        monkeypatch.chdir(make_run_folder(folder))
        save_tokenizer(save_model(folder / "moe", "moe", intermediate_size=64))
        Path("python").write_text(PYTHON.format(gate=self.gate, python=sglang_python()))
        Path("python").chmod(0o755)
        launch = SGLangEngine.launch

        def remember(*arguments, **options):
            self.engine = launch(*arguments, **options)
            return self.engine

        monkeypatch.setattr(SGLangEngine, "launch", remember)

    def before(self, owner, name, actions):
        """Run `actions[n]` before the nth call of a method."""
        method, calls = getattr(owner, name), itertools.count(1)

        def call(*arguments, **options):
            actions.get(next(calls), bool)()
            return method(*arguments, **options)

        self._monkeypatch.setattr(owner, name, call)

    def train(self, *options):
        with in_this_process():
            lines = train_here(*RUN, *options)
        assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
        assert all(line["grad_norm"] > 0 for line in lines)
        return {name: [line.get(name) for line in lines] for name in {name for line in lines for name in line}}

    def leaders(self, replica):
        """Return a replica's first process on each of its nodes."""
        port = self.engine.urls[replica].rpartition(":")[2]
        found = {one: flags for one in psutil.Process().children(True) if (flags := flags_of(one))}
        [address] = {flags["--dist-init-addr"] for flags in found.values() if flags["--port"] == port}
        own = [one for one, flags in found.items() if flags["--dist-init-addr"] == address]
        self.logs |= {one.environ()["MEGATRON_RL_FOLDER"] for one in own}
        return sorted(own, key=lambda one: found[one]["--node-rank"])

    def kill(self, replica):
        os.killpg(self.leaders(replica)[0].pid, signal.SIGKILL)

    def await_ready(self, count):
        wait_until(lambda: self.engine.relaunches and len(self.engine._replicas.fleet.servers) == count)


@pytest.fixture
def run(nodes, tmp_path, monkeypatch):
    yield (made := Run(tmp_path, monkeypatch))
    for folder in made.logs:
        shutil.rmtree(folder, ignore_errors=True)
    wait_until(lambda: not any(map(flags_of, psutil.Process().children(True))))


def flags_of(process):
    with suppress(psutil.Error):
        if "--node-rank" in (words := process.cmdline()) and "_Keeper" in process.parent().name():
            return dict(itertools.pairwise(words))
    return {}


def rank_of(leader, title="scheduler"):
    return next(one for one in leader.children(True) if one.cmdline()[0].startswith(f"sglang::{title}"))


def wait_until(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def assert_on_policy(metrics):
    assert max(metrics["logprob_gap/max"]) < 1e-4
    assert set(metrics["routing/mismatch"]) == {0}


@pytest.mark.timeout(1200)
def test_a_replica_on_two_nodes_trains_and_its_death_in_a_rollout_costs_no_step(run, monkeypatch, caplog):
    seen, calls, call = {}, [], Server.call

    def record(server, route, body=None, **options):
        calls.append((server.url, route, (body or {}).get("action")))
        return call(server, route, body, **options)

    def kill_a_rank_on_the_second_node():
        leaders = run.leaders(0)
        family = [one for leader in leaders for one in (leader, *leader.children(True))]
        seen["nodes"] = {leader.parent().parent() for leader in leaders}
        seen["hosts"] = {link.laddr.ip for one in family for link in one.net_connections() if link.status == "LISTEN"}
        seen["urls"], seen["leaders"] = run.engine.urls, leaders
        run.gate.touch()
        rank_of(leaders[1]).kill()

    def let_the_start_end():
        wait_until(lambda: not any(leader.is_running() for leader in seen["leaders"]))
        run.gate.unlink()
        run.await_ready(2)

    def leave_only_the_new_one():
        run.gate.touch()
        run.kill(1)

    monkeypatch.setattr(Server, "call", record)
    run.before(SGLangEngine, "generate", {2: kill_a_rank_on_the_second_node, 5: leave_only_the_new_one})
    run.before(Learner, "learn", {3: let_the_start_end})
    metrics = run.train("rollout.sglang.replicas=2", "rollout.sglang.tp=2", "rollout.sglang.verify=all", "steps=5")

    assert (len(seen["nodes"]), seen["hosts"]) == (2, {LOOPBACK})
    assert metrics["sync/replicas"] == [2, 2, 1, 2, 2]  # steps 2 and 3 did not wait for the start
    assert metrics["sync/relaunches"][::3] == [0, 1]
    assert_on_policy(metrics)
    new, _ = servers = run.engine._replicas.servers
    assert new.url not in seen["urls"]
    assert [(one.facts["nnodes"], one.facts["load_format"]) for one in servers] == [(2, "dummy"), (2, "auto")]
    proofs = [calls.count((url, "/weights_checker", "reset_tensors")) for url in [*seen["urls"], new.url]]
    assert proofs == [1, 1, 2]  # the new one has no load of its own to be compared with
    assert f"Replica 0, {seen['urls'][0]}, is lost" in caplog.text
    assert f"Replica 0 is back at {new.url} (relaunch 1 of 5)" in caplog.text


def test_gpus_are_reserved_by_whole_nodes_or_packed_and_are_given_back(nodes, monkeypatch):
    def where(places):
        task = ray.remote(lambda: (ray.get_runtime_context().get_node_id(), len(ray.get_gpu_ids())))
        return [ray.get([task.options(**part.options).remote() for part in parts], timeout=300) for parts in places]

    with reserved(1, 8, "cuda") as places:
        [[(first, gpus), (second, _)]] = where(places)
    assert first != second
    assert gpus == 4
    with reserved(2, 2, "cuda") as places:
        [one], [other] = where(places)
        assert one == other
        monkeypatch.setattr("megatron_rl.rollout.sglang.placement.PLACEMENT_SECONDS", 0.5)
        with pytest.raises(RolloutError, match="4 free GPUs on each of 2 nodes"), reserved(1, 8, "cuda"):
            pass
    wait_until(lambda: ray.available_resources().get("GPU") == 8)


@pytest.mark.large
@pytest.mark.parametrize("staleness", [0, 1])
def test_a_run_waits_for_its_only_replica_and_ends_when_that_has_no_life_left(run, staleness):
    def kill_its_keeper():
        run.leaders(0)[0].parent().kill()

    run.before(Learner, "learn", {1: kill_its_keeper, 4: lambda: run.kill(0)})
    asked = ("_complete_group", {7: lambda: run.kill(0)}) if staleness else ("generate", {3: lambda: run.kill(0)})
    run.before(SGLangEngine, *asked)
    with pytest.raises(RolloutError, match="max_relaunches=2 allows no further launch"):
        run.train("rollout.sglang.max_relaunches=2", f"rollout.max_staleness={staleness}", "steps=6")
    lines = read_metrics(Path("out"))
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert lines[-1]["sync/relaunches"] == 2
    assert staleness or max(line["logprob_gap/max"] for line in lines) < 1e-4


@pytest.mark.large
@pytest.mark.parametrize("hung", ["scheduler", "detokenizer"])
def test_a_death_in_an_update_and_a_hung_process_cost_no_step(run, hung):
    def hang():
        run.engine._replicas.servers[1].timeout = 10
        rank_of(run.leaders(1)[0], hung).suspend()
        run.gate.touch()

    run.before(Server, "begin_update", {3: lambda: run.kill(0)})  # two calls a step
    run.before(Learner, "learn", {2: lambda: run.await_ready(2), 3: hang})
    metrics = run.train("rollout.sglang.replicas=2", "rollout.sglang.flags={skip_tokenizer_init: false}", "steps=5")
    assert (metrics["sync/replicas"][::2], run.engine.lost_replicas) == ([2, 2, 1], 2)
    assert_on_policy(metrics)


@pytest.mark.large
@pytest.mark.parametrize(("replicas", "tp"), [(1, 2), (2, 1)])
def test_colocated_replicas_read_no_weights_and_start_only_while_the_trainer_is_away(run, monkeypatch, replicas, tp):
    events, serve, look_up = [], Keepers.serve, WorkerGroup.__getattr__

    def serving(keepers):
        events.append("<")
        server = serve(keepers)
        events.append(">")
        return server

    def moving(group, name):
        def move(**options):
            events.append("off" if name == "offload_to_cpu" and not options else "on")
            look_up(group, name)(**options)

        return move if name in ("offload_to_cpu", "reload_to_gpu") else look_up(group, name)

    def hang_and_then_die():
        leader = run.leaders(0)[0]
        rank_of(leader).suspend()
        threading.Timer(5, os.killpg, [leader.pid, signal.SIGKILL]).start()

    monkeypatch.setattr(Keepers, "serve", serving)
    monkeypatch.setattr(WorkerGroup, "__getattr__", moving)
    monkeypatch.setitem(cluster._BUNDLES, "cpu", {"CPU": 0.6})  # one rank on each node
    run.before(SGLangEngine, "release_memory", {2: lambda: run.kill(0)})  # after the first rollout
    if replicas == 1:
        run.before(SGLangEngine, "generate", {3: lambda: run.kill(0)})
    else:  # in the fourth update, once the replica has been found alive
        run.before(SGLangSender, "__init__", {4: hang_and_then_die})
    options = [f"rollout.sglang.replicas={replicas}", f"rollout.sglang.tp={tp}", "rollout.sglang.colocate=true"]
    metrics = run.train(*options, "parallel.dp=2", "steps=5")

    assert metrics["sync/replicas"] == ([1] * 5 if replicas == 1 else [2, 1, 2, 1, 2])
    assert metrics["sync/relaunches"][-1] == 2
    assert_on_policy(metrics)
    facts = {(one.facts["nnodes"], one.facts["load_format"]) for one in run.engine._replicas.servers}
    assert facts == {(tp, "dummy")}
    assert events.count("<") == replicas + 2
    assert re.fullmatch(r"(on|off(<+>+)?)+", "".join(events))


@pytest.mark.large
@pytest.mark.parametrize(("tp", "ep"), [(2, 1), (4, 4)])  # with all three sizes equal, SGLang needs NCCL
def test_attention_dp_gives_the_trainers_log_probs_and_routes_also_across_an_interruption(run, monkeypatch, tp, ep):
    monkeypatch.setattr("megatron_rl.rollout.sglang.placement.count_nodes", lambda *_: 1)  # nodes need their own ports
    options = [f"rollout.sglang.tp={tp}", "rollout.sglang.attention_dp=2", f"rollout.sglang.ep={ep}"]
    options += ["rollout.max_staleness=1", "rollout.max_new_tokens=40", "optimizer.lr=1e-12"]
    metrics = run.train(*options, "steps=4")
    [server] = run.engine._replicas.servers
    assert (server.facts["attn_dp_size"], server.facts["ep_size"]) == (2, ep)
    assert_on_policy(metrics)


@pytest.mark.large
def test_an_own_loop_hears_of_the_death_and_its_next_update_waits_for_the_new_replica(run):
    options = {"python": "./python", "flags": {"skip_tokenizer_init": True}, "api_key": KEYS["api_key"]}
    run.gate.touch()
    with pytest.raises(RolloutError, match="not ready within startup_timeout=1 s"):
        SGLangEngine.launch("moe", device="cpu", startup_timeout=1, **options)
    run.gate.unlink()
    with (
        SGLangEngine.launch("moe", device="cpu", verify="logprobs", **options) as engine,
        MegatronWorker(config("moe", optimizer={"lr": 0.01})) as worker,
    ):
        worker.train_step(make_samples(), GRPOLoss())
        worker.update_weights(engine)
        run.kill(0)
        run.await_ready(1)
        with pytest.raises(RolloutError, match="Every replica that held the weights has died"):
            engine.generate([[3]], max_new_tokens=1)  # the new one has the checkpoint's
        worker.update_weights(engine)
        run.kill(0)
        worker.update_weights(engine)
        assert (engine.relaunches, engine._replicas.servers[0].facts["load_format"]) == (2, "auto")
        ours = torch.cat(worker.compute_logps(make_samples()))
        torch.testing.assert_close(served_logprobs(engine.urls, make_samples()), ours, rtol=0, atol=1e-4)
