"""Options that change what a model computes, and no shape of its weights."""

from pathlib import Path

import pytest

from megatron_rl import InputError
from megatron_rl.bridges import read_family
from megatron_rl.checkpoint.settings import check_settings, model_settings
from tests.support import recent


def test_a_resumed_run_must_keep_the_number_of_keys_that_the_indexer_chooses(tmp_path):
    def settings(keys):
        config = recent.cases()["glm-dsa"].config()
        config.index_topk = keys
        config.save_pretrained(tmp_path)
        return model_settings(read_family(str(tmp_path)))

    check_settings(settings(12), settings(12), Path("saved"))
    with pytest.raises(InputError, match="was trained with index_topk=20"):
        check_settings(settings(20), settings(12), Path("saved"))
