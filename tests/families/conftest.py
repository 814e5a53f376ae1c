import functools

import pytest

from tests.support.recent import save_case


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """`saved("gpt-oss")` is the folder of that case's checkpoint."""
    return functools.cache(lambda name, seed=0: save_case(tmp_path_factory.mktemp(name), name, seed))
