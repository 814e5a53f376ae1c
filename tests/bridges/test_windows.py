"""Each family gives its layers the windows that transformers gives them."""

import json
from pathlib import Path

import pytest

from megatron_rl import InputError, MegatronWorker
from megatron_rl.bridges import read_family
from tests.support import recent, reference
from tests.support.models import save_model
from tests.support.workers import config

ON = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}


def saved_with(folder, name, changes, **options):
    """The changes go into config.json alone, which then has `layer_types` only if they do."""
    file = Path(save_model(folder, name, num_hidden_layers=4, **options), "config.json")
    given = json.loads(file.read_text())
    given.pop("layer_types", None)
    file.write_text(json.dumps(given | changes))
    return str(folder)


@pytest.mark.parametrize(
    ("name", "options", "changes", "windows"),
    [
        ("qwen3", {}, ON, [None, None, 5, 5]),
        ("qwen3", {}, ON | ALTERNATING, [5, None, 5, None]),
        ("qwen2", {}, ON | {"use_sliding_window": False}, [None] * 4),
        ("qwen2-moe", {}, ON, [5, None, None, None]),
        ("moe", {}, ON, [5] * 4),
        ("mixtral", {}, {"sliding_window": 5}, [5] * 4),
        ("llama", {"model_type": "mistral"}, {"sliding_window": 5} | ALTERNATING, [5, None, 5, None]),
    ],
    ids=["qwen3", "qwen3 by type", "qwen2 off", "qwen2-moe", "qwen3-moe", "mixtral", "ministral"],
)
def test_logprobs_match_transformers(tmp_path, name, options, changes, windows):
    path, samples = saved_with(tmp_path, name, changes, **options), recent.tree_samples()[-2:]
    assert [spec.attention.window for spec in read_family(path).layer_specs] == windows
    with MegatronWorker(config(path)) as worker:
        reference.assert_logprobs_close(
            worker.compute_logps(samples), reference.logprobs(reference.load(path), samples)
        )


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("qwen2-moe", ALTERNATING, "sliding_window=0"),
        ("mixtral", {"sliding_window": 5} | ALTERNATING, "layer_types="),
        ("granite", {"sliding_window": 5}, "sliding_window=5"),
    ],
)
def test_a_window_that_transformers_would_not_apply_is_refused(tmp_path, name, changes, named):
    with pytest.raises(InputError, match=named):
        read_family(saved_with(tmp_path, name, changes))


def test_true_on_policy_refuses_a_window(tmp_path):
    with pytest.raises(InputError, match="true_on_policy does not cover sliding_window=5"):
        MegatronWorker(config(saved_with(tmp_path, "qwen3", ON), true_on_policy=True))
