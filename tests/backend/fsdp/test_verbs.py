"""The worker's verbs on the FSDP backend."""

import json
import math

import pytest
import torch
import torch.distributed.fsdp
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from megatron_rl import InputError, LossError, MegatronWorker, Sample, WorkerError
from megatron_rl.bridges.reader import CheckpointReader
from megatron_rl.losses import GKDLoss, GRPOLoss, SFTLoss, ValueLoss
from megatron_rl.rollout import EmbeddedEngine
from tests.support import architectures, reference
from tests.support.adapters import factors, peft_gradient, saved_by_peft
from tests.support.formulas import jsd
from tests.support.losses import loss_from
from tests.support.ranks import on_ranks
from tests.support.workers import PROBE_LR, config, sharded, step_gradient, weights

SAMPLES = architectures.forked_samples()
ON_POLICY = [sample.replace(old_logprobs=None) for sample in SAMPLES]
ADAM = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1, "warmup_steps": 2, "clip_grad": 0.5}
slow = pytest.mark.slow


def assert_equal(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0)


def test_steps_equal_those_of_the_megatron_backend(tiny):
    """Three ranks cut no tensor evenly, and cut through an expert."""
    path, loss = tiny("deepseek"), GRPOLoss(kl_coef=0.1, entropy_coef=0.01)

    def run(options):
        with MegatronWorker(options) as worker:
            start = weights(worker)
            worker.forward_backward(ON_POLICY[:4], loss)
            steps = [worker.train_step(ON_POLICY[4:], loss)]
            worker.reset_reference()
            steps += [worker.train_step(ON_POLICY, loss) for _ in range(2)]
            return {name: one - start[name] for name, one in weights(worker).items()}, steps

    wanted, wanted_steps = run(config(path, optimizer=ADAM))
    both = [sharded(path, 3, optimizer=ADAM | {"offload": offload}) for offload in (False, True)]
    for moved, steps in on_ranks(3, lambda: list(map(run, both)))[0]:
        architectures.assert_whole_close(moved, wanted, 1e-4)
        for ours, theirs in zip(steps, wanted_steps, strict=True):
            assert [ours[key] for key in ("loss", "grad_norm", "lr")] == pytest.approx(
                [theirs[key] for key in ("loss", "grad_norm", "lr")], rel=1e-4
            )


@pytest.mark.parametrize("name", ["nemotron_h", *(pytest.param(one, marks=slow) for one in ("gemma3", "apertus"))])
def test_in_bf16_the_gradient_is_as_near_as_transformers_own(architecture, name):
    path = architecture(name)

    def run():
        with MegatronWorker(sharded(path, model={"dtype": "bfloat16"})) as worker:
            start = weights(worker)
            worker.train_step(SAMPLES, SFTLoss())
            return start, {
                name: (start[name].float() - one.float()) / PROBE_LR for name, one in weights(worker).items()
            }

    start, found = on_ranks(2, run)[0]
    saved = reference.as_checkpoint(architectures.load(path, torch.bfloat16))
    assert_equal({name: one.to(saved[name].dtype) for name, one in start.items()}, saved)
    ours, theirs = architectures.bf16_errors(path, SAMPLES, found)
    assert ours <= 1.5 * theirs


def test_each_rank_reads_and_holds_about_half_of_the_weights(architecture):
    path = architecture("olmoe")

    def run():
        entries, read = [], CheckpointReader.read
        CheckpointReader.read = lambda self, name, box: (
            entries.append(math.prod(map(len, box))) or read(self, name, box)
        )
        with MegatronWorker(sharded(path, optimizer=ADAM)) as worker:
            worker.train_step(SAMPLES, GRPOLoss())
            worker.compute_logps(SAMPLES)
            held = [getattr(one, "_local_tensor", one) for one in worker.model_chunks[0].parameters()]
            moments = worker._training.models.policy._optimizer.tensors()
            return sum(entries), *(sum(one.untyped_storage().nbytes() for one in own) / 4 for own in (held, moments))

    total = sum(one.numel() for one in load_file(f"{path}/model.safetensors").values())
    for read, held, moments in on_ranks(2, run):
        print(read / total, held / total)
        assert 0.45 < min(read, held, moments / 2) / total <= max(read, held, moments / 2) / total < 0.55


@pytest.mark.parametrize(
    ("name", "dtype", "lora"),
    [
        ("nemotron_h", "float32", None),
        pytest.param("apertus", "bfloat16", None, marks=slow),
        pytest.param("gpt_oss", "float32", {"r": 2, "target_modules": "all-linear"}, marks=slow),
    ],
)
def test_a_checkpoint_resumes_on_another_number_of_ranks(architecture, tmp_path, name, dtype, lora):
    path, loss = architecture(name), GRPOLoss(kl_coef=0.5)

    def build(ranks):
        return MegatronWorker(sharded(path, ranks, model={"dtype": dtype}, optimizer=ADAM, lora=lora))

    def go_on(worker):
        before = weights(worker), worker.weight_version
        metrics = worker.train_step(ON_POLICY, loss)
        return (
            before,
            metrics["lr"],
            {name: one.float() - before[0][name].float() for name, one in weights(worker).items()},
        )

    def resumed(ranks):
        with build(ranks) as worker:
            assert worker.load_checkpoint(tmp_path / "saved") == {"step": 2}
            return go_on(worker)

    def run():
        with build(2) as worker:
            worker.train_step(ON_POLICY, loss)
            worker.reset_reference()
            worker.train_step(ON_POLICY, loss)
            worker.save_checkpoint(tmp_path / "saved", user_state={"step": 2})
            return go_on(worker), resumed(2)

    wanted, on_two = on_ranks(2, run)[0]
    assert_equal(on_two, wanted)
    on_one = resumed(1)
    assert_equal(on_one[:2], wanted[:2])
    architectures.assert_whole_close(on_one[2], wanted[2], 1e-4 if dtype == "float32" else 0.1)


def test_a_checkpoint_of_the_other_backend_or_of_other_settings_is_refused(tiny, architecture, tmp_path):
    with MegatronWorker(config(tiny("llama"))) as ours, MegatronWorker(sharded(tiny("llama"), 1)) as theirs:
        for saver, loader in ((ours, theirs), (theirs, ours)):
            saver.save_checkpoint(tmp_path / saver.config.backend)
            with pytest.raises(InputError, match=f"saved with backend='{saver.config.backend}'"):
                loader.load_checkpoint(tmp_path / saver.config.backend)
    with MegatronWorker(sharded(architecture("mistral"), 1)) as worker:
        worker.save_checkpoint(tmp_path / "narrow")
    wider = sharded(architecture("mistral", sliding_window=9), 1)
    with MegatronWorker(wider) as worker, pytest.raises(InputError, match="trained with sliding_window=6"):
        worker.load_checkpoint(tmp_path / "narrow")


@pytest.mark.parametrize(
    ("student", "teacher"),
    [("phi", "gemma2"), pytest.param("gemma2", "phi", marks=slow), pytest.param("cohere", "opt", marks=slow)],
)
def test_distillation_from_another_family(architecture, student, teacher):
    """Their output layers have a bias, a cap, a scale, or a width of their own."""
    student, teacher = architecture(student), architecture(teacher, seed=1)
    model = architectures.load(teacher).requires_grad_(False)

    def run():
        with MegatronWorker(sharded(student)) as worker:
            worker.init_teacher_model(teacher, offload=True)
            logprobs, hidden = worker.compute_teacher_logps(SAMPLES), worker.compute_teacher_hidden(SAMPLES)
            worker.offload_to_cpu()
            worker.reload_to_gpu()
            first = step_gradient(worker, lambda: worker.train_step(SAMPLES, GKDLoss()))[1]
        with MegatronWorker(sharded(student)) as worker:
            worker.init_teacher_model(teacher, head_only=True)
            carrying = [sample.replace(teacher_hidden=own) for sample, own in zip(SAMPLES, hidden, strict=True)]
            return logprobs, first, step_gradient(worker, lambda: worker.train_step(carrying, GKDLoss()))[1]

    logprobs, *gradients = on_ranks(2, run)[0]
    reference.assert_logprobs_close(logprobs, reference.logprobs(model, SAMPLES))
    wanted = architectures.gradient(
        architectures.load(student), SAMPLES, lambda ours, s: jsd(ours, reference.distribution(model, s), 0.5, None)
    )
    for gradient in gradients:
        architectures.assert_whole_close(gradient, wanted)


@pytest.mark.parametrize("name", ["gpt_oss", pytest.param("gemma2", marks=slow)])
def test_a_critic_starts_from_a_language_model_and_transformers_loads_it(architecture, tmp_path, name):
    samples = [sample.replace(returns=torch.linspace(-1, 2, len(sample.response))) for sample in SAMPLES]
    loss, head = ValueLoss(clip=None), {"head": "value"}

    def run():
        with MegatronWorker(sharded(architecture_path, model=head, optimizer=ADAM)) as worker:
            assert not torch.cat(worker.compute_values(samples)).any()
            worker.train_step(samples, loss)
            worker.save_hf(tmp_path)
        with MegatronWorker(sharded(tmp_path, model=head)) as worker:
            return worker.compute_values(samples), step_gradient(worker, lambda: worker.train_step(samples, loss))[1]

    architecture_path = architecture(name)
    values, gradient = on_ranks(2, run)[0]
    model = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path, attn_implementation="eager").eval()
    wanted = [model(torch.cat([s.prompt, s.response])[None]).logits[0, len(s.prompt) - 1 : -1, 0] for s in samples]
    torch.testing.assert_close(
        values, [one.detach() * reference.mask_of(s) for one, s in zip(wanted, samples, strict=True)]
    )
    errors = [0.5 * (one - sample.returns) ** 2 for one, sample in zip(wanted, samples, strict=True)]
    reference.reduce(errors, samples, loss.reduction).backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    architectures.assert_whole_close(gradient, reference.as_checkpoint(model))


EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
ADAPTERS = {
    "gpt_oss": {"target_modules": ["q_proj", "o_proj"], "target_parameters": [*EXPERTS, "router.weight"]},
    "gemma2": {"target_modules": ["embed_tokens", "lm_head", "up_proj"]},
    "qwen3_5_moe_text": {"target_modules": ["in_proj_qkv", "out_proj", "v_proj"], "target_parameters": EXPERTS},
    "gpt2": {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True},
    "gemma3": {"target_modules": r".*language_model.*\.(q|down)_proj"},
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", [pytest.param(one, marks=[slow] * (at > 1)) for at, one in enumerate(ADAPTERS)])
def test_an_adapters_gradient_and_merged_model_match_peft(architecture, tmp_path, name):
    path = architecture(name)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        lora = LoraConfig(r=3, lora_alpha=2, init_lora_weights=False, **ADAPTERS[name])
        model = get_peft_model(architectures.load(path), lora)
    start = saved_by_peft(model, tmp_path / "start")

    def run():
        with MegatronWorker(sharded(path, 3, lora=tmp_path / "start", model={"recompute": "full"})) as worker:
            worker.save_hf(tmp_path / "merged")
            worker.save_adapter(tmp_path / "again")
            worker.init_teacher_model(path)
            before, of_base = factors(worker), worker.compute_teacher_logps(SAMPLES)
            worker.train_step(SAMPLES, GRPOLoss())
            gradient = {key: (before[key] - after) / PROBE_LR for key, after in factors(worker).items()}
            return before, of_base, worker.compute_ref_logps(SAMPLES), gradient

    before, of_base, of_reference, gradient = on_ranks(3, run)[0]
    assert_equal(before, start)
    reference.assert_logprobs_close(of_base, reference.logprobs(architectures.load(path), SAMPLES))
    wanted = reference.logprobs(model, SAMPLES)
    reference.assert_logprobs_close(of_reference, wanted)
    for saved in (
        architectures.load(tmp_path / "merged"),
        PeftModel.from_pretrained(architectures.load(path), tmp_path / "again"),
    ):
        reference.assert_logprobs_close(reference.logprobs(saved, SAMPLES), wanted)
    architectures.assert_whole_close(gradient, peft_gradient(model, SAMPLES))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_on_the_head_alone_trains_beside_a_rank_with_only_filler(architecture, tmp_path):
    path = architecture("mistral")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        lora = LoraConfig(r=3, init_lora_weights=False, target_modules=["lm_head"])
        model = get_peft_model(architectures.load(path), lora)
    saved_by_peft(model, tmp_path)

    def run():
        with MegatronWorker(sharded(path, lora=tmp_path)) as worker:
            before = factors(worker)
            worker.train_step(SAMPLES[:1], GRPOLoss())
            return {key: (before[key] - after) / PROBE_LR for key, after in factors(worker).items()}

    architectures.assert_whole_close(on_ranks(2, run)[0], peft_gradient(model, SAMPLES[:1]))


def _without_prefix(tensors):
    return {name.removeprefix("transformer."): one for name, one in tensors.items()} | {"h.0.attn.bias": torch.ones(3)}


FORMS = {
    "base-model": ("gpt2", {}, _without_prefix),
    "fused-experts": ("olmoe", {"save_original_format": False}, dict),
    "new-multimodal-names": ("gemma3", {"save_original_format": False}, dict),
    "prediction-layers": ("qwen3_5", {}, lambda tensors: tensors | {"mtp.fc.weight": torch.ones(2, 2)}),
    "two-matrices": ("gemma2", {}, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"].flip(0)}),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_checkpoint_loads_as_in_transformers_and_the_trained_model_is_saved_and_served(tmp_path, form):
    name, save, change = FORMS[form]
    path = architectures.save_architecture(tmp_path / "model", name, save=save)
    save_file(stored := change(load_file(f"{path}/model.safetensors")), f"{path}/model.safetensors", {"format": "pt"})
    (tmp_path / "model" / "preprocessor_config.json").write_text("{}")
    engine = EmbeddedEngine(path, dtype="float32", device="cpu")
    with MegatronWorker(sharded(path, 1, optimizer=ADAM)) as worker:
        reference.assert_logprobs_close(
            worker.compute_logps(SAMPLES), reference.logprobs(architectures.load(path), SAMPLES)
        )
        start = weights(worker)
        worker.train_step(ON_POLICY, GRPOLoss())
        worker.save_hf(tmp_path / "saved")
        trained = reference.logprobs(architectures.load(tmp_path / "saved"), SAMPLES)
        reference.assert_logprobs_close(worker.compute_logps(SAMPLES), trained)
        worker.update_weights(engine)
        prompts = [[5, 6, 7, 8, 9, 10, 11, 12], [9, 4]]
        groups = engine.generate(prompts, samples_per_prompt=2, max_new_tokens=[4, 9], stop_token_ids=[])
        drawn = [
            Sample(prompt=prompt, response=one.tokens, rollout_logprobs=one.logprobs)
            for prompt, group in zip(prompts, groups, strict=True)
            for one in group
        ]
        torch.testing.assert_close(
            worker.compute_logps(drawn), [one.rollout_logprobs for one in drawn], atol=1e-4, rtol=0
        )
    saved = load_file(tmp_path / "saved" / "model.safetensors")
    assert (tmp_path / "saved" / "preprocessor_config.json").exists()
    assert ("mtp.fc.weight" in saved) == ("mtp.fc.weight" in stored)
    unchanged = {name for name, one in start.items() if torch.equal(one, saved[name])}
    assert unchanged == {name for name in start if any(part in name for part in ("vision", "visual", "multi_modal"))}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors | {"model.extra": torch.ones(1)}, "would be ignored"),
        (lambda tensors: {name: one for name, one in tensors.items() if "sinks" not in name}, "lacks 4 tensors"),
        (lambda tensors: tensors | {"model.norm.weight": torch.ones(40)}, "the config implies"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_config_is_refused(tmp_path, change, message):
    path = architectures.save_architecture(tmp_path, "gpt_oss")
    save_file(change(load_file(f"{path}/model.safetensors")), f"{path}/model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=message):
        MegatronWorker(sharded(path, 1))


def test_a_model_type_that_transformers_lacks_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "tomorrow", "auto_map": {"AutoConfig": "a.B"}}))
    with pytest.raises(InputError, match=r"model_type='tomorrow', which transformers .* does not have"):
        MegatronWorker(sharded(tmp_path, 1))


def test_failed_calls_and_offloading_leave_the_next_step_right(architecture):
    path = architecture("olmoe")

    def fails_on_one_rank(policy, batch):
        return -policy.logprobs * (1 // (1 - torch.distributed.get_rank()))

    def interrupt(*unused):
        raise MemoryError

    def run():
        with MegatronWorker(sharded(path)) as worker:
            with pytest.raises(LossError):
                worker.train_step(SAMPLES, loss_from(fails_on_one_rank))
            layer = worker.model_chunks[0].hf.model.layers[2]
            for register in (layer.mlp.register_forward_hook, layer.self_attn.o_proj.register_full_backward_hook):
                with register(interrupt), pytest.raises(MemoryError):
                    worker.train_step(SAMPLES, GRPOLoss())
            assert worker.train_step(SAMPLES, loss_from(lambda policy, batch: policy.logprobs * math.inf))[
                "skipped_step"
            ]

            def step():
                worker.forward_backward(SAMPLES[:5], GRPOLoss())
                worker.offload_to_cpu()
                assert not any(one.untyped_storage().nbytes() for one in worker._training.models.policy.tensors())
                worker.reload_to_gpu()
                return worker.train_step(SAMPLES[5:], GRPOLoss())

            return step_gradient(worker, step)[1]

    architectures.assert_whole_close(on_ranks(2, run)[0], architectures.gradient(architectures.load(path), SAMPLES))


def test_where_torch_cannot_recover_from_a_failed_pass_the_weights_can_still_be_saved(
    architecture, tmp_path, monkeypatch
):
    monkeypatch.delattr(torch.distributed.fsdp.FSDPModule, "reset_iter_state", raising=False)
    options = sharded(architecture("olmoe"), 1, optimizer=ADAM)
    with MegatronWorker(options) as worker, MegatronWorker(options) as later:
        worker.train_step(SAMPLES, GRPOLoss())
        trained, layer = weights(worker), worker.model_chunks[0].hf.model.layers[2]
        with layer.mlp.register_forward_hook(lambda *unused: 1 // 0), pytest.raises(ZeroDivisionError):
            worker.train_step(SAMPLES, GRPOLoss())
        with pytest.raises(WorkerError, match="cannot run after a failed pass"):
            worker.compute_logps(SAMPLES)
        worker.save_checkpoint(tmp_path / "saved")
        later.load_checkpoint(tmp_path / "saved")
        assert_equal(weights(later), trained)
