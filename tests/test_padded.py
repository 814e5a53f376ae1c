"""Padded batches become the samples that they were made from, and results go back to where their tokens were."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from megatron_rl import InputError, Sample, TopK
from tests.support import reference
from tests.support.padded import verl_batch
from tests.support.ranks import on_ranks
from tests.support.routes import routed_distribution
from tests.support.workers import config, step_gradient

# The first response begins and ends with a tool's tokens, and the last has none that is trained.
IDS = torch.tensor([[0, 1, 2, 3, 4, 5, 6], [7, 8, 9, 10, 11, 0, 0], [0, 0, 12, 13, 0, 0, 0]])
ATTENDED = (IDS > 0).long()
MASK = torch.tensor([[0, 1, 1, 0], [1, 1, 0, 0], [0, 0, 0, 0]])
VALUES = torch.arange(12.0).view(3, 4)


def column(samples, name):
    return [getattr(sample, name).tolist() for sample in samples]


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.numpy, torch.Tensor.tolist])
def test_verls_layout(form):
    samples = Sample.from_padded(
        *map(form, (IDS, ATTENDED, MASK)),
        old_logprobs=form(VALUES),
        rollout_logprobs=VALUES.bfloat16().requires_grad_(),
        ref_logprobs=None,
        advantages=form(VALUES[:, :1]),
        teacher_hidden=form(VALUES[..., None]),
        teacher_topk=TopK(ids=IDS[:, 3:, None], logprobs=-VALUES[..., None], temperature=2),
        teacher_prompt=[[1], [2, 3], [4]],
        group=np.array(["a", "b", "a"], dtype=object),
        weight_version=7,
        extra={"weight": form(VALUES), "score": form(VALUES[:, 0]), "source": ["x", "y", "z"]},
    )
    per_token = [[0, 1, 2, 3], [4, 5], [8]]
    assert column(samples, "prompt") == [[1, 2], [7, 8, 9], [12]]
    assert column(samples, "response") == [[3, 4, 5, 6], [10, 11], [13]]
    assert column(samples, "loss_mask") == [[0, 1, 1, 0], [1, 1], [0]]
    assert column(samples, "old_logprobs") == column(samples, "rollout_logprobs") == per_token
    assert column(samples, "advantages") == [sample.extra["score"] for sample in samples] == [0, 4, 8]
    assert [sample.extra["weight"].tolist() for sample in samples] == per_token
    one = samples[1]
    assert (one.teacher_hidden.tolist(), one.teacher_prompt.tolist(), one.ref_logprobs) == ([[4], [5]], [2, 3], None)
    assert (one.teacher_topk.ids.tolist(), one.teacher_topk.temperature) == ([[10], [11]], 2)
    assert (one.group, one.weight_version, one.extra["source"]) == ("b", 7, "y")
    padded = Sample.to_padded([sample.old_logprobs for sample in samples], form(ATTENDED), form(MASK), fill=-1)
    assert torch.equal(padded, VALUES.where(ATTENDED[:, 3:] > 0, -1))


@pytest.mark.parametrize("skipped", [0, 1])
def test_under_a_mask_over_the_prompts_too_a_response_starts_at_the_first_trained_token(skipped):
    mask, values = torch.nn.functional.pad(MASK, (3 - skipped, 0)), IDS[:, skipped:].float()
    samples = Sample.from_padded(IDS, ATTENDED, mask, returns=values)
    assert column(samples, "prompt") == [[1, 2, 3], [7, 8, 9], [12, 13]]
    assert column(samples, "response") == column(samples, "returns") == [[4, 5, 6], [10, 11], []]
    assert column(samples, "loss_mask") == [[1, 1, 0], [1, 1], []]
    assert torch.equal(Sample.to_padded([s.returns * s.loss_mask for s in samples], ATTENDED, mask), values * mask)


def test_routes_follow_their_tokens_and_only_unread_zeros_are_replaced():
    routes = torch.stack([IDS, IDS + 1], -1)[:, :, None].int()
    routes[0, 1] = routes[0, 5:] = routes[2] = 0
    samples = Sample.from_padded(IDS, ATTENDED, MASK, routed_experts=routes)
    assert [sample.routed_experts[:, 0].tolist() for sample in samples] == [
        [[0, 0], [2, 3], [3, 4], [4, 5], [0, 1]],
        [[7, 8], [8, 9], [9, 10], [10, 11]],
        [[0, 1]],
    ]
    padded = Sample.to_padded([sample.routed_experts for sample in samples], ATTENDED, MASK)
    assert padded.shape == routes.shape
    assert padded[1, :, 0, 0].tolist() == [7, 8, 9, 10, 0, 0, 0]


def test_padded_routes_hold_every_samples_experts_and_the_fill():
    routes = torch.stack([IDS, IDS + 1], -1)[:, :, None]
    for high in (1, 300):
        routes[1] += high
        results = [sample.routed_experts for sample in Sample.from_padded(IDS, ATTENDED, MASK, routed_experts=routes)]
        padded = Sample.to_padded(results, ATTENDED, MASK, fill=-1)
        assert padded[1, :, 0, 0].tolist() == [*routes[1, :4, 0, 0].tolist(), -1, -1, -1]


def test_an_empty_share_has_no_samples():
    assert Sample.from_padded(IDS[:0], ATTENDED[:0], MASK[:0], advantages=VALUES[:0], group=[]) == []
    assert Sample.to_padded([], ATTENDED[:0], MASK[:0]).shape == (0, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"old_log_probs": VALUES}, "takes no 'old_log_probs'. Pass it as old_logprobs"),
        ({"advantage": VALUES}, "Did you mean 'advantages'"),
        ({"loss_mask": MASK}, "The first three arguments"),
        ({"old_logprobs": IDS}, r"old_logprobs has shape \[3, 7\], but response_mask has \[3, 4\]"),
        ({"advantages": [1.0]}, "advantages needs one entry for each of the 3 rows"),
        ({"group": "abc"}, "group needs one entry for each of the 3 rows"),
        ({"extra": {"weight": IDS}}, r"extra\['weight'\] has shape \[3, 7\]"),
        ({"teacher_prompt": IDS}, "No mask says where teacher_prompt is padded"),
        ({"routed_experts": torch.zeros(3, 4, 1, 2)}, r"not \[3, 7, layers, top_k\]"),
        ({"input_ids": IDS[:, 1:]}, r"input_ids has shape \[3, 6\], but attention_mask has \[3, 7\]"),
        ({"input_ids": [[1], [2, 3], [4]]}, "input_ids must hold numbers"),
        ({"response_mask": MASK[:2]}, "must have the same rows"),
        ({"response_mask": MASK * 0.5}, r"response_mask\[0, 1\] is 0.5"),
        ({"response_mask": MASK * 0 + 1}, r"response_mask\[1, 2\] is 1 on a token that attention_mask calls padding"),
        ({"response_mask": ATTENDED}, "Row 0 has no prompt"),
    ],
)
def test_a_bad_batch_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        Sample.from_padded(**{"input_ids": IDS, "attention_mask": ATTENDED, "response_mask": MASK} | change)


def test_results_of_another_batch_are_refused():
    with pytest.raises(InputError, match="a list of 3 tensors"):
        Sample.to_padded([VALUES[0]], ATTENDED, MASK)
    with pytest.raises(InputError, match=r"results\[1\] has shape \[4\], but the masks call for \[2\]"):
        Sample.to_padded(list(VALUES), ATTENDED, MASK)


def test_the_manuals_program_trains_on_verls_shares(tiny):
    page = (Path(__file__).parents[1] / "docs/from-verl.md").read_text(encoding="utf-8")
    [program] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    path, (samples, batch) = tiny("moe"), verl_batch()

    def run():
        exec(program, scope := {})
        actor = scope["Actor"](config(path, parallel={"dp": 2, "ep": 2}))
        with actor.worker as worker:
            rows = [slice(3), slice(3, None)][worker.parallel_info.dp_rank]
            own = {name: values[rows] for name, values in batch.items()}
            own["old_log_probs"] = actor.compute_log_prob(own)
            return own["old_log_probs"], step_gradient(worker, lambda: actor.update_actor(own))[1]

    def objective(model):
        losses = [reference.clipped_surrogate(routed_distribution(model, sample), sample) for sample in samples]
        return reference.reduce(losses, samples, "token_mean")

    model, (logprobs, gradients) = reference.load(path), zip(*on_ranks(2, run), strict=True)
    for row, sample in zip(torch.cat(logprobs), samples, strict=True):
        wanted = reference.chosen(routed_distribution(model, sample), sample) * reference.mask_of(sample)
        torch.testing.assert_close(row, torch.nn.functional.pad(wanted, (0, len(row) - len(wanted))))
    reference.assert_close(gradients[0], reference.gradient_of(path, objective)[1])
