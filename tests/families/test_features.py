"""Each family through every other feature of a worker, against transformers or peft."""

import shutil
import warnings

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file

from megatron_rl import MegatronWorker, Sample
from megatron_rl.bridges import read_family
from megatron_rl.bridges.layout import check_layout
from megatron_rl.losses import GKDLoss, GRPOLoss, SFTLoss, ValueLoss
from megatron_rl.plan.activations import training_bytes
from megatron_rl.plan.parameters import Parameters
from megatron_rl.rollout import EmbeddedEngine
from tests.support import recent, reference
from tests.support.adapters import factors, peft_gradient
from tests.support.formulas import jsd
from tests.support.ranks import on_ranks
from tests.support.workers import PROBE_LR, config, step_gradient, weights

SAMPLES = recent.tree_samples()[3:9]
CASES = recent.cases()
# These compare with transformers in fp32, whose own rounding test_gradients.py allows to reach 2e-5.
TOLERANCE = 3e-5
every_case = pytest.mark.parametrize("name", CASES)
main_cases = pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow, pytest.mark.large] * (not case.main)) for name, case in CASES.items()],
)


def assert_close(found, wanted):
    error, tensor = recent.worst_error(found, wanted)
    assert error <= TOLERANCE, tensor


@every_case
def test_save_hf_gives_back_every_tensor_and_transformers_loads_it(saved, tmp_path, name):
    with MegatronWorker(config(saved(name))) as worker:
        worker.save_hf(tmp_path)
        logprobs = worker.compute_logps(SAMPLES[:3])
    torch.testing.assert_close(recent.stored(tmp_path), recent.stored(saved(name)), rtol=0, atol=0)
    reference.assert_logprobs_close(logprobs, reference.logprobs(recent.load(name, tmp_path), SAMPLES[:3]))


@main_cases
def test_save_hf_gives_back_a_bf16_checkpoint_from_several_ranks(saved, tmp_path, name):
    """Some tensors of such a checkpoint stay in fp32."""
    shutil.copytree(saved(name), tmp_path / "half", ignore=shutil.ignore_patterns("*.safetensors"))
    recent.load(name, saved(name), torch.bfloat16).save_pretrained(tmp_path / "weights")
    # The experts' biases are published in fp32, although transformers would round MiniMax's.
    biases = {key: one for key, one in recent.stored(saved(name)).items() if key.endswith("e_score_correction_bias")}
    save_file(recent.stored(tmp_path / "weights") | biases, tmp_path / "half/model.safetensors", {"format": "pt"})
    parallel = recent.fitted(saved(name), tp=2, etp=2)

    def run():
        with MegatronWorker(config(tmp_path / "half", model={"dtype": "bfloat16"}, parallel=parallel)) as worker:
            worker.save_hf(tmp_path / "again")

    on_ranks(2, run)
    torch.testing.assert_close(recent.stored(tmp_path / "again"), recent.stored(tmp_path / "half"), rtol=0, atol=0)


@main_cases
def test_lora_on_all_linear_has_pefts_gradient_and_merges(saved, tmp_path, name):
    path, lora = saved(name), {"r": 2, "lora_alpha": 1, "target_modules": "all-linear", "init_lora_weights": False}
    parallel = recent.fitted(path, tp=2, cp=2, ep=2, etp=2)

    def run():
        with MegatronWorker(config(path, lora=lora | {"init_lora_weights": True}, parallel=parallel)) as worker:
            worker.train_step(SAMPLES[:2], GRPOLoss())
            of_base = worker.compute_ref_logps(SAMPLES[:2])  # with the adapter off
        with MegatronWorker(config(path, lora=lora, parallel=parallel, model={"recompute": "full"})) as worker:
            worker.save_adapter(tmp_path / "adapter")
            worker.save_hf(tmp_path / "merged")
            before = factors(worker)
            worker.train_step(SAMPLES, GRPOLoss())
            return of_base, {key: (before[key] - after) / PROBE_LR for key, after in factors(worker).items()}

    of_base, found = on_ranks(4, run)[0]
    base = recent.load(name, path)
    reference.assert_logprobs_close(of_base, reference.logprobs(base, SAMPLES[:2]))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        adapted = PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True).eval()
    merged = recent.load(name, tmp_path / "merged")
    reference.assert_logprobs_close(*(reference.logprobs(model, SAMPLES[:2]) for model in (merged, adapted)))
    assert all(one.any() for one in found.values())
    assert any(".experts." in key for key in found) == bool(read_family(path).experts)
    assert_close(found, peft_gradient(adapted, SAMPLES))


@main_cases
def test_replay_and_a_teacher_of_the_same_family(saved, name):
    """A teacher takes its own routes."""
    path, teacher = saved(name), saved(name, seed=1)
    samples = recent.with_routes(SAMPLES, path)
    options = config(path, parallel=recent.fitted(path, pp=2, cp=2, ep=2), model={"recompute": "full"})

    def run():
        with MegatronWorker(options) as worker:
            worker.init_teacher_model(teacher, offload=True)
            return step_gradient(worker, lambda: worker.train_step(samples, GKDLoss(beta=0.5)))[1]

    model = recent.load(name, teacher).requires_grad_(False)

    def token_loss(logprobs, sample):
        return jsd(logprobs, reference.distribution(model, sample), 0.5, None)

    assert_close(on_ranks(4, run)[0], recent.gradient(name, path, samples, token_loss=token_loss))


@main_cases
def test_training_resumes_in_another_layout(saved, tmp_path, name):
    """The second step shows the momentum."""
    path, optimizer = saved(name), {"name": "sgd", "lr": 0.05, "momentum": 0.9}
    first, second = (
        config(path, optimizer=optimizer, parallel=recent.fitted(path, **layout))
        for layout in ({"tp": 2, "etp": 2}, {"dp": 2, "ep": 2})
    )

    def run():
        with MegatronWorker(first) as worker:
            worker.train_step(SAMPLES, GRPOLoss())
            worker.save_checkpoint(tmp_path / "saved")
            middle = weights(worker)
            worker.train_step(SAMPLES[:3], GRPOLoss())
            straight = weights(worker)
        with MegatronWorker(second) as worker:
            worker.load_checkpoint(tmp_path / "saved")
            loaded = weights(worker)
            worker.train_step(SAMPLES[:3], GRPOLoss())
            return middle, loaded, straight, weights(worker)

    middle, loaded, straight, resumed = on_ranks(2, run)[0]
    torch.testing.assert_close(loaded, middle, rtol=0, atol=0)
    reference.assert_close(resumed, straight, 1e-6)


@pytest.mark.filterwarnings("ignore:.*cannot be packed")
@pytest.mark.parametrize("name", ["gpt-oss", "glm-dsa"])
def test_weight_decay_shrinks_the_trained_matrices_alone_on_both_backends(saved, tmp_path, name):
    recent.load(name, saved(name)).save_pretrained(tmp_path)
    shrunk = []
    for backend in ("megatron", "fsdp"):
        after = []
        for decay in (0.0, 0.5):
            optimizer = {"name": "sgd", "lr": 0.1, "weight_decay": decay}
            options = config(tmp_path, backend=backend, optimizer=optimizer, packing={"max_tokens": 32})
            with MegatronWorker(options) as worker:
                worker.train_step(SAMPLES[:1], SFTLoss())
                after.append(weights(worker))
        shrunk.append({key: one.ndim for key, one in after[0].items() if not torch.allclose(one, after[1][key], 1e-3)})
    assert shrunk[0]
    assert not [key for key, axes in shrunk[0].items() if axes < 2 or key.endswith("bias") or ".indexer." in key]
    assert shrunk[1] == shrunk[0]


@main_cases
def test_a_critic_trains_and_loads_again(saved, tmp_path, name):
    samples = [sample.replace(returns=torch.ones(len(sample.response))) for sample in SAMPLES[:3]]
    with MegatronWorker(config(saved(name), model={"head": "value"}, optimizer={"lr": 0.01})) as critic:
        losses = [critic.train_step(samples, ValueLoss(clip=None))["loss"] for _ in range(2)]
        values = critic.compute_values(samples)
        critic.save_hf(tmp_path)
    assert losses[1] < losses[0]
    with MegatronWorker(config(tmp_path, model={"head": "value"})) as critic:
        torch.testing.assert_close(critic.compute_values(samples), values, rtol=0, atol=0)


@main_cases
def test_the_embedded_engine_takes_an_update_and_agrees(saved, name):
    has_experts = bool(read_family(saved(name)).experts)
    engine = EmbeddedEngine(saved(name, seed=1), dtype="float32", device="cpu")
    prompts = [SAMPLES[-1].prompt.tolist(), [4, 9, 2]]
    with MegatronWorker(config(saved(name))) as worker:
        worker.update_weights(engine)
        options = {"samples_per_prompt": 2, "max_new_tokens": [5, 9], "return_routes": has_experts}
        groups = engine.generate(prompts, stop_token_ids=[], **options)
        pairs = [(prompt, one) for prompt, group in zip(prompts, groups, strict=True) for one in group]
        samples = [Sample(prompt=prompt, response=one.tokens) for prompt, one in pairs]
        found = worker.compute_logps(samples, return_routes=has_experts)
    logprobs, routes = found if has_experts else (found, None)
    for ours, (_, one) in zip(logprobs, pairs, strict=True):
        torch.testing.assert_close(ours, torch.tensor(one.logprobs), rtol=0, atol=1e-4)
    if has_experts:
        sparse = torch.tensor(read_family(saved(name)).sparse_layers)
        for ours, (_, one) in zip(routes, pairs, strict=True):
            assert ours[:, sparse].sort().values.tolist() == one.routed_experts[:, sparse].sort().values.tolist()


@every_case
def test_plan_counts_the_parameters_that_a_worker_holds(saved, name):
    options, family = config(saved(name)), read_family(saved(name))
    check_layout(options.parallel, family)
    with MegatronWorker(options) as worker:
        owners = {slots[0].owner for slots in worker._training.models.policy.slots.values()}
        held = sum(one.numel() for one in owners if isinstance(one, torch.nn.Parameter))
    counted = Parameters(family)
    assert counted.base(options.parallel, 0).total == counted.total == held
    assert training_bytes(options, family, counted.layers(options.parallel, 0), 0) > 0
