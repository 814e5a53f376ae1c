"""The CUDA branch on several ranks, over a pretend NCCL."""

import gc
from functools import partial

import pytest
import torch
import torch.distributed as dist

from benchmarks.agreement import largest_error
from benchmarks.gpu_check import training
from benchmarks.gpu_check.__main__ import MODEL
from megatron_rl import MegatronWorker, WorkerConfig
from megatron_rl.losses import GKDLoss, GRPOLoss, SFTLoss, ValueLoss
from megatron_rl.ranks import gather
from megatron_rl.weights.source import Delivery
from tests.support import architectures, reference
from tests.support.adapters import factors, peft_gradient, random_adapter
from tests.support.models import make_samples
from tests.support.pretend_gpu.launch import on_pretend_gpus
from tests.support.routes import with_random_routes
from tests.support.servers import sharded_source
from tests.support.workers import PROBE_LR, weights

SAMPLES = with_random_routes(make_samples())
ON_POLICY = [sample.replace(old_logprobs=None) for sample in SAMPLES]
RECOMPUTE = {"model": {"recompute": "full"}}
LAYOUTS = {
    "tp2-ep2-host-optimizer": ("moe", {"tp": 2, "ep": 2}, {**RECOMPUTE, "optimizer": {"offload": True}}),
    "pp2-vpp2-tied": ("qwen3-tied", {"pp": 2, "vpp": 2}, {}),
    "tp4-over-2-kv-heads": ("qwen3-tied", {"tp": 4}, {}),
    "dp2-ep2-overlap": ("moe", {"dp": 2, "ep": 2}, {"optimizer": {"overlap": True, "bucket_size": 5000}}),
    "cp2-etp2-balance": ("moe", {"cp": 2, "etp": 2}, {"moe": {"aux_loss_coef": 1e-9}}),
    "allgather": ("moe", {"tp": 2, "ep": 2}, {"moe": {"dispatcher": "allgather"}}),
    "sequential": ("moe", {"dp": 2, "ep": 2}, {"moe": {"experts": "sequential"}}),
    "latent-tp2-cp2-ep4": ("deepseek-lite", {"tp": 2, "cp": 2, "ep": 4}, RECOMPUTE),
}


def on_cuda(path, parallel=None, model=None, **sections):
    return WorkerConfig(model={"path": path, **(model or {})}, parallel=parallel or {}, device="cuda", **sections)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bf16_gradients_match_transformers(tiny, layout):
    name, parallel, sections = LAYOUTS[layout]
    path, samples = tiny(name), make_samples() if name == "qwen3-tied" else SAMPLES

    def run(gpu):
        return training.worker_gradient(path, samples, "cuda", "bfloat16", parallel=parallel, **sections)

    wanted = training.reference_gradient(path, samples)
    for found in on_pretend_gpus(on_cuda(path, parallel).parallel.world_size, run):
        assert largest_error(found, wanted)[0] <= MODEL["bfloat16"]


@pytest.mark.parametrize("dispatcher", ["alltoall", "allgather"])
def test_a_filler_micro_batch_and_ranks_whose_experts_get_no_token(tiny, dispatcher):
    """The one sample goes to the first four of the 16 experts."""
    path, samples = tiny("moe", num_experts=16), SAMPLES[:1] * 5
    sections = {"parallel": {"dp": 2, "tp": 2, "ep": 2}, "moe": {"dispatcher": dispatcher}}
    found = on_pretend_gpus(4, lambda gpu: training.worker_gradient(path, samples, "cuda", "bfloat16", **sections))
    assert largest_error(found[0], training.reference_gradient(path, samples))[0] <= MODEL["bfloat16"]


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_text"])
def test_fsdp_is_as_near_to_the_fp32_gradient_as_transformers_is_in_bf16(architecture, name):
    """Rounding changes their routes and their gates, so no fixed limit fits them."""
    path, samples = architecture(name), make_samples()
    sections = {"backend": "fsdp", "parallel": {"dp": 2}, **RECOMPUTE}
    found = on_pretend_gpus(2, lambda gpu: training.worker_gradient(path, samples, "cuda", "bfloat16", **sections))
    ours, theirs = architectures.bf16_errors(path, samples, found[0])
    assert ours <= 1.5 * theirs


def test_every_verb_runs_on_fsdp_and_offloading_frees_the_gpu(architecture, tmp_path):
    path, teacher, samples = architecture("gpt_oss"), architecture("bloom"), make_samples()[:4]
    options = partial(on_cuda, path, {"dp": 2}, backend="fsdp", packing={"max_tokens": 32})

    def run(gpu):
        with MegatronWorker(options(optimizer={"offload": True})) as worker:
            worker.init_teacher_model(teacher, offload=True)
            steps = [worker.train_step(samples, GRPOLoss(kl_coef=0.1) + GKDLoss())]
            worker.save_checkpoint(tmp_path / "saved")
            worker.load_checkpoint(tmp_path / "saved")
            held = gpu.memory.allocated
            worker.offload_to_cpu()
            gc.collect()
            left = gpu.memory.allocated / held
            worker.reload_to_gpu()
            worker.save_hf(tmp_path / "hf")
        with MegatronWorker(options(lora={"r": 2, "target_modules": "all-linear"})) as worker:
            steps.append(worker.train_step(samples, GRPOLoss(kl_coef=0.1)))
            worker.save_hf(tmp_path / "merged")
        with MegatronWorker(options({"head": "value"})) as critic:
            steps.append(critic.train_step([s.replace(returns=s.old_logprobs) for s in samples], ValueLoss(clip=None)))
        return left, [step["grad_norm"] for step in steps]

    for left, norms in on_pretend_gpus(2, run):
        assert left < 0.05
        assert all(0 < norm < 100 for norm in norms)


def test_an_adapter_on_the_gates_trains_and_merges(tiny):
    lora = {"r": 2, "target_modules": ["gate", "shared_expert_gate"], "init_lora_weights": False}
    options = on_cuda(tiny("qwen2-moe"), {"tp": 2, "ep": 2}, lora=lora, optimizer={"lr": 0.01})

    def run(gpu):
        with MegatronWorker(options) as worker:
            before = weights(worker)
            worker.train_step(ON_POLICY, GRPOLoss(kl_coef=0.1))
            return {name.split(".")[-2] for name, one in weights(worker).items() if not torch.equal(one, before[name])}

    assert on_pretend_gpus(2, run) == [{"gate", "shared_expert_gate"}] * 2


def test_an_adapter_on_a_tied_embedding_and_output_layer_has_pefts_gradient_and_merges(tiny, tmp_path):
    path, samples = tiny("qwen3-tied"), make_samples()
    model, start = random_adapter(path, tmp_path, {"target_modules": ["embed_tokens", "lm_head"]})
    optimizer = {"name": "sgd", "lr": PROBE_LR, "clip_grad": 0}
    options = on_cuda(path, {"tp": 2, "pp": 2}, lora=tmp_path, optimizer=optimizer)

    def run(gpu):
        with MegatronWorker(options) as worker:
            merged = weights(worker)
            worker.train_step(samples, SFTLoss())
            found = {key: (start[key] - after.cpu().float()) / PROBE_LR for key, after in factors(worker).items()}
            return found, torch.equal(merged["lm_head.weight"], merged["model.embed_tokens.weight"])

    found, is_tied = on_pretend_gpus(4, run)[0]
    wanted = peft_gradient(model, samples, lambda logprobs, sample: -reference.chosen(logprobs, sample))
    assert largest_error(found, wanted)[0] <= MODEL["bfloat16"]
    assert not is_tied


def test_teachers_checkpoints_exports_and_critics_run(tiny, tmp_path):
    path, teacher, parallel = tiny("moe"), tiny("qwen3"), {"tp": 2, "pp": 2, "ep": 2}

    def run(gpu):
        steps = []
        with MegatronWorker(on_cuda(path, parallel)) as worker:
            worker.compute_logps(make_samples(), return_routes=True)
            steps.append(worker.train_step(ON_POLICY, GRPOLoss(kl_coef=0.1, entropy_coef=0.01)))
            worker.init_teacher_model(teacher, offload=True)
            worker.compute_teacher_topk(SAMPLES, 3)
            worker.compute_teacher_hidden(SAMPLES)
            worker.save_checkpoint(tmp_path / "saved")
            saved = weights(worker)
            steps += [worker.train_step(ON_POLICY, loss) for loss in (GKDLoss(beta=0.3), GKDLoss(top_k=3))]
            worker.load_checkpoint(tmp_path / "saved")
            worker.save_hf(tmp_path / "hf")
            worker.offload_to_cpu(keep_weights=True)
            source, sent, ranks = sharded_source(worker), {}, (0, 1, 2, 3)
            source.scorer.logprobs([1, 2, 3, 4])  # as the probe of a weight update does
            allocate = partial(torch.empty, dtype=torch.uint8, device="cuda")
            for bucket in source.buckets(Delivery(ranks, ranks, 20000), allocate, again=False):
                sent |= {name: one.clone() for name, one in bucket.layout.views(bucket.buffer).items()}
            assert sent.keys() == saved.keys()
            assert all(torch.equal(sent[name], saved[name]) for name in saved)
        with MegatronWorker(on_cuda(path, parallel, {"head": "value"})) as critic:
            pairs = zip(SAMPLES, critic.compute_values(SAMPLES), strict=True)
            steps.append(critic.train_step([s.replace(old_values=v, returns=v + 1) for s, v in pairs], ValueLoss()))
        return [step["grad_norm"] for step in steps]

    for norms in on_pretend_gpus(4, run):
        assert all(0 < norm < 100 for norm in norms)


def test_messages_between_ranks_never_touch_the_gpu_but_nccl_has_begun(tiny, tmp_path):
    path = tiny("qwen3")

    def run(gpu):
        world = gpu.nccl_calls[dist.group.WORLD.group_name]
        with MegatronWorker(on_cuda(path, {"dp": 2})) as worker:
            at_start = dict(world)
            worker.reset_optimizer()  # Megatron itself sends one message on NCCL, as it builds an optimizer
            world.clear()
            gpu.waits.clear()
            ranks, waits = gather(dist.get_rank()), gpu.waits.total()
            worker.train_step(make_samples(), SFTLoss())
            worker.save_checkpoint(tmp_path / "saved")
            worker.offload_to_cpu()
            return at_start, ranks, waits, world["allgather_"]

    assert on_pretend_gpus(2, run) == [({"allreduce_": 1}, [0, 1], 0, 0)] * 2


@pytest.mark.parametrize("dispatcher", ["alltoall", "allgather"])
def test_an_offloaded_moe_leaves_none_of_its_activations(tiny, dispatcher):
    path = tiny("moe", hidden_size=256)
    options = on_cuda(path, {"tp": 2, "ep": 2}, moe={"dispatcher": dispatcher}, **RECOMPUTE)

    def run(gpu):
        with MegatronWorker(options) as worker:
            tokens = worker.train_step(ON_POLICY, SFTLoss())["tokens/computed"]
            worker.offload_to_cpu()
            gc.collect()
            return gpu.memory.allocated / (2 * 256 * tokens / 2)

    assert max(on_pretend_gpus(2, run)) < 1  # of one layer's input on one rank
