"""The worker without Ray: its life cycle, and what it refuses."""

import gc
import os

import psutil
import pytest
import torch
import torch.distributed as dist

from megatron_rl import InputError, LossError, MegatronWorker, Sample, WorkerError, dispatch_collect
from megatron_rl.losses import GKDLoss, GRPOLoss, LossOutput, Metric
from tests.support import reference
from tests.support.ambient import callers_settings
from tests.support.bad_input import BAD_BATCHES, BUDGET, GOOD
from tests.support.losses import loss_from
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.runs import torchrun
from tests.support.workers import config, step_gradient, weights

SAMPLES = make_samples()


def test_bad_input_is_refused_on_every_rank_and_loses_no_gradient(tiny):
    options = config(tiny("qwen3"), parallel={"dp": 2, "pp": 2}, packing={"max_tokens": BUDGET})

    def run():
        with MegatronWorker(options) as worker:
            with pytest.raises(InputError, match="Call forward_backward first"):
                worker.optimizer_step()
            worker.forward_backward(SAMPLES, GRPOLoss())
            for samples, message in BAD_BATCHES:
                with pytest.raises(InputError, match=message):
                    worker.train_step(samples, GRPOLoss())
            for loss, message in [
                (GRPOLoss, "must be an instance"),
                (GRPOLoss(reduction="sequence_sum"), "share a reduction"),
                (loss_from(None, requires=("weight",)), r"samples\[0\].extra\['weight'\] is missing"),
                (loss_from(None, whole_groups=True), r"samples\[0\].group is missing"),
            ]:
                with pytest.raises(InputError, match=message):
                    worker.train_step([GOOD], loss)
            rank = dist.get_rank()
            for change in ({"advantages": rank + 1}, {"extra": {"weight": rank}}, {"group": rank or None}):
                with pytest.raises(InputError, match="different samples"):
                    worker.train_step([GOOD, GOOD.replace(**change)], GRPOLoss())
            with pytest.raises(InputError, match=r"rank 2: samples is empty"):
                worker.compute_logps([] if dist.get_rank() == 2 else [GOOD])
            return step_gradient(worker, worker.optimizer_step)[1]

    reference.assert_close(on_ranks(4, run)[0], reference.gradient(tiny("qwen3"), SAMPLES)[1])


def test_a_faulty_loss_is_reported_on_every_rank_and_the_next_step_is_clean(tiny):
    options = config(tiny("qwen3"), parallel={"tp": 2, "pp": 2}, packing={"max_tokens": BUDGET})
    faults = [
        (lambda policy, batch: 1 / 0, r"(?s)rank 2: AdHocLoss failed on samples\[.*ZeroDivisionError"),
        (lambda policy, batch: policy.logprobs.mean(), r"shape \[\], as if it took a mean"),
        (lambda policy, batch: policy.logprobs[:, None], "Return them unreduced"),
        (lambda policy, batch: policy.logprobs.detach(), "do not depend on the policy"),
        (lambda policy, batch: policy.logprobs * batch["ref_logprobs"], r"samples\[\d+\] has no 'ref_logprobs'"),
        (lambda policy, batch: batch.group_sum(policy.logprobs), "Set whole_groups"),
        (lambda policy, batch: LossOutput(policy.logprobs, {"loss": policy.logprobs}), "reports 'loss' itself"),
        (lambda policy, batch: LossOutput(policy.logprobs, {"logprob_gap/mean": 0.0}), "'logprob_gap/mean' itself"),
    ]

    def run():
        with MegatronWorker(options) as worker:
            for forward, message in faults:
                worker.forward_backward(SAMPLES[:2], GRPOLoss())
                with pytest.raises(LossError, match=message):
                    worker.train_step(SAMPLES, loss_from(forward))
            return step_gradient(worker, lambda: worker.train_step(SAMPLES, GRPOLoss()))[1]

    reference.assert_close(on_ranks(4, run)[0], reference.gradient(tiny("qwen3"), SAMPLES)[1])


def test_empty_responses_and_odd_strides_train_under_torchrun_as_in_one_process(tiny):
    path = tiny("qwen3")
    fields = dict.fromkeys(("loss_mask", "advantages", "old_logprobs", "rollout_logprobs"), ())
    empty = Sample(prompt=[5], response=[], teacher_hidden=torch.ones(0, 4).bfloat16(), extra={"weight": []}, **fields)
    column = Sample(prompt=[5], response=torch.tensor([[7, 8]])[:, 0], advantages=1.0)

    def run():
        with MegatronWorker(config(path, parallel={"dp": 2})) as worker:
            assert [len(one) for one in worker.compute_logps([empty, column])] == [0, 1]
            assert worker.train_step([empty], GRPOLoss())["grad_norm"] == 0
            return worker.train_step([empty, column], GRPOLoss())["loss"]

    assert on_ranks(2, run) == [-1, -1]


@pytest.mark.parametrize("lora", [None, {"r": 2, "target_modules": "all-linear"}], ids=["full", "lora"])
def test_a_callers_torch_settings_change_no_bit_of_any_verb(tiny, tmp_path, lora):
    options, teacher = config(tiny("moe"), optimizer={"lr": 0.01}, lora=lora), tiny("qwen3")
    product = loss_from(lambda policy, batch: policy.logprobs @ torch.eye(len(policy.logprobs)))
    loss = GRPOLoss(kl_coef=0.1) + GKDLoss() + product

    def run(name):
        with callers_settings(name), MegatronWorker(options) as worker:
            worker.init_teacher_model(teacher)
            metrics = [worker.train_step(SAMPLES, loss) for _ in range(2)]
            worker.save_checkpoint(tmp_path / name)
            worker.load_checkpoint(tmp_path / name)
            top = [one.logprobs for one in worker.compute_teacher_topk(SAMPLES, 2)]
            return metrics, top, worker.compute_logps(SAMPLES, return_routes=True), weights(worker)

    wanted = run("none")
    for name in ("training", "inference"):
        torch.testing.assert_close(run(name), wanted, rtol=0, atol=0, msg=f"{name}: {{}}".format)


def test_metric_reductions_merge_steps_and_do_not_wait_for_the_weights(tiny):
    def forward(policy, batch):
        kinds = ("mean", "sequence_mean", "sum", "max", "min")
        return LossOutput(policy.logprobs, {kind: Metric(policy.logprobs, kind) for kind in kinds})

    with MegatronWorker(config(tiny("moe"), optimizer={"overlap": True})) as worker:
        assert worker.get_metric_reductions() == {}
        metrics = worker.train_step(SAMPLES, loss_from(forward))
        found = worker.get_metric_reductions()
        assert worker._training.models.policy._optimizer.overlap._stale
    tokens = sum(int(sample.trained.sum()) for sample in SAMPLES)
    wanted = dict.fromkeys(("loss", "mean"), ("mean", tokens)) | dict.fromkeys(("grad_norm", "lr"), ("mean", 1))
    wanted |= dict.fromkeys(("sum", "skipped_step", "tokens/trained"), ("sum", 0))
    wanted |= {"max": ("max", 0), "routing/max_load": ("max", 0), "min": ("min", 0)}
    wanted["sequence_mean"] = ("mean", sum(bool(sample.trained.any()) for sample in SAMPLES))
    assert found.keys() == metrics.keys()
    assert {name: found[name] for name in wanted} == wanted


def test_a_home_path_works_inside_a_users_method_too(tiny, tmp_path, monkeypatch):
    class Saver(MegatronWorker):
        @dispatch_collect("broadcast", "first")
        def save_all(self):
            self.save_hf("~/model")
            self.save_checkpoint("~/checkpoint")
            self.load_checkpoint("~/checkpoint")
            self.init_teacher_model("~/model")

    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    with Saver(config(tiny("llama"))) as worker:
        worker.save_all()
        worker.init_teacher_model("./home/model")
    assert (os.listdir(), sorted(os.listdir("home"))) == (["home"], ["checkpoint", "model"])


def test_a_stale_sample_needs_old_logprobs(tiny):
    with MegatronWorker(config(tiny("llama"), optimizer={"lr": 1e-3})) as worker:
        sample = GOOD.replace(weight_version=worker.weight_version)
        [old] = worker.compute_logps([sample])
        worker.train_step([sample], GRPOLoss())
        with pytest.raises(InputError, match="no old_logprobs"):
            worker.train_step([sample], GRPOLoss())
        assert worker.train_step([sample.replace(old_logprobs=old)], GRPOLoss())["ratio"] > 1


def test_workers_share_a_process_and_leave_nothing_behind(tiny):
    first, second = MegatronWorker(config(tiny("qwen3-tied"))), MegatronWorker(config(tiny("qwen3")))
    with pytest.raises(InputError, match="Another worker"):
        MegatronWorker(config(tiny("qwen3"), parallel={"tp": 2}))
    first.shutdown()
    first.shutdown()
    with pytest.raises(WorkerError, match="shut down"):
        first.compute_logps(SAMPLES)
    reference.assert_logprobs_close(
        second.compute_logps(SAMPLES), reference.logprobs(reference.load(tiny("qwen3")), SAMPLES)
    )
    second.shutdown()
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("name", "sections"),
    [
        ("qwen3", {}),
        ("deepseek", {"model": {"recompute": "full"}}),
        ("qwen2-moe", {"moe": {"dispatcher": "allgather"}}),
        ("moe", {"parallel": {"pp": 2, "vpp": 2}, "optimizer": {"overlap": True}}),
    ],
)
def test_shutdown_frees_weights_and_sockets_without_waiting_for_the_garbage_collector(tiny, name, sections):
    options = config(tiny(name), **sections)

    def run():
        gc.disable()
        left = []
        for _ in range(3):
            with MegatronWorker(options) as worker:
                worker.train_step(SAMPLES, GRPOLoss())
            left.append((sum(type(one) is torch.nn.Parameter for one in gc.get_objects()), psutil.Process().num_fds()))
        return left

    for left in on_ranks(options.parallel.world_size, run):
        assert left == [(0, left[0][1])] * 3  # Megatron keeps a few groups in its globals until the next worker


def test_a_layout_that_needs_more_ranks_says_how_to_get_them(tiny):
    with pytest.raises(InputError, match=r"2 ranks, but there are 1\. Use WorkerGroup"):
        MegatronWorker(config(tiny("qwen3"), parallel={"dp": 2}))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_refused(tiny):
    with pytest.raises(InputError, match="no GPU is visible"):
        MegatronWorker(config(tiny("qwen3")).model_copy(update={"device": "cuda"}))


def test_torchrun_ranks_get_the_same_right_result_from_a_second_worker_too(tiny, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, sys, torch\n"
        "from megatron_rl.losses import GRPOLoss\n"
        "from tests.support import models, workers\n"
        "workers.train_once(workers.config(sys.argv[1], parallel={'dp': 2}), models.make_samples(), GRPOLoss())\n"
        "sharded = workers.train_once(workers.sharded(sys.argv[1]), models.make_samples(), GRPOLoss())[1]\n"
        "config = workers.config(sys.argv[1], parallel={'tp': 2})\n"
        "torch.save([sharded, workers.train_once(config, models.make_samples(), GRPOLoss())[1]], os.environ['RANK'])\n"
    )
    torchrun(tmp_path, script, tiny("qwen3"))
    for gradient in (one for rank in "01" for one in torch.load(tmp_path / rank)):
        reference.assert_close(gradient, reference.gradient(tiny("qwen3"), SAMPLES)[1])
