"""Take the path of large products on an AMD CPU with AVX-512, whatever the CPU and the size."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from megatron_rl.kernels import products

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")


@contextmanager
def everything_on_onednn():
    """Yield a spy on oneDNN's operator, which must be called."""
    operator = torch.ops.mkldnn._linear_pointwise
    with (
        mock.patch.multiple(products, ONEDNN=True, LEAST_WORK=1, BLOCK=13),
        mock.patch.object(torch.ops.mkldnn, "_linear_pointwise", mock.Mock(side_effect=operator)) as spy,
    ):
        yield spy
    assert spy.called
