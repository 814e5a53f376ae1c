"""A user's own advantage estimator."""

import importlib
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from megatron_rl import InputError, MegatronWorker, Sample, advantages
from megatron_rl.losses import GRPOLoss
from megatron_rl.trainer.config_file import read_config
from megatron_rl.trainer.estimator import Estimator
from tests.support.runs import RUN, in_this_process, make_run_folder, train_here

OWN = f"advantage.name={__name__}:own"
MANUAL = (Path(__file__).parents[2] / "docs/objectives.md").read_text(encoding="utf-8")
EXAMPLE = re.search(r"### Your own estimator.*?```python\n(.*?)```", MANUAL, re.DOTALL)[1]
EPISODES = [0, 0, 0, 1, 2, 3, 4]
SAMPLES = [
    Sample(
        prompt=[3],
        response=[4, 5, 6],
        loss_mask=[1, 0, 1],
        old_logprobs=[-1, 0, -1 - at / 8],
        group=group,
        extra={"reward": reward, "style": style},
    )
    for at, (group, reward, style) in enumerate([(7, 9, 1)] * 3 + [(7, 1, 2), (7, 0, 3), (2, 0, 5), (2, 4, 5)])
]


@pytest.fixture
def estimate(tmp_path, monkeypatch):
    (tmp_path / "run.yaml").write_text(RUN)

    def run(function, *options):
        monkeypatch.setattr(sys.modules[__name__], "own", function, raising=False)
        estimator = Estimator(read_config(tmp_path / "run.yaml", [OWN, *options]), GRPOLoss())
        scorers = dict.fromkeys(("reference", "critic", "teacher"), lambda samples: [torch.full([3], -2.0)] * 7)
        return torch.stack([one.advantages for one in estimator.with_advantages(SAMPLES, EPISODES, **scorers)])

    return run


def test_the_manuals_estimator_counts_an_episode_once(estimate):
    exec(EXAMPLE, scope := {})
    assert estimate(scope["median_and_style"]).tolist() == pytest.approx([7, 7, 7, 0, 0, -2, 2], abs=1e-5)


@pytest.mark.parametrize(
    "options", [[], ["advantage.kl_coef=0.5"], ["advantage.kl_coef=0.5", "teacher={path: any, advantage_coef: 2}"]]
)
def test_an_estimator_gets_the_penalty_and_the_teachers_term_as_the_built_in_ones_do(estimate, options):
    twins = {
        "rloo": lambda batch: advantages.rloo_advantages(batch.rewards, batch.groups, episodes=batch.episodes),
        "reinforce_pp": lambda batch: advantages.reinforce_pp_advantages(batch.samples, batch.token_rewards),
    }
    for name, function in twins.items():
        torch.testing.assert_close(estimate(function, *options), estimate(None, *options, f"advantage.name={name}"))


def test_a_masked_tokens_advantage_is_dropped(estimate):
    assert estimate(lambda batch: [np.array([2, np.nan, 1])[::-1]] * 7).tolist() == [[1, 0, 2]] * 7


async def later(batch):
    return batch.rewards


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda batch: [0] * 5, [], "returned 5 advantages for 7 samples"),
        (lambda batch: None, [], "returned None for 7 samples"),
        (lambda batch: dict.fromkeys(range(7), 1), [], "for 7 samples"),
        (lambda batch: torch.zeros(7, 2), [], r"samples\[0\] has shape \[2\] but the response has 3"),
        (lambda batch: [0] * 6 + [float("nan")], [], r"samples\[6\] is not finite"),
        (lambda batch: np.full(7, 1e300), [], "is not finite"),
        (lambda batch: ["1"] * 7, [], "is '1', not a number"),
        (lambda batch: batch.per_group(np.mean), [], r"shape \[\] for a group of 3 episodes"),
        (lambda batch: batch.samples[0].extra["tone"], [], r"KeyError: 'tone' \(at .*test_estimator"),
        (lambda batch: [1] * 7, ["advantage.kl_coef=0.1"], "kl_coef has no effect"),
        (lambda rewards, groups: 0, [], "a function of one argument"),
        (3, [], "a function of one argument"),
        (later, [], "a plain function"),
    ],
)
def test_a_faulty_estimator_is_named(estimate, function, options, message):
    with pytest.raises(InputError, match=f"{__name__}:own.*{message}"):
        estimate(function, *options)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("advantage.normalize=false", "normalize has no effect"),
        ("advantage.name=gpro", "Did you mean 'grpo'"),
        ("critic={}", "need each other"),
    ],
)
def test_an_option_with_no_effect_is_refused(estimate, option, message):
    with pytest.raises(InputError, match=message):
        estimate(None, option)


def styled(attempt):
    return {"reward": len(attempt.text) % 2, "style": len(attempt.text)}


class StyleLoss(GRPOLoss):
    @property
    def requires(self):
        return (*super().requires, "style")


def test_a_run_finds_the_estimator_before_any_model_and_trains_on_its_result(tmp_path, monkeypatch):
    monkeypatch.chdir(make_run_folder(tmp_path))
    options = [f"reward={{name: '{__name__}:styled', timeout: null}}", "steps=1", "rollout.max_resamples=1"]
    options += [
        "advantage={name: 'manuals_estimator:median_and_style', kl_coef: 0.1}",
        f"loss.name={__name__}:StyleLoss",
    ]
    with (
        mock.patch("megatron_rl.trainer.learner.WorkerGroup", None),
        pytest.raises(InputError, match=r"advantage\.name=.* cannot be imported"),
    ):
        train_here(*options)
    Path("manuals_estimator.py").write_text(EXAMPLE)
    importlib.invalidate_caches()
    updates, step = [], MegatronWorker.train_step
    monkeypatch.setattr(MegatronWorker, "train_step", lambda *call: updates.append(call[1]) or step(*call))
    with in_this_process():
        train_here(*options)
    group = [sample for sample in updates[0] if sample.group == updates[0][0].group]
    reward, style = (np.array([sample.extra[name] for sample in group]) for name in ("reward", "style"))
    expected = reward - np.median(reward) + (style - style.mean()) / style.std(ddof=1)
    assert [float(sample.advantages) for sample in group] == pytest.approx(expected, abs=1e-4)
