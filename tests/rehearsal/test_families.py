"""The CUDA branch of each family that `tests/families` covers."""

import pytest

from benchmarks.gpu_check.__main__ import MODEL
from benchmarks.gpu_check.families import family_errors
from tests.support import recent
from tests.support.pretend_gpu.launch import on_pretend_gpus

RUNS = [
    ("bfloat16", {}),
    pytest.param("bfloat16", {"tp": 2, "cp": 2, "ep": 2}, marks=pytest.mark.large),
    pytest.param("float32", {}, marks=pytest.mark.large),
]


@pytest.mark.parametrize(("dtype", "layout"), RUNS, ids=["bf16", "bf16-tp2-cp2-ep2", "fp32"])
@pytest.mark.parametrize("name", recent.cases())
def test_gradients_match_transformers(tmp_path, name, dtype, layout):
    """Where rounding changes which keys are chosen, transformers' own bf16 sets the limit."""
    path = recent.save_case(tmp_path, name)
    parallel = recent.fitted(path, **layout)
    ours, theirs = on_pretend_gpus(
        4 if layout else 1, lambda gpu: family_errors(name, path, "cuda", dtype, parallel=parallel)
    )[0]
    print(f"{name} {dtype}: {ours:.1e}, and {theirs:.1e} in transformers")
    assert ours <= max(MODEL[dtype], 1.5 * theirs)
