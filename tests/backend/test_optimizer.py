from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from megatron_rl import InputError, MegatronWorker, WorkerError
from megatron_rl.losses import GRPOLoss, SFTLoss
from tests.support import reference
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import config, weights

SAMPLES = [sample.replace(old_logprobs=None) for sample in make_samples()]
# With Adam's usual eps, the rounding error of a near-zero gradient would decide the sign of a whole step.
ADAMW = {"lr": 1e-2, "betas": (0.8, 0.9), "eps": 1e-3}
SGD = {"lr": 0.5, "momentum": 0.9}


@pytest.mark.parametrize(
    ("name", "options", "cls"), [("adamw", ADAMW, torch.optim.AdamW), ("sgd", SGD, torch.optim.SGD)]
)
@pytest.mark.parametrize(
    ("model", "parallel"), [("qwen2-tied", {"dp": 2, "pp": 2}), ("moe", {"tp": 2, "dp": 2, "ep": 2})], ids=["pp", "ep"]
)
def test_three_clipped_steps_match_torch_and_export_at_once(tiny, name, options, cls, model, parallel):
    path = tiny(model)
    optimizer = {"name": name, "clip_grad": 0.1, "weight_decay": 0.01, "warmup_steps": 2, **options}

    def run():
        with MegatronWorker(config(path, parallel=parallel, optimizer=optimizer)) as worker:
            return [worker.train_step(SAMPLES, GRPOLoss())["grad_norm"] for _ in range(3)], weights(worker)

    twin, norms = reference.load(path), []
    groups = [
        {"params": [p for p in twin.parameters() if (p.ndim > 1) == decay], "weight_decay": 0.01 * decay}
        for decay in (True, False)
    ]
    torch_optimizer = cls(groups, **options)
    for share in (0.5, 1, 1):
        losses = [reference.clipped_surrogate(reference.distribution(twin, s), s) for s in SAMPLES]
        reference.reduce(losses, SAMPLES, "token_mean").backward()
        norms.append(torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.1).item())
        for group in torch_optimizer.param_groups:
            group["lr"] = options["lr"] * share
        torch_optimizer.step()
        torch_optimizer.zero_grad()

    assert min(norms) > 0.1
    for their_norms, their_weights in on_ranks(4, run):
        assert their_norms == pytest.approx(norms, rel=1e-5)
        reference.assert_close(their_weights, reference.as_checkpoint(twin))


@pytest.mark.parametrize(
    ("decay", "wanted"), [("linear", [5, 10, 10, 8, 6, 4, 2, 2]), ("cosine", [5, 10, 10, 8.8284, 6, 3.1716, 2, 2])]
)
def test_the_rate_warms_up_and_decays(tiny, decay, wanted):
    optimizer = {"lr": 10e-6, "min_lr": 2e-6, "warmup_steps": 2, "decay": decay, "decay_steps": 4}
    with MegatronWorker(config(tiny("llama"), optimizer=optimizer)) as worker:
        rates = [worker.train_step(SAMPLES[:1], GRPOLoss())["lr"] * 1e6 for _ in wanted]
        assert worker.weight_version == len(wanted)
    assert rates == pytest.approx(wanted, abs=1e-4)


def test_a_first_bf16_step_at_rate_zero_leaves_the_loaded_weights(tiny):
    options = config(tiny("moe-tied"), model={"dtype": "bfloat16"}, parallel={"dp": 2, "ep": 2}, optimizer={"lr": 0})

    def run():
        with MegatronWorker(options) as worker:
            return worker.train_step(SAMPLES, GRPOLoss())["grad_norm"], weights(worker)

    loaded = {name: tensor.bfloat16() for name, tensor in load_file(f"{options.model.path}/model.safetensors").items()}
    for norm, exported in on_ranks(2, run):
        assert norm > 0
        torch.testing.assert_close(exported, loaded, rtol=0, atol=0)


def test_master_weights_add_up_steps_that_bf16_would_round_away(tiny):
    with MegatronWorker(config(tiny("llama"), model={"dtype": "bfloat16"}, optimizer={"lr": 3e-4})) as worker:
        norm_weights = [weights(worker)["model.norm.weight"]]
        for _ in range(16):
            worker.train_step(SAMPLES[:2], GRPOLoss())
            norm_weights.append(weights(worker)["model.norm.weight"])
    assert norm_weights[0].min() > 0.25  # where bf16 steps by 2e-3 or more
    assert torch.equal(norm_weights[1], norm_weights[0])
    assert not torch.equal(norm_weights[-1], norm_weights[0])


def test_a_new_phase_equals_a_new_worker_on_the_saved_weights(tiny, tmp_path):
    options = {"parallel": {"dp": 2, "pp": 2}, "optimizer": {**ADAMW, "warmup_steps": 3}}
    path, loss = tiny("qwen3-tied"), GRPOLoss(kl_coef=0.5)

    def second_phase(worker):
        return [worker.train_step(SAMPLES, loss) for _ in range(2)], weights(worker)

    def run():
        with MegatronWorker(config(path, **options)) as worker:
            worker.train_step(SAMPLES, loss)
            worker.forward_backward(SAMPLES, SFTLoss())
            with pytest.raises(InputError, match="Call optimizer_step first"):
                worker.reset_optimizer()
            worker.optimizer_step()
            worker.save_hf(tmp_path)
            worker.reset_reference()
            worker.reset_optimizer()
            continued = second_phase(worker)
        with MegatronWorker(config(tmp_path, **options)) as worker:
            return continued, second_phase(worker)

    continued, fresh = on_ranks(4, run)[0]
    torch.testing.assert_close(continued, fresh, rtol=0, atol=0)
    assert continued[0][0]["kl"] == 0 < continued[0][1]["kl"]


def test_a_step_that_fails_half_way_ends_the_worker(tiny, monkeypatch):
    with MegatronWorker(config(tiny("llama"))) as worker:
        monkeypatch.setattr(torch.optim.SGD, "step", Mock(side_effect=MemoryError))
        with pytest.raises(MemoryError):
            worker.train_step(SAMPLES, GRPOLoss())
        for call in (worker.export_weights, lambda: worker.train_step(SAMPLES, GRPOLoss())):
            with pytest.raises(WorkerError, match="weights cannot be trusted"):
                call()
