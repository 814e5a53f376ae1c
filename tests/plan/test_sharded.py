"""The planner's bytes for the FSDP backend, against those that real ranks hold."""

import json

import pytest
import torch
import transformers

from megatron_rl import InputError, MegatronWorker, Sample
from megatron_rl.backend.fsdp.shards import local
from megatron_rl.bridges.auto_family import AutoFamily
from megatron_rl.losses import SFTLoss
from megatron_rl.plan.groups import read_groups
from megatron_rl.plan.job import Hardware
from megatron_rl.plan.report import print_plan
from megatron_rl.trainer.config import RunConfig
from tests.support.models import make_samples
from tests.support.ranks import on_ranks


def run_config(path, **sections):
    common = {"data": {"path": "x"}, "steps": 1, "output_dir": "x", "device": "cpu", "packing": {"max_tokens": 128}}
    return RunConfig(model={"path": str(path)}, backend="fsdp", **common | sections)


def test_each_rank_holds_what_the_plan_says(architecture):
    teaching = {"teacher": {"path": architecture("gpt_oss")}, "loss": {"name": "grpo", "kl_coef": 0.1}}
    runs = [
        run_config(architecture("gemma3"), parallel={"dp": 2}, **teaching),
        run_config(architecture("nemotron_h"), parallel={"dp": 2}, lora={"r": 4, "target_modules": ["up_proj"]}),
        run_config(architecture("olmoe", num_experts=1, num_experts_per_tok=1), parallel={"dp": 2}),  # fewer than ranks
    ]

    def size(tensors):
        return sum(local(one).untyped_storage().nbytes() for one in tensors)

    def allocated(run):
        with MegatronWorker(run.worker_config()) as worker:
            if run.teacher:
                worker.init_teacher_model(run.teacher.path)
                worker.reset_reference()
            worker.forward_backward(make_samples(), SFTLoss())
            weights, models = list(worker.model_chunks[0].parameters()), worker._training.models
            gradients = sum(local(one.grad).nbytes for one in weights if one.grad is not None)
            worker.optimizer_step()
            others = models.policy._optimizer, models.reference, models.teacher
            return [size(weights), gradients, *(size(one.tensors()) if one else 0 for one in others)]

    for run, found in zip(runs, on_ranks(2, lambda: list(map(allocated, runs)))[0], strict=True):
        assert list(read_groups(run)[0].on_device(0)[:5]) == pytest.approx(found, rel=0.05)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "olmoe"])
def test_the_activation_estimate_is_near_what_autograd_saves(architecture, name):
    run, saved = run_config(architecture(name, hidden_size=128, head_dim=32, intermediate_size=384)), {}

    def note(tensor):
        if not isinstance(tensor._base if tensor._is_view() else tensor, torch.nn.Parameter):
            saved[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    with MegatronWorker(run.worker_config()) as worker, torch.autograd.graph.saved_tensors_hooks(note, lambda one: one):
        worker.forward_backward([Sample(prompt=[2] * 127, response=[3])], SFTLoss())
    assert sum(read_groups(run)[0].model.layer_bytes(run)) == pytest.approx(sum(saved.values()), rel=0.3)


def test_gemma_4_counts_only_the_experts_that_a_token_uses():
    sizes = {"num_hidden_layers": 2, "enable_moe_block": True, "num_experts": 8, "moe_intermediate_size": 16}
    few, more = (AutoFamily(transformers.Gemma4TextConfig(**sizes, top_k_experts=k)) for k in (2, 3))
    assert more.active_parameters - few.active_parameters == 2 * 3 * 16 * few.hf.hidden_size


@pytest.mark.parametrize("name", ["gpt_oss", "mamba2", "qwen3_5"])
def test_a_model_of_real_size_is_offered_only_more_ranks_and_savings(tmp_path, capsys, name):
    (tmp_path / "config.json").write_text(json.dumps(transformers.CONFIG_MAPPING[name]().to_dict()))
    sections = {"parallel": {"dp": 8}, "packing": {}, "rollout": {"sglang": {"urls": ["http://a.invalid:1"]}}}
    assert not print_plan(run_config(tmp_path, device="cuda", **sections), Hardware(80, 8, None))
    offered = capsys.readouterr().out.partition("least divided first:")[2].split()[2:]
    assert {option.partition("=")[0] for option in offered} - {"optimizer.offload"} == {
        "parallel.dp",
        "model.recompute",
    }


def test_true_on_policy_mode_is_refused_where_a_worker_would_refuse_it(architecture):
    with pytest.raises(InputError, match="true_on_policy does not cover model_type='gpt_oss'"):
        print_plan(run_config(architecture("gpt_oss"), true_on_policy=True), Hardware(80, 8, None))
