import pickle

import numpy as np
import pytest
import torch

from megatron_rl import InputError, Sample, TopK


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor])
def test_lists_arrays_and_tensors_become_one_form(form):
    sample = Sample(prompt=form([1, 2]), response=form([3, 0]), loss_mask=form([True, False]), advantages=form([1, 2]))
    assert (sample.prompt.dtype, sample.advantages.dtype) == (torch.int64, torch.float32)
    assert (sample.response.tolist(), sample.trained.tolist()) == ([3, 0], [True, False])


def test_a_sample_owns_its_data_and_replace_leaves_it_alone():
    advantages = torch.ones(2, requires_grad=True)
    sample = Sample(prompt=[1], response=[2, 3], advantages=advantages)
    advantages.data.zero_()
    assert sample.replace(advantages=5).advantages.tolist() == 5
    assert sample.advantages.tolist() == [1, 1]
    assert not sample.advantages.requires_grad


def test_replace_shares_what_it_does_not_change_and_copies_what_is_new(monkeypatch):
    sample = Sample(
        prompt=[1],
        response=[2],
        routed_experts=[[[0, 1]]],
        teacher_hidden=torch.ones(1, 4),
        teacher_topk=TopK(ids=[[1]], logprobs=[[-1.0]]),
        extra={"weight": [0.5]},
    )
    monkeypatch.setattr(torch.Tensor, "aminmax", None)  # the routes are not scanned again
    mine = torch.ones(1)
    plain = sample.replace(advantages=mine)
    wider = sample.replace(routed_experts=sample.routed_experts, extra={**sample.extra, "mine": mine})
    mine.zero_()
    for changed in (plain, wider):
        for name in ("prompt", "response", "routed_experts", "teacher_hidden", "teacher_topk"):
            assert getattr(changed, name) is getattr(sample, name)
        assert changed.extra["weight"] is sample.extra["weight"]
        assert changed.extra is not sample.extra
    assert (plain.advantages.tolist(), wider.extra["mine"].tolist()) == ([1], [1])
    assert sample.replace(extra=None, teacher_hidden=None).extra == {}
    with pytest.raises(TypeError, match="advantage"):
        sample.replace(advantage=None)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickling_keeps_every_field(protocol):
    extra = {"weights": [0.5, 2], "note": ["a", "b"], "count": 3}
    sample = Sample(prompt=[1], response=[2, 3], advantages=0.5, group=("a", 1), weight_version=4, extra=extra)
    odd = Sample(
        prompt=[1], response=[], routed_experts=np.zeros((0, 2, 2), int), teacher_hidden=torch.ones(0, 2).half()
    )
    copy, other = pickle.loads(pickle.dumps((sample, odd), protocol))
    assert (other.routed_experts.shape, other.teacher_hidden.dtype) == ((0, 2, 2), torch.float16)
    assert (copy.response.tolist(), copy.advantages.tolist(), copy.group, copy.weight_version) == (
        [2, 3],
        0.5,
        ("a", 1),
        4,
    )
    assert (copy.extra["weights"].tolist(), copy.extra["note"], copy.extra["count"]) == ([0.5, 2], ["a", "b"], 3)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.uint32])
def test_routes_are_copied_when_a_sample_is_built_but_not_when_it_is_unpickled(dtype):
    routes, buffers = np.array([[[0, 1]]], dtype), []
    sample = Sample(prompt=[1], response=np.array([2])[::-1], routed_experts=routes)
    routes[:] = 9
    stream = pickle.dumps(sample, protocol=5, buffer_callback=buffers.append)
    copy = pickle.loads(stream, buffers=[buffer.raw().toreadonly() for buffer in buffers])  # as Ray does
    assert (copy.routed_experts.tolist(), copy.routed_experts.dtype) == ([[[0, 1]]], torch.uint8)
    assert copy.routed_experts.data_ptr() == sample.routed_experts.data_ptr()


@pytest.mark.parametrize("prompt", [[1.5], "text", [[1], [2, 3]], None])
def test_token_ids_must_be_integers(prompt):
    with pytest.raises(InputError, match=r"Sample\.prompt"):
        Sample(prompt=prompt, response=[1])
