"""The convolution and the delta rule over a prefix tree: their outputs and all their gradients."""

import pytest
import torch

from megatron_rl.device import Device
from megatron_rl.kernels.lineage import Lineage
from megatron_rl.kernels.sets import CPU_KERNELS
from tests.support.recurrences import convolution_error, delta_rule_error, forked_pack

packs = pytest.mark.parametrize(("share", "cp"), [(True, 1), (True, 3), (False, 2)])


@packs
@pytest.mark.parametrize(("taps", "has_bias"), [(4, True), (4, False), (2, False), (1, True)])
def test_the_convolution_matches_conv1d_on_each_sample(share, cp, taps, has_bias):
    assert convolution_error(CPU_KERNELS, forked_pack(share, cp), taps=taps, has_bias=has_bias) < 1e-6


@packs
def test_the_delta_rule_matches_its_recurrence_on_each_sample(share, cp):
    assert delta_rule_error(CPU_KERNELS, forked_pack(share, cp)) < 1e-6


def test_a_level_of_the_tree_is_one_call_and_the_last_has_all_the_leaves():
    levels = Lineage(forked_pack(), Device(torch.device("cpu"))).levels
    assert [sorted(level.host_edges.diff().tolist()) for level in levels] == [[70], [1], [1], [1, 1, 2, 2, 2, 8, 67]]
