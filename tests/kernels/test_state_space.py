"""The torch form of Mamba-2's recurrence."""

import pytest
import torch

from megatron_rl.kernels.sets import CPU_KERNELS
from tests.support.state_space import state_space_error


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_the_chunked_form_follows_the_definition(groups):
    assert state_space_error(CPU_KERNELS, torch.float32, "cpu", groups=groups) < 1e-6
