"""The CUDA branch of each family that `tests/families` covers."""

import pytest

from benchmarks.gpu_check.__main__ import MODEL
from benchmarks.gpu_check.families import family_errors, main_cases, precision
from tests.support import recent
from tests.support.pretend_gpu.launch import on_pretend_gpus

FURTHER = [name for name in recent.cases() if name not in main_cases()]


def check(folder, name, **layout):
    """A model that magnifies bf16's rounding may be 1.5 times as far off as transformers' own bf16."""
    path, dtype = recent.save_case(folder, name), precision(name)
    parallel = recent.fitted(path, **layout)

    def run(gpu):
        return family_errors(name, path, "cuda", dtype, parallel=parallel)

    ours, theirs = on_pretend_gpus(4 if layout else 1, run)[0]
    print(f"{name} {dtype}: {ours:.1e}, and {theirs:.1e} in transformers")
    assert theirs < 0.3, "the tiny model magnifies rounding, so it would prove little"
    assert ours <= max(MODEL[dtype], 1.5 * theirs)


@pytest.mark.parametrize("name", main_cases())
def test_a_main_case_matches_transformers(tmp_path, name):
    check(tmp_path, name)


@pytest.mark.parametrize("name", FURTHER)
def test_a_further_case_matches_transformers(tmp_path, name):
    check(tmp_path, name)


@pytest.mark.large
@pytest.mark.parametrize("name", main_cases())
def test_four_ranks_match_transformers(tmp_path, name):
    check(tmp_path, name, tp=2, cp=2, ep=2)


@pytest.mark.large
@pytest.mark.parametrize("name", [name for name in recent.cases() if precision(name) != "float32"])
def test_fp32_gradients_match_transformers(tmp_path, name):
    path = recent.save_case(tmp_path, name)
    assert on_pretend_gpus(1, lambda gpu: family_errors(name, path, "cuda", "float32"))[0][0] <= MODEL["float32"]
