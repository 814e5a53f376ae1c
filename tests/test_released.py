"""What the docs of release 54e4c8a show still works, apart from the changelog's upgrade steps.

The programs run as they were written, in a folder where each hub name is the path of a tiny model. Ray takes ten
seconds to start a rank, so most get a `MegatronWorker` for their `WorkerGroup`.
"""

import asyncio
import importlib
import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import typing
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
import typer.main
from peft import PeftModel
from pydantic import TypeAdapter
from typer.testing import CliRunner

from docs.options import options
from megatron_rl import MegatronWorker, Sample, WorkerConfig, WorkerGroup, advantages, dispatch, losses
from megatron_rl.bridges.registry import FAMILIES
from megatron_rl.cli import app
from megatron_rl.config import Section
from megatron_rl.rollout import Completion, EmbeddedEngine, Episode, RolloutEngine
from megatron_rl.trainer.config_file import read_config
from megatron_rl.trainer.plugins import build_loss
from tests.support import reference
from tests.support.large_models import save_architectures
from tests.support.models import make_samples, save_model
from tests.support.ranks import on_ranks
from tests.support.released import FOLDER, RECORD, SNIPPETS, load_yaml, run
from tests.support.runs import in_this_process, read_metrics, save_tokenizer
from tests.support.workers import config, step_gradient, weights

ROOT = Path(__file__).parents[1]
STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
LAUNCHERS = sorted(path.stem for path in (FOLDER / "examples/launchers").iterdir())
GIVEN = {"WorkerConfig": WorkerConfig, "WorkerGroup": MegatronWorker, **vars(losses), **vars(advantages)}
GIVEN = {name: value for name, value in GIVEN.items() if not name.startswith("_")}

# The exceptions, each of which the changelog lists.
NEW_DEFAULTS = {
    "packing.head_chunk_logits": None,
    "rollout.max_new_tokens": None,
    "rollout.replay_routes": "auto",
    "rollout.max_logprob_gap": "auto",
}
FOLLOW_THE_WORKERS_TEMPERATURE = {"Episode", "generate", "complete"}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = save_architectures(tmp_path_factory.mktemp("released"))
    shutil.copytree(FOLDER / "examples", folder / "examples")
    save_tokenizer(save_model(folder / STUDENT, "llama", num_hidden_layers=2))
    save_tokenizer(save_model(folder / TEACHER, "llama", seed=1, num_hidden_layers=2))
    save_tokenizer(save_model(folder / "moe", "moe", num_hidden_layers=2))
    return folder


@pytest.fixture
def folder(template, tmp_path, monkeypatch):
    """The working directory, in which `examples` is the release's."""

    def forget_examples():
        for name in [name for name in sys.modules if name.partition(".")[0] == "examples"]:
            del sys.modules[name]

    monkeypatch.chdir(shutil.copytree(template, tmp_path / "work"))
    monkeypatch.syspath_prepend(Path.cwd())
    forget_examples()
    with mock.patch.dict(FAMILIES):
        yield Path.cwd()
    forget_examples()


def test_the_changelog_lists_each_exception():
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert [words for words in (*NEW_DEFAULTS, "temperature=1.0") if f"`{words}`" not in changelog] == []


def has_member(owner, name):
    """A member of an instance counts if the class annotates it or assigns it."""
    classes = [cls for cls in getattr(owner, "__mro__", ()) if cls.__module__.startswith("megatron_rl")]
    return hasattr(owner, name) or any(
        name in inspect.get_annotations(cls) or re.search(rf"self\.{name}\b[^\n(]* = ", inspect.getsource(cls))
        for cls in classes
    )


def parameters(function):
    return {name: one for name, one in inspect.signature(function).parameters.items() if name != "self"}


def spelled_parameters(spelled):
    name = spelled.partition("(")[0]
    program = run(f"def {spelled.replace(', ...)', ')')}: pass", MegatronWorker=MegatronWorker)
    own = parameters(getattr(program, name))
    if not spelled.endswith(", ...)"):
        return own
    [base] = [one for one in RECORD["names"]["megatron_rl.losses"] if one.startswith("PolicyGradientLoss(")]
    return spelled_parameters(base) | own


def assert_takes_the_same_calls(function, spelled):
    before, now = spelled_parameters(spelled), parameters(function)
    for at, (name, was) in enumerate(before.items()):
        assert name in now, spelled
        assert now[name].kind in (was.kind, was.POSITIONAL_OR_KEYWORD), spelled
        assert was.kind != was.POSITIONAL_OR_KEYWORD or list(now)[at] == name, spelled
        if name == "temperature" and spelled.partition("(")[0] in FOLLOW_THE_WORKERS_TEMPERATURE:
            assert now[name].default is None, spelled
        elif was.default is ...:
            assert now[name].default is not was.empty, spelled
        elif was.default is not was.empty:
            assert now[name].default == was.default, spelled
    added = [one for name, one in now.items() if name not in before]
    required = [one for one in added if one.default is one.empty]
    assert all(one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in required), spelled


@pytest.mark.parametrize("place", RECORD["names"])
def test_every_name_is_there_and_takes_the_same_calls(place):
    module, _, cls = place.partition(":")
    owner = getattr(importlib.import_module(module), cls) if cls else importlib.import_module(module)
    for entry in RECORD["names"][place]:
        if "(" in entry:
            assert_takes_the_same_calls(getattr(owner, entry.partition("(")[0]), entry)
        else:
            assert [name for name in entry.split() if not has_member(owner, name)] == []


def test_every_option_keeps_its_default_and_its_choices():
    fields = {option.key: option.field for option in options()}
    for key, default in (RECORD["options"] | NEW_DEFAULTS).items():
        now = fields[key].get_default(call_default_factory=True)
        now = now.model_dump(exclude_defaults=True) if isinstance(now, Section) else now
        assert default == "required" or default == (list(now) if isinstance(now, tuple) else now), key
    assert {key for key, field in fields.items() if field.is_required()} - {"eval.sets.NAME.data"} <= {
        key for key, default in RECORD["options"].items() if default == "required"
    }
    for key, choices in RECORD["choices"].items():
        kind = TypeAdapter(typing.Annotated[fields[key].annotation, None, *fields[key].metadata])
        assert [kind.validate_python(choice) for choice in choices] == choices, key
    for name in RECORD["losses"]:
        assert type(build_loss({"name": name})).__name__.lower() == f"{name}loss"


def test_the_make_targets_extras_and_files_are_there():
    assert set(RECORD["make"].split()) <= set(re.findall(r"^([\w.-]+):", (ROOT / "Makefile").read_text(), re.M))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(RECORD["extras"].split()) <= set(project["optional-dependencies"])
    examples = [path.relative_to(FOLDER) for path in FOLDER.glob("examples/**/*.*") if path.suffix != ".pyc"]
    files = [*RECORD["files"].split(), *examples, *(f"examples/launchers/{name}.sh" for name in LAUNCHERS)]
    assert [file for file in files if not (ROOT / file).is_file()] == []


@pytest.mark.parametrize("line", RECORD["commands"])
def test_every_command_line_is_understood(folder, line):
    shutil.copy("examples/demo.yaml", "run.yaml")
    Path("run.yaml").write_text(Path("run.yaml").read_text() + SNIPPETS["evaluation"])
    name, *arguments = shlex.split(line)
    given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    if "config" in given:
        read_config(Path(given["config"]), given["overrides"] or ())


@pytest.mark.parametrize("name", ["data", "resuming", "evaluation", "sum-of-losses"])
def test_the_yaml_snippets_are_valid_in_a_run(folder, name):
    replaced = "|".join(load_yaml(SNIPPETS[name]))
    demo = re.sub(rf"^({replaced}):\n(  .*\n)*", "", Path("examples/demo.yaml").read_text(), flags=re.M)
    Path("run.yaml").write_text(demo + SNIPPETS[name])
    build_loss(read_config(Path("run.yaml")).loss)


def command(line):
    with in_this_process():
        result = CliRunner().invoke(app, shlex.split(line))
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("name", LAUNCHERS)
def test_the_launchers_configs_pass_plan(folder, name):
    command(f"plan examples/launchers/{name}.yaml --gpu-gib {141 if name.startswith('glm') else 80}")


def test_the_example_runs_train_and_report_every_metric(folder):
    Path("my_module.py").write_text(SNIPPETS["reward"] + "\ndef uniform(attempt): return 0.0\n")
    Path("held_out.jsonl").write_text('{"prompt": "say 7", "answer": 7}\n')
    own_reward = "reward.name=my_module:short_and_right reward.timeout=null"  # null is the changelog's upgrade step
    runs = {
        "demo": "steps=1 optimizer.lr=2e-5",
        "distill": f"steps=1 {own_reward} rollout.on_policy_fraction=0.5",
        "sft_then_grpo": f"steps=1 {own_reward} checkpoint.every=4 eval.data.path=held_out.jsonl log.peak_tflops=1",
        "ppo": f"steps=3 {own_reward} rollout.prompts_per_step=1",
        "demo_sglang": "steps=1 rollout.sglang=null model.path=moe moe.aux_loss_coef=0.01 rollout.replay_routes=true "
        "rollout.function=examples.calculator:rollout rollout.max_new_tokens=48 rollout.prompts_per_step=1 "
        "rollout.samples_per_prompt=2 rollout.max_resamples=1 reward.name=my_module:uniform reward.timeout=null "
        "loss={} loss.name=examples.custom_loss:SoftGateLoss",
    }
    reported = set()
    for name, overrides in runs.items():
        command(f"train examples/{name}.yaml {overrides}")
        reported.update(*read_metrics(Path("outputs", name)))
        assert {"run.yaml", "metrics.jsonl", "samples.jsonl", "model"} <= set(os.listdir(Path("outputs", name)))
    assert set(RECORD["metrics"].split()) - reported == set()

    alone = "steps=0 sft=null checkpoint=null lora=null model.path=outputs/sft_then_grpo/model output_dir=scores"
    command(f"train outputs/sft_then_grpo/run.yaml {alone}")
    assert [line["phase"] for line in read_metrics(Path("scores"))] == ["eval"]


def test_the_losses_of_the_docs_have_their_formulas_gradients(folder):
    class Halved(losses.Correction):
        def forward(self, policy, batch):
            return losses.LossOutput(torch.full_like(policy.logprobs, 0.5))

    class Reinforce(losses.PolicyGradientLoss):
        def surrogate(self, policy, batch):
            return losses.LossOutput(-batch["advantages"] * policy.logprobs)

    def gate(logprobs, sample):
        return -4 * ((reference.chosen(logprobs, sample) - sample.old_logprobs).exp() - 1).sigmoid() * sample.advantages

    def halved(logprobs, sample):
        return -0.5 * sample.advantages * reference.chosen(logprobs, sample)

    def with_entropy(logprobs, sample):
        return halved(logprobs, sample) + 0.01 * (logprobs.exp() * logprobs).sum(-1)

    samples = [sample.replace(extra={"weight": 0.5}) for sample in make_samples()]
    for loss, formula in [
        (run(SNIPPETS["own-loss"]).SoftGateLoss(), gate),
        (importlib.import_module("examples.custom_loss").SoftGateLoss(), gate),
        (run(SNIPPETS["weighted-reinforce"]).WeightedReinforce(), with_entropy),
        (Reinforce(corrections=(Halved(),)), halved),
    ]:
        with MegatronWorker(config(STUDENT)) as worker:
            _, gradient = step_gradient(worker, lambda: worker.train_step(samples, loss))  # noqa: B023
        reference.assert_close(gradient, reference.gradient(STUDENT, samples, formula, loss.reduction)[1])


@pytest.mark.parametrize("model_type", ["granite", "mistral"])
def test_the_families_of_the_docs_compute_what_transformers_does(folder, model_type):
    if model_type == "granite":
        run(SNIPPETS["family"])
        own = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1}
        own |= {"logits_scaling": 4.0}
    else:
        importlib.import_module("examples.custom_family")
        own = {"sliding_window": None}
    path, samples = save_model(folder / "own", "llama", model_type=model_type, **own), make_samples()
    with MegatronWorker(config(path)) as worker:
        _, gradient = step_gradient(worker, lambda: worker.train_step(samples, losses.GRPOLoss()))
    reference.assert_close(gradient, reference.gradient(path, samples)[1])


def test_the_lora_program_saves_an_adapter_that_peft_loads(folder):
    run(SNIPPETS["lora"], **GIVEN, path=STUDENT, samples=make_samples())
    adapted = PeftModel.from_pretrained(reference.load(STUDENT), "adapter")
    assert all(tensor.any() for name, tensor in adapted.named_parameters() if "lora_B" in name)


def test_the_programs_that_take_an_actor_as_given_run(folder):
    plain = config(STUDENT, optimizer={"lr": 1e-3})
    pair = run(SNIPPETS["samples"], Sample=Sample)
    with MegatronWorker(plain) as actor, MegatronWorker(config(STUDENT, model={"head": "value"})) as critic:
        given = {**GIVEN, "actor": actor, "critic": critic, "samples": [pair.a, pair.b]}
        run(SNIPPETS["teacher-group"], **given, teacher_config=config(TEACHER))
        run(SNIPPETS["ppo"], **given, rewards=[1.0, 0.0])
        assert (actor.weight_version, critic.weight_version) == (2, 1)
        first, second = (run(SNIPPETS["numbered-checkpoints"], **given, accuracy=0.5) for _ in range(2))
        assert (first.step, second.step) == (0, 1)


def test_the_checkpoint_program_resumes_and_updates_an_engine(folder):
    engine = EmbeddedEngine(STUDENT, dtype="float32", device="cpu")
    other = config(STUDENT, packing={"max_tokens": 64})
    program = run(
        SNIPPETS["checkpoint"], **GIVEN, config=config(STUDENT), config_with_another_layout=other, engine=engine
    )
    assert program.row == 6400


def test_an_engine_with_only_the_two_required_methods_gets_weights_and_runs_episodes(folder):
    class Mine(RolloutEngine):
        def generate(
            self,
            prompts,
            *,
            samples_per_prompt=1,
            max_new_tokens,
            temperature=1.0,
            stop_token_ids=None,
            return_routes=False,
        ):
            done = {"stop_reason": "stop", "weight_version": self.version, "routed_experts": None}
            return [
                [Completion(tokens=[7, 1], logprobs=[-temperature, -2.0], **done)] * samples_per_prompt for _ in prompts
            ]

        def load_weights(self, buckets, *, version):
            self.weights, self.version = {name: one for bucket in buckets for name, one in bucket.items()}, version

    engine = Mine()
    with MegatronWorker(config(STUDENT)) as worker:
        worker.train_step(make_samples(), losses.GRPOLoss())
        worker.update_weights(engine)
        reference.assert_close(engine.weights, weights(worker), tolerance=0)
    episode = Episode(engine, [3, 4], max_new_tokens=8)
    asyncio.run(episode.generate())
    episode.observe([5])
    asyncio.run(episode.generate())
    sample = episode.sample()
    assert (sample.response.tolist(), sample.loss_mask.tolist()) == ([7, 1, 5, 7, 1], [1, 1, 0, 1, 1])
    assert (sample.weight_version, sample.rollout_logprobs[0]) == (1, -1.0)


def test_modes_of_your_own_dispatch_and_collect(folder):
    def add_rank(world, call):
        return [dispatch.Call((call.args[0] + info.rank + world.config.parallel.dp,), {}) for info in world.ranks]

    dispatch.register_dispatch("released", add_rank)
    dispatch.register_collect("released", lambda world, calls, results: results, sends=lambda info: info.holds_output)

    class Mine(MegatronWorker):
        @dispatch.dispatch_collect("released", "released")
        def double(self, number):
            return 2 * number

    with Mine(config(STUDENT)) as worker:
        assert worker.double(20) == {0: 42}


def script(source):
    with mock.patch.object(sys, "argv", ["script"]), torch.random.fork_rng():
        return run(source)


def example(name):
    return (FOLDER / f"examples/{name}.py").read_text()


def test_the_dpo_script_widens_the_margin(folder):
    assert script(example("dpo")).metrics["margin"] > 0


def test_the_router_replay_script_narrows_the_gap(capsys):
    script(example("router_replay"))
    off, on = map(float, re.findall(r"mean gap (\S+)", capsys.readouterr().out))
    assert 0 < on < off


def test_the_tiny_moe_script_keeps_its_sampler_up_to_date():
    """On one rank here. test_examples.py runs today's copy on four Ray ranks."""
    with mock.patch("megatron_rl.WorkerGroup", MegatronWorker):
        program = script(example("tiny_moe").replace('{"tp": 2, "pp": 2, "ep": 2}', "{}"))
    assert program.step == 15
    assert program.metrics["logprob_gap/max"] < 1e-4


def on_ranks_in(folder, size, source, **given):
    """Run a program as torchrun would, with a `MegatronWorker` on each rank in place of its `WorkerGroup`."""

    def main():
        os.chdir(folder)
        os.environ["RANK"], sys.argv = str(torch.distributed.get_rank()), ["program"]
        with mock.patch("megatron_rl.WorkerGroup", MegatronWorker):
            return run(source, **given).metrics

    return on_ranks(size, main)[0]


def test_the_readmes_program_trains_on_two_stages_and_saves_the_model(folder):
    assert on_ranks_in(folder, 2, SNIPPETS["own-trainer"])["grad_norm"] > 0
    assert transformers.AutoModelForCausalLM.from_pretrained("out").config.num_hidden_layers == 2


def test_the_own_loop_script_trains_on_two_ranks(folder):
    assert on_ranks_in(folder, 2, example("own_loop"))["grad_norm"] > 0


@pytest.mark.slow
def test_the_worker_subclass_runs_on_ray_in_a_group_that_has_the_workers_methods(folder):
    samples = make_samples()
    program = run(SNIPPETS["own-method"], config=config(STUDENT), samples=samples)
    expected = [values.sum().item() for values in reference.logprobs(reference.load(STUDENT), samples)]
    assert program.totals == pytest.approx(expected, rel=1e-5)
    assert type(program.actor) is WorkerGroup
    entries = RECORD["names"]["megatron_rl:MegatronWorker"]
    methods = [entry.partition("(")[0] for entry in entries if "(" in entry]
    assert [name for name in methods if not hasattr(program.actor, name)] == []
    assert callable(program.actor.train_step.submit)


@pytest.mark.slow
def test_check_loss_passes_the_example(folder):
    command("check-loss examples.custom_loss:SoftGateLoss tau=0.5")


@pytest.mark.slow
def test_a_launcher_takes_its_flags(folder):
    flags = shlex.split("--hosts localhost,localhost --gpus-per-node 8 --gpu-gib 80 --dry-run steps=1")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    launch = [ROOT / "examples/launchers/launch.sh", "examples/launchers/qwen3-30b-a3b-8gpu.yaml", *flags]
    subprocess.run(launch, env={**os.environ, "PATH": path}, check=True, timeout=200)
