"""A run finds out that it could not update its running servers before it loads a model."""

import pytest

from megatron_rl import RolloutError
from tests.support.runs import make_run_folder, train_here
from tests.support.servers import KEYS, client

pytestmark = pytest.mark.sglang


@pytest.mark.parametrize(
    ("key", "message"), [("wrong-secret", "401.*Check the engine's admin_api_key"), (KEYS["admin_api_key"], "Loading")]
)
def test_the_admin_key_is_tried_first_and_changes_nothing(restored, tmp_path, monkeypatch, key, message):
    def load(config):
        raise RolloutError("Loading would begin now.")

    url = restored("llama3-tied").url
    monkeypatch.chdir(make_run_folder(tmp_path))
    monkeypatch.setenv("SGLANG_API_KEY", KEYS["api_key"])
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", key)
    monkeypatch.setattr("megatron_rl.trainer.learner.WorkerGroup", load)
    with pytest.raises(RolloutError, match=message):
        train_here(f"rollout.sglang={{urls: ['{url}']}}")
    assert client(url).weight_version() == "default"
