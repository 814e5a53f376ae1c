"""WorkerGroup on a real, private Ray instance. Starting actors is slow, so each test covers several behaviours."""

import functools
import ipaddress
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil
import pytest
import ray
import torch
import torch.distributed as dist

from megatron_rl import InputError, LossError, MegatronWorker, WorkerError, WorkerGroup, dispatch_collect
from megatron_rl.compat.ray import loopback_ray
from megatron_rl.losses import GRPOLoss, LossBase, LossOutput
from tests.support import reference
from tests.support.bad_input import BAD_BATCHES, BUDGET
from tests.support.losses import loss_from
from tests.support.models import make_samples
from tests.support.modes import ModesWorker, check_modes
from tests.support.routes import routed_distribution, with_random_routes
from tests.support.workers import config, step_gradient

SAMPLES = make_samples()


@dataclass(frozen=True, kw_only=True)
class SoftGateLoss(LossBase):
    tau: float = 1.0
    requires = ("advantages",)
    reduction = "sequence_mean"

    def forward(self, policy, batch):
        ratio = (policy.logprobs - batch["old_logprobs"]).exp()
        gate = 4 / self.tau * torch.sigmoid(self.tau * (ratio - 1))
        return LossOutput(-gate * batch["advantages"], metrics={"ratio": ratio})


def soft_gate(logprobs, sample):
    return (
        -2
        * torch.sigmoid(2 * ((reference.chosen(logprobs, sample) - sample.old_logprobs).exp() - 1))
        * sample.advantages
    )


class FaultyWorker(MegatronWorker):
    @dispatch_collect("broadcast", "all")
    def pid(self):
        return os.getpid()

    @dispatch_collect("broadcast", "all")
    def wait_for(self, file):
        while not os.path.exists(file):
            time.sleep(0.05)
        return open(file).read()

    @dispatch_collect("broadcast", "all")
    def fail(self, how):
        if self.parallel_info.rank == 1:
            {"raise": lambda: {}["the real cause"], "exit": lambda: os._exit(3), "sleep": lambda: time.sleep(3600)}[
                how
            ]()
        dist.all_reduce(torch.ones(1))


def counted(method):
    @functools.wraps(method)
    def wrapper(self, *args):
        return {**method(self, *args), "wrapped": 1.0}

    return wrapper


class TidyWorker(FaultyWorker):
    """Leaves its files in the working directory."""

    train_step = counted(MegatronWorker.train_step)
    weight_version = property(lambda self: 7)

    def __init__(self, config):
        super().__init__(config.model_copy(update={"temperature": 0.5}))

    def export_weights(self, name):
        return [{name: torch.ones(1)}]

    def shutdown(self):
        open(f"shut-down-{self.parallel_info.rank}", "w").close()
        super().shutdown()

    @dispatch_collect("broadcast", "all")
    def run_out_of_memory(self):
        """In the next backward pass, with another message on each rank."""

        def allocate(gradient):
            hook.remove()
            torch.empty(2**50 + self.parallel_info.rank)

        hook = next(self.model_chunks[0].parameters()).register_hook(allocate)

    @dispatch_collect("broadcast", "all")
    def pause(self, seconds):
        time.sleep(seconds)


# It notes SIGTERM and saves, as a trainer does, and is then killed in the middle of a call.
DRIVER = """\
import signal, sys, time
from megatron_rl import MegatronWorker, WorkerGroup, dispatch_collect
from megatron_rl.losses import GRPOLoss
from tests.support import models, workers

class Sleeper(MegatronWorker):
    @dispatch_collect()
    def sleep(self):
        time.sleep(600)

signals = []
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
with WorkerGroup(workers.config(sys.argv[1]), Sleeper) as actor:
    print("ready", flush=True)
    while not signals:
        time.sleep(0.05)
    time.sleep(2)  # Ray's processes would be gone by now
    actor.train_step(models.make_samples(), GRPOLoss())
    actor.save_checkpoint("saved")
    actor.sleep.submit()
    print("saved", flush=True)
"""


def assert_ended(pids):
    _, alive = psutil.wait_procs([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)], timeout=30)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_a_private_cluster_stays_on_loopback_and_ends_with_its_last_group(tiny, tmp_path, monkeypatch):
    before = {child.pid for child in psutil.Process().children(recursive=True)}
    monkeypatch.chdir(os.path.dirname(tiny("qwen3")))
    options = config(os.path.basename(tiny("qwen3")), parallel={"dp": 2, "pp": 2}, packing={"max_tokens": BUDGET})
    with WorkerGroup(config(tiny("llama"))) as first, WorkerGroup(options, worker_cls=ModesWorker) as actor:
        started = [child for child in psutil.Process().children(recursive=True) if child.pid not in before]
        for process in started:
            assert "dashboard.py" not in " ".join(process.cmdline())
            for connection in process.net_connections():
                address = ipaddress.ip_address(connection.laddr.ip)
                assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, process.cmdline()
        reference.assert_logprobs_close(
            first.compute_logps(SAMPLES), reference.logprobs(reference.load(tiny("llama")), SAMPLES)
        )
        first.shutdown()

        for samples, message in BAD_BATCHES:
            with pytest.raises(InputError, match=message):
                actor.forward_backward(samples, GRPOLoss())
        with pytest.raises(LossError, match=r"(?s)rank 2: .*ZeroDivisionError"):
            actor.forward_backward(SAMPLES, loss_from(lambda policy, batch: 1 / 0))
        with pytest.raises(WorkerError, match=r"rank \d.*TypeError"):  # every rank raised it, so none is stuck
            actor.everyone("text")
        actor.save_hf.submit(tiny("qwen3"))  # refused, and nobody asks for its result
        with pytest.raises(InputError, match=r"earlier call failed: .*holds the starting weights"):
            actor.train_step(SAMPLES, GRPOLoss())
        with pytest.raises(AttributeError, match="no method 'missing'"):
            actor.missing()

        monkeypatch.chdir(tmp_path)
        actor.save_hf("saved", stop_token_ids=[7])
        assert reference.load("saved").generation_config.eos_token_id == [1, 7]
        reference.assert_logprobs_close(
            actor.compute_logps(SAMPLES), reference.logprobs(reference.load("saved"), SAMPLES)
        )
        assert len(next(actor.export_weights(bucket_bytes=1))) == 1  # and the rest is abandoned
        _, gradient = step_gradient(actor, lambda: actor.train_step(SAMPLES, SoftGateLoss(tau=2)))
        reference.assert_close(gradient, reference.gradient(tiny("qwen3"), SAMPLES, soft_gate, "sequence_mean")[1])
        assert actor.weight_version == 1
        check_modes(actor)
    assert not ray.is_initialized()
    assert_ended([process.pid for process in started])


@pytest.mark.timeout(300)
def test_ranks_and_a_private_cluster_outlast_sigterm_but_not_the_driver(tiny, tmp_path):
    command = [sys.executable, "-c", DRIVER, tiny("llama")]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as driver:
        try:
            assert "ready\n" in driver.stdout
            started = psutil.Process(driver.pid).children(recursive=True)
            agents = [process for process in started if "Agent" in process.name()]
            for process in [*started, driver]:
                process.terminate()
            assert "saved\n" in driver.stdout
        finally:
            driver.kill()
    assert (tmp_path / "saved" / "manifest.json").exists()
    for agent in agents:  # Ray's own try for a minute to report the death
        with suppress(psutil.NoSuchProcess):
            agent.kill()
    assert_ended([process.pid for process in started])


@pytest.mark.parametrize("name", ["update_weights", "__enter__", "__exit__"])
def test_an_override_that_cannot_run_on_the_ranks_is_refused_before_ray_starts(tiny, name):
    parent = type("Parent", (MegatronWorker,), {name: lambda *_: None})
    with pytest.raises(InputError, match=rf"never call Mine\.{name}\. .*subclass of WorkerGroup"):
        WorkerGroup(config(tiny("llama")), type("Mine", (parent,), {}))
    assert not ray.is_initialized()


class TestOnTheUsersCluster:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def _cluster(cls):
        with loopback_ray():
            yield

    def test_the_users_placement_group_outlives_the_workers(self, tiny, tmp_path, monkeypatch):
        bundles = ray.util.placement_group([{"CPU": 0.5}])
        with pytest.raises(InputError, match="needs 2 cpu bundles"):
            WorkerGroup(config(tiny("llama"), parallel={"dp": 2}), placement_group=bundles)
        with WorkerGroup(config(tiny("llama")), FaultyWorker, placement_group=bundles) as actor:
            monkeypatch.chdir(tmp_path)
            waiting, later = actor.wait_for.submit("flag"), actor.pid.submit()
            assert not waiting.done()
            (tmp_path / "text").write_text("here")
            (tmp_path / "text").rename("flag")
            pids = later.result()
            assert waiting.done()
            assert waiting.result() == ["here"]
        assert_ended(pids)
        assert ray.util.placement_group_table(bundles)["state"] == "CREATED"

    def test_overrides_run_and_an_error_loses_neither_the_weights_nor_a_submitted_save(
        self, tiny, tmp_path, monkeypatch
    ):
        monkeypatch.chdir(tmp_path)
        options = config(tiny("llama"), parallel={"dp": 2}, optimizer={"overlap": True})

        def run():
            with WorkerGroup(options, TidyWorker) as actor:
                assert actor.train_step(SAMPLES, GRPOLoss())["wrapped"] == 1
                assert actor.get_metric_reductions()["skipped_step"] == ("sum", 0)
                assert (actor.weight_version, actor.config.temperature) == (7, 0.5)
                assert [list(bucket) for bucket in actor.export_weights("mine")] == [["mine"]]
                actor.run_out_of_memory()
                with pytest.raises(WorkerError, match="allocate"):
                    actor.train_step(SAMPLES, GRPOLoss())
                actor.reload_to_gpu()
                actor.pause.submit(0.5)
                actor.save_checkpoint.submit("saved")
                actor.optimizer_step.submit()
                raise LookupError

        with pytest.raises(LookupError, match="There is no gradient"):  # in a note
            run()
        assert sorted(os.listdir()) == ["saved", "shut-down-0", "shut-down-1"]

    @pytest.mark.slow
    def test_an_interrupt_does_not_wait_for_a_hung_rank(self, tiny):
        actor = WorkerGroup(config(tiny("llama")), FaultyWorker)
        pids = actor.pid()
        actor.wait_for.submit("nothing")
        with pytest.raises(KeyboardInterrupt), actor:
            raise KeyboardInterrupt
        assert_ended(pids)

    @pytest.mark.slow
    @pytest.mark.large
    def test_a_worker_with_local_inputs_is_refused(self, tiny):
        class LocalWorker(MegatronWorker):
            def __init__(self, config):
                super().__init__(config, inputs="local")

        with pytest.raises(
            InputError, match="LocalWorker sets inputs='local', but a WorkerGroup takes the whole batch"
        ):
            WorkerGroup(config(tiny("llama")), LocalWorker)

    @pytest.mark.slow
    @pytest.mark.large
    def test_the_ranks_read_routes_from_the_store_and_refuse_bad_ones_together(self, tiny):
        path, routed = tiny("moe"), with_random_routes(SAMPLES)
        bad = routed[-1].replace(routed_experts=routed[-1].routed_experts * 0)
        with WorkerGroup(config(path, parallel={"dp": 2, "ep": 2})) as actor:
            with pytest.raises(InputError, match=r"samples\[11\].routed_experts\[0, 0\] is \[0, 0\], which repeats"):
                actor.train_step([*routed, bad], GRPOLoss())
            found, model = actor.compute_logps(routed), reference.load(path).requires_grad_(False)
        wanted = [reference.chosen(routed_distribution(model, s), s) * reference.mask_of(s) for s in routed]
        reference.assert_logprobs_close(found, wanted)

    def test_a_placement_that_cannot_be_met_says_what_is_free(self, tiny):
        bundles = ray.util.placement_group([{"CPU": 4096}])
        with pytest.raises(WorkerError, match=r"could not place 1 ranks of .*4096.* free"):
            WorkerGroup(config(tiny("llama")), placement_group=bundles, placement_timeout=1)
        ray.util.remove_placement_group(bundles)

    @pytest.mark.parametrize(
        ("how", "timeout", "message"),
        [
            ("raise", 60, r"(?s)^rank 1 on .*KeyError: 'the real cause'.*Traceback.*in fail"),
            ("exit", 60, "^rank 1: its process died"),
            ("sleep", 3, "rank 1 did not finish within the timeout of 3 s"),
        ],
    )
    def test_a_failing_rank_surfaces_while_its_peer_waits_in_a_collective(self, tiny, how, timeout, message):
        with WorkerGroup(config(tiny("llama"), parallel={"dp": 2}), FaultyWorker, timeout=timeout) as actor:
            pids, started = actor.pid(), time.monotonic()
            with pytest.raises(WorkerError, match=message):
                actor.fail(how)
            assert time.monotonic() - started < 30  # a deadline: the collective itself would wait half an hour
            with pytest.raises(WorkerError, match="earlier failure"):
                actor.compute_logps(SAMPLES)
        assert_ended(pids)
        assert ray.is_initialized()
