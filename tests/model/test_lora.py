"""LoRA against peft on transformers."""

import functools
import itertools
import json
import re
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file

from megatron_rl import InputError, MegatronWorker, WorkerConfig
from megatron_rl.bridges.peft_targets import PeftTargets
from megatron_rl.bridges.registry import read_family
from megatron_rl.losses import GKDLoss, GRPOLoss
from megatron_rl.rollout.sglang.adapter import check_adapter
from tests.support import reference
from tests.support.adapters import factors, peft_gradient, random_adapter, saved_by_peft
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.routes import routed_distribution, with_random_routes
from tests.support.workers import PROBE_LR, config, weights

SAMPLES = make_samples()
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLA = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
DENSE = {"target_modules": ATTENTION + MLP}
SPARSE = {"target_modules": ATTENTION, "target_parameters": EXPERTS}
ALL = {"target_modules": "all-linear"}  # for peft, that includes the routers
UNEVEN = {"target_modules": ["q_proj", "v_proj", "up_proj"], "rank_pattern": {"v_proj": 5}, "use_rslora": True}

CASES = {
    "single": ("qwen3", DENSE, {}),
    "tp2": ("qwen2", DENSE, {"tp": 2, "sequence_parallel": False}),
    "tp2-sp-cp2": ("qwen3-tied", DENSE, {"tp": 2, "cp": 2}),
    "tp4-uneven-ranks": ("llama", UNEVEN, {"tp": 4}),
    "pp2-vpp2-dp2-tied": ("qwen3-tied", DENSE, {"pp": 2, "vpp": 2, "dp": 2}),
    "first-stage-frozen": ("qwen3-tied", DENSE | {"layers_to_transform": [2, 3]}, {"pp": 2}),
    "last-stage-frozen": ("llama", DENSE | {"layers_to_transform": [0]}, {"pp": 2}),
    "ep2-etp2": ("moe", SPARSE, {"tp": 2, "dp": 2, "ep": 2, "etp": 2}),
    "experts-alone": ("granite", {"target_modules": [], "target_parameters": EXPERTS}, {"tp": 2, "pp": 2, "ep": 2}),
    "mla": ("deepseek", {"target_modules": MLA, "target_parameters": EXPERTS}, {"tp": 2, "ep": 2}),
    "shared-experts": ("qwen2-moe", {"target_modules": r".*shared_expert\..*_proj"}, {"tp": 2}),
    "routers-alone": ("granite", {"target_modules": [], "target_parameters": ["router.weight"]}, {"tp": 2, "cp": 2}),
    "routers-mixtral": ("mixtral", ALL, {}),
    "routers-and-shared-gate": ("qwen2-moe", ALL, {"tp": 2, "dp": 2, "ep": 4}),
    "routers-glm": ("glm", ALL, {"pp": 2, "dp": 2, "ep": 2}),
    "routers-deepseek": ("deepseek", ALL, {"tp": 2, "etp": 2}),
}


@pytest.mark.parametrize("case", CASES)
def test_gradients_and_the_merged_export_match_peft(tiny, tmp_path, case):
    name, lora, parallel = CASES[case]
    model, start = random_adapter(tiny(name), tmp_path, lora)
    options = functools.partial(config, tiny(name), lora=tmp_path, parallel=parallel, packing={"max_tokens": 28})

    def run(worker_config):
        with MegatronWorker(worker_config) as worker:
            before, merged, logprobs = factors(worker), weights(worker), worker.compute_logps(SAMPLES)
            norm = worker.train_step(SAMPLES, GRPOLoss())["grad_norm"]
            gradient = {key: (before[key] - after) / PROBE_LR for key, after in factors(worker).items()}
            return before, merged, logprobs, gradient, norm

    configs = [options(model={"recompute": recompute}) for recompute in ("none", "full")]
    results = on_ranks(configs[0].parallel.world_size, lambda: list(map(run, configs)))[0]
    wanted_logprobs, wanted = reference.logprobs(model, SAMPLES), peft_gradient(model, SAMPLES)
    whole = reference.as_checkpoint(PeftModel.from_pretrained(reference.load(tiny(name)), tmp_path).merge_and_unload())
    for before, merged, logprobs, gradient, norm in results:
        torch.testing.assert_close(before, start, rtol=0, atol=0)
        reference.assert_close(merged, whole)
        reference.assert_logprobs_close(logprobs, wanted_logprobs)
        reference.assert_close(gradient, wanted)
        assert norm == pytest.approx(reference.norm(wanted), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "parallel"),
    [("qwen3", {"tp": 2, "sequence_parallel": False}), ("glm", {"tp": 2, "dp": 2, "ep": 2, "etp": 2})],
    ids=str,
)
def test_a_new_adapter_trains_alike_in_every_layout_and_peft_loads_it(tiny, tmp_path, name, parallel):
    """Copies of a factor that drifted apart would give other log-probs than the one copy that is saved."""
    lora, optimizer = LoraConfig(r=2, target_modules="all-linear"), {"name": "sgd", "lr": 0.1}
    single, spread = (config(tiny(name), lora=lora, optimizer=optimizer, parallel=layout) for layout in ({}, parallel))

    def run(options):
        with MegatronWorker(options) as worker:
            for _ in range(3):
                worker.train_step(SAMPLES, GRPOLoss())
            worker.save_adapter(tmp_path / "adapter")
            worker.save_hf(tmp_path / "merged")
            return factors(worker), worker.compute_logps(SAMPLES), worker.compute_ref_logps(SAMPLES)

    alone, _, _ = run(single)
    trained, logprobs, of_reference = on_ranks(spread.parallel.world_size, lambda: run(spread))[0]
    reference.assert_close(trained, alone)
    assert all(factor.any() for factor in trained.values())
    assert any(".experts." in key for key in trained) == (name == "glm")
    reference.assert_logprobs_close(of_reference, reference.logprobs(reference.load(tiny(name)), SAMPLES))
    adapted = PeftModel.from_pretrained(reference.load(tiny(name)), tmp_path / "adapter")
    for model in (adapted, reference.load(tmp_path / "merged")):
        reference.assert_logprobs_close(logprobs, reference.logprobs(model, SAMPLES))


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        *((name, "all-linear") for name in ("moe-mixed", "mixtral", "qwen2-moe", "granite", "glm", "deepseek")),
        ("moe", ATTENTION + MLP),
        ("moe-mixed", ATTENTION + MLP),
        ("glm", ATTENTION + MLP),
        ("mixtral", [*ATTENTION, "w1", "w2", "w3"]),
    ],
    ids=str,
)
def test_asking_for_every_matrix_adapts_every_matrix(tiny, tmp_path, name, targets):
    lora = {"r": 2, "lora_alpha": 1, "target_modules": targets, "init_lora_weights": False}
    with MegatronWorker(config(tiny(name), lora=lora)) as worker:
        worker.save_adapter(tmp_path)
        merged, logprobs = weights(worker), worker.compute_logps(SAMPLES)
    base = load_file(f"{tiny(name)}/model.safetensors")
    changed = {key for key in base if not torch.equal(merged[key], base[key])}
    assert changed == {key for key in base if re.search(r"(_proj|_mqa|_linear|\.w\d)\.weight", key)}
    adapted = PeftModel.from_pretrained(reference.load(tiny(name)), tmp_path)
    reference.assert_logprobs_close(logprobs, reference.logprobs(adapted, SAMPLES))


def test_adapted_routers_learn_under_replay_and_the_balance_loss(tiny, tmp_path):
    model, start = random_adapter(tiny("moe"), tmp_path, ALL)
    samples, terms = with_random_routes([sample.replace(loss_mask=None) for sample in SAMPLES]), []

    def balance(router, _, output):
        terms.append(output[0][:-1].softmax(1).mean(0))

    for layer in model.get_base_model().model.layers:
        layer.mlp.gate.register_forward_hook(balance)
        layer.mlp.gate.norm_topk_prob = True  # peft's wrapper hides it
    losses = []
    for sample in samples:
        terms.clear()
        loss = reference.clipped_surrogate(routed_distribution(model.get_base_model(), sample), sample)
        shares = [4 * one.flatten().bincount(minlength=4) / one.numel() for one in sample.routed_experts.unbind(1)]
        losses.append(loss + 0.5 * (torch.stack(shares) * torch.stack(terms)).sum())
    reference.reduce(losses, samples, "token_mean").backward()
    for parameter in filter(lambda one: one.requires_grad, model.parameters()):
        parameter.data = parameter.grad
    sections = {"parallel": {"tp": 2, "ep": 2}, "moe": {"aux_loss_coef": 0.5}, "model": {"recompute": "full"}}
    options = config(tiny("moe"), lora=tmp_path, **sections)

    def run():
        with MegatronWorker(options) as worker:
            worker.train_step(samples, GRPOLoss())
            return {key: (start[key] - after) / PROBE_LR for key, after in factors(worker).items()}

    reference.assert_close(on_ranks(2, run)[0], saved_by_peft(model))


def test_adapted_gates_are_off_in_the_reference_and_survive_a_checkpoint_and_a_save(tiny, tmp_path):
    path, lora = tiny("qwen2-moe"), {"r": 2, "target_modules": ["gate", "shared_expert_gate"]}
    options = functools.partial(config, path, lora=lora, optimizer={"lr": 0.02})

    def train():
        with MegatronWorker(options(parallel={"tp": 2, "ep": 2})) as worker:
            for _ in range(2):
                worker.train_step(SAMPLES, GRPOLoss())
            worker.save_checkpoint(tmp_path / "checkpoint")
            return worker.compute_logps(SAMPLES), worker.compute_ref_logps(SAMPLES)

    logprobs, of_reference = on_ranks(2, train)[0]
    reference.assert_logprobs_close(of_reference, reference.logprobs(reference.load(path), SAMPLES))
    with MegatronWorker(options()) as worker:
        worker.load_checkpoint(tmp_path / "checkpoint")
        assert [factor.any() for factor in factors(worker).values()] == [True] * 16
        worker.save_hf(tmp_path / "merged")
    adapted = PeftModel.from_pretrained(reference.load(path), tmp_path / "merged" / "adapter")
    for model in (adapted, reference.load(tmp_path / "merged")):
        reference.assert_logprobs_close(logprobs, reference.logprobs(model, SAMPLES))


def gates(peft):
    return [name for name, target in peft.targets.items() if target.is_gate]


@pytest.mark.parametrize("name", ["moe", "granite"])
def test_a_new_all_linear_adapter_takes_the_routers_that_it_names(tiny, name):
    family, router = read_family(tiny(name), "lm"), "gate.weight" if name == "moe" else "router.weight"
    plain, named = (PeftTargets(ALL | more, family) for more in ({}, {"target_parameters": [router]}))
    assert (len(gates(plain)), len(gates(named))) == (0, 4)
    assert named.targets.keys() == plain.targets.keys() | set(gates(named))


def test_beside_all_linear_a_name_means_what_it_does_alone(tiny):
    one_router = ALL | {"target_parameters": ["model.layers.1.mlp.gate.weight"]}
    assert gates(PeftTargets(one_router, read_family(tiny("moe")))) == one_router["target_parameters"]
    for model, name in (("granite", "gate.weight"), ("granite", "experts.down_prj"), ("llama", "gate.weight")):
        with pytest.raises(InputError, match=f"{name!r}, which matches nothing"):
            PeftTargets(ALL | {"target_parameters": [name]}, read_family(tiny(model)))


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"target_modules": ["q_proj", "gate"]}, "adapts a router"),
        ({"target_modules": ["q_proj", "shared_expert_gate"]}, "adapts a router or a shared expert's gate"),
        (SPARSE, "adapts routed experts"),
        ({"target_modules": ATTENTION, "alpha_pattern": {"q_proj": 3}}, "has rank_pattern, alpha_pattern"),
        ({"target_modules": ATTENTION, "rank_pattern": {"nothing": 3}}, "--enable-lora"),
    ],
)
def test_an_adapter_that_sglang_would_not_apply_is_not_sent_alone(tiny, lora, message):
    server = SimpleNamespace(url="server", facts={"enable_lora": False})
    with pytest.raises(InputError, match=message):
        check_adapter(PeftTargets(lora, read_family(tiny("qwen2-moe"), "lm")), server)


@pytest.mark.parametrize("module", ["q_proj", "k_proj", "v_proj", "up_proj"])
def test_a_part_of_what_sglang_fuses_is_not_sent_alone(tiny, module):
    server = SimpleNamespace(url="server", facts={"enable_lora": True})
    with pytest.raises(InputError, match=f"adapts {module} without"):
        check_adapter(PeftTargets({"target_modules": [module, "lm_head"]}, read_family(tiny("llama"))), server)


def test_exports_never_touch_the_base(tiny):
    lora = {"r": 2, "lora_alpha": 0.1, "init_lora_weights": False, **DENSE}
    with MegatronWorker(config(tiny("llama"), model={"dtype": "bfloat16"}, lora=lora)) as worker:
        parameters = list(worker.model_chunks[0].parameters())
        before, first = [parameter.clone() for parameter in parameters], weights(worker)
        for turn in range(100):
            list(itertools.islice(worker.export_weights(bucket_bytes=20_000), 1 if turn == 50 else None))
        torch.testing.assert_close(parameters, before, rtol=0, atol=0)
        torch.testing.assert_close(weights(worker), first, rtol=0, atol=0)


def test_the_base_is_teacher_and_earlier_factors_are_the_reference_with_no_second_model(tiny, tmp_path, monkeypatch):
    model, _ = random_adapter(tiny("qwen3"), tmp_path, DENSE)
    base = reference.load(tiny("qwen3"))
    with MegatronWorker(config(tiny("qwen3"), lora=tmp_path, optimizer={"lr": 0.01})) as worker:
        monkeypatch.setattr("megatron_rl.model.model.Model.__init__", None)
        worker.init_teacher_model(tiny("qwen3"))
        losses = [worker.train_step(SAMPLES, GKDLoss())["loss"] for _ in range(5)]
        assert losses == sorted(losses, reverse=True)
        assert losses[-1] < 0.8 * losses[0]
        reference.assert_logprobs_close(worker.compute_teacher_logps(SAMPLES), reference.logprobs(base, SAMPLES))
        reference.assert_logprobs_close(worker.compute_ref_logps(SAMPLES), reference.logprobs(model, SAMPLES))
        worker.reset_reference()
        now = worker.compute_logps(SAMPLES)
        worker.train_step(SAMPLES, GKDLoss())
        reference.assert_logprobs_close(worker.compute_ref_logps(SAMPLES), now)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"target_modules": ["nothing"]}, "peft cannot apply.*nothing"),
        (ALL | {"target_parameters": ["router.weight"]}, "'router.weight', which matches nothing"),
        ({"target_modules": [], "target_parameters": ["embed_tokens.weight"]}, "the embedding in target_modules"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, r"modules_to_save=\['lm_head'\] is not"),
        ({"init_lora_weights": "eva"}, "init_lora_weights='eva' is not supported"),
        ({"target_modules": ["q_proj", "v_prj"]}, "'v_prj', which matches nothing"),
        ({"target_modules": ["q_proj"], "target_parameters": ["experts.up"]}, "'experts.up', which matches nothing"),
        ({"target_modules": "*q_proj"}, "peft cannot apply"),
        ({"lora_alpha": float("nan")}, "a finite number"),
        ({"use_dora": True}, "use_dora=True is not supported"),
        ({"lora_dropout": 0.1}, "lora_dropout=0.1 is not supported"),
        ({"rank": 4}, "Unknown key 'rank'"),
        ("./nowhere", "readable adapter_config.json"),
    ],
)
def test_what_lora_cannot_do_is_refused_by_name(tiny, lora, message):
    with pytest.raises(ValueError, match=message):
        MegatronWorker(config(tiny("moe"), lora=lora))
    assert not torch.distributed.is_initialized()


def test_an_adapter_that_does_not_fit_is_refused(tiny, tmp_path):
    random_adapter(tiny("llama"), tmp_path, DENSE)
    with pytest.raises(InputError, match=r"k_proj.lora_B.weight has shape \[16, 3\], but the configs imply \[32, 3\]"):
        MegatronWorker(config(tiny("qwen3"), lora=tmp_path))
    with MegatronWorker(config(tiny("llama"))) as worker, pytest.raises(InputError, match="no adapter"):
        worker.save_adapter(tmp_path)


def test_a_lora_config_survives_json(tiny):
    options = config(tiny("llama"), lora=LoraConfig(r=4, target_modules=ATTENTION))
    assert WorkerConfig(**json.loads(options.model_dump_json())) == options
