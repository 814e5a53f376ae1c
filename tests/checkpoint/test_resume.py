"""A run that is saved and loaded is the same run, in its own layout and in others."""

from dataclasses import dataclass

import pytest
import torch
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from safetensors.torch import load_file

from megatron_rl import MegatronWorker
from megatron_rl.losses import GRPOLoss, LossOutput, ValueLoss
from tests.support import reference
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import config, weights

SAMPLES = [s.replace(returns=s.old_logprobs + 4, old_values=s.rollout_logprobs + 4) for s in make_samples()[:6]]
# With Adam's usual eps, the rounding error of a near-zero gradient would decide the sign of a whole step.
ADAMW = {"lr": 1e-2, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.01, "warmup_steps": 4}
SGD = {"name": "sgd", "lr": 0.1, "momentum": 0.9, "decay": "linear", "decay_steps": 6}
LORA = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}
EXACT = {"rtol": 0, "atol": 0}
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def stored(path):
    """Every whole tensor of a checkpoint, as torch alone reads it."""
    reader = dcp.FileSystemReader(path)
    described = reader.read_metadata().state_dict_metadata
    tensors = {key: torch.empty(one.size, dtype=one.properties.dtype) for key, one in described.items()}
    dcp.load(tensors, storage_reader=reader, no_dist=True)
    return tensors


def two_steps(worker):
    loss = ValueLoss() if worker.config.model.head == "value" else GRPOLoss(kl_coef=0.5)
    return [worker.train_step(SAMPLES, loss)["lr"] for _ in range(2)]


def finish(worker, path):
    rates = two_steps(worker)
    worker.save_checkpoint(path)
    tensors = weights(worker)
    if worker.config.model.head == "lm":
        tensors["reference"] = torch.cat(worker.compute_ref_logps(SAMPLES))
    return (rates, worker.weight_version), tensors


CASES = {  # the model, whether the reference moves, the options, and the layouts: the first saves, and each loads
    "tied": (
        "qwen2-tied",
        False,
        {"optimizer": ADAMW},
        [{"parallel": {"pp": 2, "vpp": 2, "cp": 2}}, {"parallel": {"tp": 4}}],
    ),
    "experts": (
        "glm",
        True,
        {"optimizer": ADAMW},
        [
            {"parallel": {"tp": 2, "dp": 2, "ep": 2, "etp": 2}},
            {"parallel": {"pp": 2, "dp": 2}, "moe": {"experts": "sequential"}, "optimizer": ADAMW | {"offload": True}},
        ],
    ),
    "lora": (
        "deepseek",
        True,
        {"optimizer": ADAMW, "lora": LORA | {"exclude_modules": r"model\.layers\.0\..*"}},  # a stage without any
        [{"parallel": {"pp": 2}}, {"parallel": {"tp": 2, "etp": 2}, "optimizer": ADAMW | {"offload": True}}],
    ),
    "critic": (
        "llama",
        False,
        {"optimizer": SGD | {"offload": True}, "model": {"head": "value"}},
        [{"parallel": {"dp": 2}}, {"parallel": {"tp": 2}, "optimizer": SGD}],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_four_steps_equal_two_and_a_new_worker_and_two_more(tiny, tmp_path, case):
    name, moves, sections, layouts = CASES[case]
    path = tiny(name, num_hidden_layers=4 if case == "tied" else 2, critic=case == "critic")
    configs = [config(path, **sections | layout) for layout in layouts]

    def run():
        with MegatronWorker(configs[0]) as worker:
            two_steps(worker)
            if moves:
                worker.reset_reference()
                worker.train_step(SAMPLES, GRPOLoss())  # so that the reference is not the saved policy either
            worker.save_checkpoint(tmp_path / "half")
            outcomes = [finish(worker, tmp_path / "straight")]
        for number, options in enumerate(configs):
            with MegatronWorker(options) as worker:
                worker.load_checkpoint(tmp_path / "half")
                outcomes.append(finish(worker, tmp_path / str(number)))
        return outcomes

    for straight, same, other in on_ranks(configs[0].parallel.world_size, run):
        assert straight[0] == same[0] == other[0]
        torch.testing.assert_close(same[1], straight[1], **EXACT)
        reference.assert_close(other[1], straight[1])
    moments = stored(tmp_path / "straight")
    torch.testing.assert_close(stored(tmp_path / "0"), moments, **EXACT)
    reference.assert_close(stored(tmp_path / "1"), moments)
    assert any(key.startswith("reference/") for key in moments) == moves
    assert all(".lora." in key for key in moments) == (case == "lora")


def test_bf16_keeps_its_master_weights_in_every_layout_with_and_without_offload(tiny, tmp_path):
    path = tiny("moe-tied", num_hidden_layers=2)

    def build(offload, **parallel):
        optimizer = ADAMW | {"offload": offload}
        return MegatronWorker(config(path, model={"dtype": "bfloat16"}, optimizer=optimizer, parallel=parallel))

    def run():
        with build(False, dp=2, ep=2) as worker:
            two_steps(worker)
            worker.save_checkpoint(tmp_path / "half")
            saved = weights(worker)
            finish(worker, tmp_path / "straight")
        with build(True, dp=2, ep=2) as worker:
            worker.load_checkpoint(tmp_path / "half")
            worker.offload_to_cpu()
            worker.reload_to_gpu()
            finish(worker, tmp_path / "resumed")
        for offload, parallel in ((False, {"pp": 2}), (True, {"tp": 2})):
            with build(offload, **parallel) as worker:
                worker.train_step(SAMPLES, GRPOLoss())  # the optimizer has copies of other weights by now
                worker.load_checkpoint(tmp_path / "half")
                worker.save_checkpoint(tmp_path / f"again-{offload}")
                for _ in range(2):
                    worker.forward_backward(SAMPLES, GRPOLoss())
                    assert worker.optimizer_step(lr=0.0)["grad_norm"] > 0
                    torch.testing.assert_close(weights(worker), saved, **EXACT)
                    worker.reset_optimizer()

    on_ranks(2, run)
    half = stored(tmp_path / "half")
    master = half["master/decoder.final_layernorm.weight"]
    assert not torch.equal(master, master.bfloat16().float())
    torch.testing.assert_close(stored(tmp_path / "resumed"), stored(tmp_path / "straight"), **EXACT)
    for offload in (False, True):
        torch.testing.assert_close(stored(tmp_path / f"again-{offload}"), half, **EXACT)


def read_with_megatron(folder):
    if not hasattr(dcp.metadata.TensorProperties, "strides"):  # with it, in torch 2.15, this raises a TypeError
        return dist_checkpointing.load_plain_tensors(str(folder))
    whole = {
        key: dist_checkpointing.ShardedTensor.from_rank_offsets(key, torch.empty(one.size, dtype=one.properties.dtype))
        for key, one in dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.items()
    }
    return dist_checkpointing.load(whole, str(folder), validate_access_integrity=False)


def test_each_expert_keeps_its_own_values_and_megatron_reads_them(tiny, tmp_path):
    path = tiny("moe", num_hidden_layers=2)
    original = load_file(f"{path}/model.safetensors")

    def build(**parallel):
        return MegatronWorker(config(path, optimizer=ADAMW, parallel=parallel))

    def expert_moments(worker):
        for chunk in worker.model_chunks:
            owners = {one: layer.mlp for layer in chunk.decoder.layers for one in layer.mlp.experts.parameters()}
            for parameter, start, master, state in worker._training.models.policy._optimizer.shards():
                if parameter in owners:
                    numbers = torch.tensor(owners[parameter].local_expert_indices, dtype=torch.float32)
                    yield state["exp_avg"], numbers.repeat_interleave(parameter[0].numel())[start:][: len(master)]

    def run():
        with build(dp=2, ep=2) as worker:
            for moment, numbers in expert_moments(worker):
                moment.copy_(numbers)
            worker.save_checkpoint(tmp_path)
        for parallel in ({"dp": 2}, {"pp": 2}):
            with build(**parallel) as worker:
                worker.load_checkpoint(tmp_path)
                torch.testing.assert_close(*zip(*expert_moments(worker), strict=True), **EXACT)
                with worker._training.models.policy._model.scope():
                    tensors = read_with_megatron(tmp_path)
        return tensors

    tensors = on_ranks(2, run)[0]
    for expert in range(4):
        halves = [original[f"model.layers.1.mlp.experts.{expert}.{part}_proj.weight"] for part in ("gate", "up")]
        name = f"decoder.layers.1.mlp.experts.linear_fc1.weight/{expert}"
        assert torch.equal(tensors[f"weights/{name}"], torch.cat(halves))
        assert tensors[f"exp_avg/{name}"].unique().tolist() == [expert]
    assert torch.equal(tensors["weights/output_layer.weight"], original["lm_head.weight"])


@dataclass(frozen=True, kw_only=True)
class NoisyLoss(GRPOLoss):
    def forward(self, policy, batch):
        output = super().forward(policy, batch)
        return LossOutput(output.values * torch.rand_like(policy.logprobs), output.metrics)


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_a_worker_goes_back_to_its_own_checkpoint_with_its_random_numbers_and_reference(tiny, tmp_path, lora):
    options, loss = config(tiny("llama", num_hidden_layers=2), optimizer=ADAMW, lora=lora), NoisyLoss(kl_coef=0.5)
    state = {"rows": (3, None), 7: [torch.arange(3)], "name": "é"}
    with MegatronWorker(options) as worker:
        worker.train_step(SAMPLES, loss)
        worker.save_checkpoint(tmp_path, user_state=state)
        first = worker.train_step(SAMPLES, loss), weights(worker)
        worker.reset_reference()
        loaded = worker.load_checkpoint(tmp_path)
        torch.testing.assert_close((worker.train_step(SAMPLES, loss), weights(worker)), first, **EXACT)
    assert first[0]["kl"] > 0
    assert repr(loaded) == repr(state)
