import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_rl import InputError, MegatronWorker, Sample, TopK
from megatron_rl.advantages import distillation_advantages
from megatron_rl.losses import OPSM, GKDLoss, GRPOLoss
from tests.support import reference
from tests.support.formulas import jsd
from tests.support.models import make_samples, save_model
from tests.support.ranks import on_ranks
from tests.support.runs import save_tokenizer
from tests.support.workers import config, step_gradient

SAMPLES = make_samples()
# Longer, shorter and no teacher prompts, so that the teacher's micro-batches are not the student's.
PROMPTED = [s.replace(teacher_prompt=[[s.group + 5] * 13, [9], None][index % 3]) for index, s in enumerate(SAMPLES)]


def as_teacher_sees(sample):
    return sample if sample.teacher_prompt is None else sample.replace(prompt=sample.teacher_prompt)


def gkd_gradient(student, teacher, samples, beta=0.5, temperature=1.0, top_k=None):
    model = reference.load(teacher).requires_grad_(False)

    def token_loss(logprobs, sample):
        return jsd(logprobs, reference.distribution(model, as_teacher_sees(sample), temperature), beta, top_k)

    return reference.gradient(student, samples, token_loss, temperature=temperature)[1]


def edit_weights(folder, change):
    tensors = {name: change(name, tensor) for name, tensor in load_file(f"{folder}/model.safetensors").items()}
    save_file(tensors, f"{folder}/model.safetensors", metadata={"format": "pt"})


@pytest.mark.parametrize(
    ("student", "teacher", "parallel", "offload"),
    [
        ("llama", "moe", {"tp": 2, "pp": 2, "vpp": 2}, True),
        ("moe", "qwen3-5-layers", {"dp": 2, "cp": 2, "ep": 2}, False),
        ("moe", "moe-mixed", {"dp": 2, "ep": 2}, True),
    ],
    ids=["moe-teacher", "dense-teacher", "both-moe"],
)
def test_a_teacher_of_another_family_with_its_own_prompts(tiny, student, teacher, parallel, offload):
    student, teacher = tiny(student), tiny(teacher, hidden_size=24, seed=1)
    options = config(student, parallel=parallel, packing={"max_tokens": 26 // parallel.get("cp", 1)}, temperature=0.8)

    def run():
        with MegatronWorker(options) as worker:
            worker.init_teacher_model(teacher, offload=offload)
            logprobs = worker.compute_teacher_logps(PROMPTED)
            held = sum(one.untyped_storage().nbytes() for one in worker._training.models.teacher._loaded.tensors())
            return logprobs, held, step_gradient(worker, lambda: worker.train_step(PROMPTED, GKDLoss()))[1]

    logprobs, held, gradient = on_ranks(options.parallel.world_size, run)[0]
    wanted = reference.logprobs(reference.load(teacher), list(map(as_teacher_sees, PROMPTED)), 0.8)
    reference.assert_logprobs_close(logprobs, wanted)
    reference.assert_close(gradient, gkd_gradient(student, teacher, PROMPTED))
    assert (held == 0) == offload


@pytest.mark.parametrize(
    "loss", [GKDLoss(), GKDLoss(beta=0), GKDLoss(beta=1, temperature=2), GKDLoss(top_k=4)], ids=str
)
def test_a_teacher_equal_to_the_student_gives_zero_loss(tiny, loss):
    with MegatronWorker(config(tiny("moe"))) as worker:
        worker.init_teacher_model(tiny("moe"))
        metrics = worker.train_step(SAMPLES, loss)
    assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx((0, 0), abs=1e-6)


def test_the_student_teaches_itself_from_another_prompt(tiny):
    samples = [sample.replace(teacher_prompt=[3, 4, *sample.prompt]) for sample in SAMPLES]
    options = config(tiny("qwen3-tied"), parallel={"pp": 2, "tp": 2})

    def run():
        with MegatronWorker(options) as worker:
            return step_gradient(worker, lambda: worker.train_step(samples, GKDLoss(beta=1)))[1]

    reference.assert_close(on_ranks(4, run)[0], gkd_gradient(tiny("qwen3-tied"), tiny("qwen3-tied"), samples, beta=1))


@pytest.mark.parametrize("cp", [1, 2])
def test_teacher_scores_line_up_when_the_prompts_differ_in_length(tmp_path, cp):
    path = save_model(tmp_path, "llama")
    edit_weights(path, lambda name, tensor: tensor * ("o_proj" not in name))  # it sees only the previous token
    sample = Sample(prompt=[1, 2], teacher_prompt=[5, 6, 7, 8, 2], response=[9, 10, 11])

    def run():
        with MegatronWorker(config(path, parallel={"cp": cp})) as worker:
            batches = [sample], [sample.replace(teacher_prompt=[5, 6, 7, 2, 8])]
            return [worker.forward_backward(batch, GKDLoss()) for batch in batches]

    aligned, other = on_ranks(cp, run)[0]
    assert (aligned["loss"], aligned["tokens/trained"]) == (pytest.approx(0, abs=1e-7), 3)
    assert other["loss"] > 1e-2


@pytest.mark.parametrize("widths", [(38, 48), (48, 38)])
def test_vocabularies_that_differ_only_in_padding(tiny, tmp_path, widths):
    """37 real tokens. The two models' TP shards cover different ids, and their padding rows are not zero."""
    real, generator, folders = load_file(f"{tiny('llama')}/model.safetensors"), torch.Generator().manual_seed(0), []
    for width in widths:
        folders.append(save_model(tmp_path / str(width), "llama", vocab_size=width))
        save_tokenizer(folders[-1])
        edit_weights(
            folders[-1],
            lambda name, old: torch.cat([real[name], torch.randn(old[len(real[name]) :].shape, generator=generator)]),
        )

    def run():
        with MegatronWorker(config(folders[0], parallel={"tp": 2})) as worker:
            worker.init_teacher_model(folders[1])
            if widths[0] > widths[1]:
                with pytest.raises(InputError, match=r"For the teacher, samples\[0\].response\[0\] is token id 40"):
                    worker.train_step([Sample(prompt=[1], response=[40])], GKDLoss())
            return [worker.forward_backward(SAMPLES, loss)["loss"] for loss in (GKDLoss(beta=1), GKDLoss(top_k=3))]

    assert on_ranks(2, run)[0] == pytest.approx([0, 0], abs=1e-6)


def test_tokenizers_that_differ_are_refused_before_any_weight_is_read(tiny, tmp_path):
    student, teacher = (shutil.copytree(tiny("llama"), tmp_path / name) for name in ("student", "teacher"))
    save_tokenizer(student)
    save_tokenizer(teacher, swap=True)
    (teacher / "model.safetensors").unlink()
    with MegatronWorker(config(student)) as worker, pytest.raises(InputError, match="'0' is id 6 in the first and 7"):
        worker.init_teacher_model(teacher)


def test_a_teacher_elsewhere_sends_hidden_states_or_top_k_keyed_by_sample(tiny):
    student, teacher = tiny("qwen3"), tiny("moe-tied", hidden_size=24)

    def teach():
        with MegatronWorker(config(teacher, parallel={"dp": 2, "tp": 2, "cp": 2, "ep": 2})) as worker:
            worker.init_teacher_model()
            hidden, top = (
                worker.compute_teacher_hidden(PROMPTED),
                worker.compute_teacher_topk(PROMPTED, 8, temperature=2),
            )
            return (
                hidden,
                top,
                any(hasattr(p, "main_grad") for chunk in worker.model_chunks for p in chunk.parameters()),
            )

    hidden, top, has_gradient_buffers = on_ranks(8, teach)[0]
    with_hidden = [sample.replace(teacher_hidden=states) for sample, states in zip(SAMPLES, hidden, strict=True)][::-1]
    with_top = [sample.replace(teacher_topk=data) for sample, data in zip(SAMPLES, top, strict=True)][::-1]

    def learn(samples, loss):
        with MegatronWorker(config(student, parallel={"cp": 2, "pp": 2}, packing={"max_tokens": 12})) as worker:
            if samples is with_hidden:
                worker.init_teacher_model(teacher, head_only=True)
            return step_gradient(worker, lambda: worker.train_step(samples, loss))[1]

    exact, rough = on_ranks(
        4, lambda: (learn(with_hidden, GKDLoss()), learn(with_top, GKDLoss(top_k=5, temperature=2)))
    )[0]
    reference.assert_close(exact, gkd_gradient(student, teacher, PROMPTED))
    reference.assert_close(rough, gkd_gradient(student, teacher, PROMPTED, temperature=2, top_k=5))
    assert not has_gradient_buffers


def test_teacher_data_that_cannot_serve_is_refused_by_sample(tiny):
    plain = Sample(prompt=[1], response=[2])

    def top(ids=((3, 4),), logprobs=((-1, -2),), temperature=1):
        return plain.replace(teacher_topk=TopK(ids=ids, logprobs=logprobs, temperature=temperature))

    hidden = plain.replace(teacher_hidden=torch.ones(1, 7))
    cases = [
        ([top()], {}, r"GKDLoss: samples\[0\] carries the teacher's top 2, which cannot serve top_k=None"),
        ([top()], {"top_k": 3}, "cannot serve top_k=3"),
        ([top(), top(temperature=2)], {"top_k": 2}, r"samples\[1\] carries top-k data at temperature 2.0, not 1.0"),
        ([top(), plain], {"top_k": 2}, r"samples\[1\] has no teacher data"),
        ([top(ids=[[3, 3]])], {"top_k": 2}, "repeats an id at response token 0"),
        ([top(ids=[[3, 37]])], {"top_k": 2}, "outside the model's vocabulary"),
        ([top(logprobs=[[0, 0]])], {"top_k": 2}, "add up to more than 1"),
        ([top(ids=[3, 4])], {"top_k": 2}, r"Both must be \[1, k\]"),
        ([plain.replace(teacher_prompt=[])], {}, r"samples\[0\].teacher_prompt is empty"),
        ([plain.replace(teacher_prompt=[1] * 8)], {}, "9 tokens with its teacher_prompt"),
        ([plain.replace(teacher_hidden=torch.ones(2, 32))], {}, r"teacher_hidden has shape \[2, 32\]"),
        ([hidden], {}, r"samples\[0\].teacher_hidden is 7 wide, not 32"),
        ([plain], {}, "head_only=True, so every sample must carry teacher_hidden"),
    ]
    with MegatronWorker(config(tiny("llama"), packing={"max_tokens": 8})) as worker:
        with pytest.raises(InputError, match="needs the teacher's output layer"):
            worker.train_step([hidden], GKDLoss())
        worker.init_teacher_model(tiny("qwen3"), head_only=True)
        for samples, options, message in cases:
            with pytest.raises(InputError, match=message):
                worker.train_step(samples, GKDLoss(**options))
        assert worker.train_step([top()], GKDLoss(top_k=2))["grad_norm"] > 0


def test_on_policy_distillation_combines_with_rewards_and_opsm(tiny):
    with MegatronWorker(config(tiny("qwen3"))) as worker:
        worker.init_teacher_model(tiny("llama"))
        samples = [s.replace(old_logprobs=old) for s, old in zip(SAMPLES, worker.compute_logps(SAMPLES), strict=True)]
        advantages = distillation_advantages(samples, worker.compute_teacher_logps(samples), coef=0.5)
        samples = [sample.replace(advantages=values) for sample, values in zip(samples, advantages, strict=True)]
        _, gradient = step_gradient(
            worker, lambda: worker.train_step(samples, GRPOLoss(corrections=(OPSM(delta=0.1),)))
        )
    teacher = reference.load(tiny("llama"))

    def token_loss(logprobs, sample):
        own, mask = reference.chosen(logprobs, sample), reference.mask_of(sample)
        advantage = (sample.advantages + 0.5 * (reference.logprobs(teacher, [sample])[0] - own)).detach()
        return (
            -advantage * own * ~((advantage < 0) & (((sample.rollout_logprobs - own) * mask).sum() / mask.sum() > 0.1))
        )

    reference.assert_close(gradient, reference.gradient(tiny("qwen3"), SAMPLES, token_loss)[1])
