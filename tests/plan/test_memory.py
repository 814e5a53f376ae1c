"""The planner's bytes against those that real ranks hold."""

import gc
import sys

import cloudpickle
import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader

from megatron_rl import MegatronWorker, Sample
from megatron_rl.losses import SFTLoss
from megatron_rl.plan.activations import layer_bytes
from megatron_rl.plan.groups import read_groups
from megatron_rl.trainer.config import RunConfig
from tests.support.models import make_samples
from tests.support.ranks import on_ranks

# Wide enough that Megatron's padding of each tensor to 64 entries is small, as it is in a real model.
WIDE = {"hidden_size": 128, "intermediate_size": 192}
WIDE_MOE = WIDE | {"moe_intermediate_size": 64}
LORA = {"r": 16, "target_modules": "all-linear"}
CASES = {
    "fp32-cp-dp": ("qwen2", WIDE, {"parallel": {"cp": 2, "dp": 2}, "model": {"dtype": "float32"}}),
    "shared-kv-momentum": (
        "moe",
        WIDE_MOE,
        {"parallel": {"tp": 4, "ep": 2}, "optimizer": {"name": "sgd", "momentum": 0.9}},
    ),
    "glm-vpp-reference": (
        "glm",
        WIDE_MOE,
        {"parallel": {"pp": 2, "vpp": 2, "dp": 2, "ep": 2}, "loss": {"kl_coef": 0.1}},
    ),
    "deepseek-etp-offload": (
        "deepseek",
        WIDE_MOE,
        {"parallel": {"tp": 2, "dp": 2, "ep": 2, "etp": 2}, "optimizer": {"offload": True}},
    ),
    "lora": ("moe-mixed", WIDE_MOE, {"parallel": {"tp": 2, "dp": 2, "ep": 2}, "lora": LORA}),
    "lora-tied-ends": (
        "qwen3-tied",
        WIDE | {"vocab_size": 1001},
        {"parallel": {"tp": 2, "dp": 2}, "lora": {"r": 16, "target_modules": ["embed_tokens", "lm_head"]}},
    ),
    "tied-teacher": ("qwen3-5-layers", WIDE, {"parallel": {"tp": 2, "pp": 2}, "loss": {"name": "gkd"}}),
}


def run_config(path, model=(), **sections):
    return RunConfig(
        model={"path": path, **dict(model)}, device="cpu", data={"path": "x"}, steps=1, output_dir="x", **sections
    )


def storages(tensors):
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}


def live_bytes():
    gc.collect()
    return sum(storages(one for one in gc.get_objects() if type(one) in (torch.Tensor, torch.nn.Parameter)).values())


def allocated(run, folder):
    """Every tensor in the process is counted, so the optimizer's state is whatever a step leaves besides."""
    samples = make_samples()
    with MegatronWorker(run.worker_config()) as worker:
        weights = [one for chunk in worker.model_chunks for one in (*chunk.parameters(), *chunk.buffers())]
        found = {"weights": sum(storages(weights).values())}
        start = live_bytes() - found["weights"]
        if run.teacher:
            worker.init_teacher_model(run.teacher.path)
        found["teacher"] = live_bytes() - start - sum(found.values())
        if run.loss.get("kl_coef"):
            worker.reset_reference()
        found["reference"] = live_bytes() - start - sum(found.values())
        worker.train_step(samples, SFTLoss())
        trained = [one for chunk in worker.model_chunks for one in chunk.parameters() if one.requires_grad]
        found["gradients"] = sum(storages(one.main_grad for one in trained).values())
        found["optimizer"] = live_bytes() - start - sum(found.values())
        worker.save_checkpoint(folder)
        return worker.parallel_info.pp_rank, found


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def measured(tiny, saved):
    runs = {}
    for case, (name, sizes, sections) in CASES.items():
        teacher = {"teacher": {"path": tiny("llama", **WIDE)}} if case == "tied-teacher" else {}
        runs[case] = run_config(tiny(name, **sizes), **sections, **teacher)
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    ranks = on_ranks(4, lambda: {case: allocated(run, saved / case) for case, run in runs.items()})
    return {case: (run, [rank[case] for rank in ranks]) for case, run in runs.items()}


@pytest.mark.parametrize("case", CASES)
def test_each_rank_holds_what_the_plan_says(measured, case):
    run, ranks = measured[case]
    [group] = read_groups(run)
    for stage, found in ranks:
        planned = group.on_device(stage)._asdict()
        planned["optimizer"] += group.on_host(stage)  # here both are the same memory
        assert {part: planned[part] for part in found} == pytest.approx(found, rel=0.05)


@pytest.mark.parametrize("case", CASES)
def test_the_ranks_snapshots_add_up_to_the_tensors_of_their_checkpoint(measured, saved, case):
    run, ranks = measured[case]
    [group] = read_groups(run)
    tensors = FileSystemReader(saved / case).read_metadata().state_dict_metadata.values()
    found = sum(one.size.numel() * one.properties.dtype.itemsize for one in tensors)
    planned = sum(group.snapshot_bytes(stage) for stage, _ in ranks)
    # A router's bias is no parameter. What TP does not divide, as half of LoRA's factors, is counted on each rank.
    assert 0.999 <= planned / found <= (1.25 if run.lora else 1.03)


@pytest.mark.parametrize(("name", "sizes"), [("qwen3", WIDE), ("moe", WIDE_MOE), ("deepseek", WIDE_MOE)])
def test_the_activation_estimate_is_near_what_autograd_saves(tiny, name, sizes):
    run = run_config(tiny(name, **sizes), packing={"max_tokens": 128})
    saved = []
    with MegatronWorker(run.worker_config()) as worker:
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda one: one):
            worker.forward_backward([Sample(prompt=[2] * 127, response=[3])], SFTLoss())
        weights = storages(worker.model_chunks[0].parameters())
    found = sum(size for address, size in storages(saved).items() if address not in weights)
    family = read_groups(run)[0].model.family
    assert sum(layer_bytes(run, family, layer) for layer in family.layer_specs) == pytest.approx(found, rel=0.25)
