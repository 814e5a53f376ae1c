"""The probe finds a form of batching that is right, or refuses the model."""

from unittest import mock

import pytest
import torch
from transformers import Gemma4TextConfig
from transformers.models.llama import modeling_llama

from megatron_rl import InputError, MegatronWorker, Sample, WorkerConfig
from megatron_rl.backend.fsdp import attention
from megatron_rl.backend.fsdp.packed import Packed
from megatron_rl.backend.fsdp.probe import _TOLERANCES, probe
from megatron_rl.bridges import read_family
from megatron_rl.bridges.auto_family import AutoFamily
from megatron_rl.device import select_device
from megatron_rl.losses import GRPOLoss
from tests.support import architectures
from tests.support.routes import with_random_routes
from tests.support.workers import config, sharded, train_once

SAMPLES = architectures.forked_samples()
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}


def probed(path, budget=64):
    return probe(read_family(path, backend="fsdp"), select_device("cpu"), budget)


def test_a_recurrent_layer_that_is_not_recognized_runs_in_rows(architecture, monkeypatch):
    """Packed in one row, its state would pass from sample to sample."""
    path = architecture("qwen3_5_text")
    monkeypatch.setattr(Packed, "_mix", lambda self, forward, *args, **kwargs: forward(*args, **kwargs))
    with pytest.warns(UserWarning, match="Qwen3_5ForCausalLM cannot be packed: the log-probs differ"):
        _, gradient = train_once(sharded(path, 1), SAMPLES, GRPOLoss())
    architectures.assert_whole_close(gradient, architectures.gradient(architectures.load(path), SAMPLES))


def test_a_fault_that_shows_only_late_in_a_pack_is_found(architecture):
    """Llama 4 scales its queries by their place in the row, and not by their position."""
    path = architecture("llama4_text", floor_scale=256)
    assert [probed(path, budget)[0].form for budget in (64, 256)] == ["packed", "rows"]


def test_a_fault_in_a_late_layer_is_found(architecture, monkeypatch):
    path, build, forward = (
        architecture("llama", num_hidden_layers=9),
        *map(vars(modeling_llama.LlamaDecoderLayer).get, ("__init__", "forward")),
    )

    def with_kind(self, config, index):
        build(self, config, index)
        self.looks_back = index == 7

    def looking_back(self, hidden, *args, **kwargs):
        earlier = torch.nn.functional.pad(hidden, (0, 0, 1, -1)) * self.looks_back
        return forward(self, hidden + 0.1 * earlier, *args, **kwargs)

    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "__init__", with_kind)
    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", looking_back)
    assert probed(path)[0].form == "rows"


@pytest.mark.filterwarnings("error:.*cannot be packed")
def test_layers_that_share_keys_are_packed(tmp_path):
    """The small Gemma 4 models have them."""
    kinds = ["sliding_attention", "full_attention"] * 2
    path = architectures.save_architecture(tmp_path, "gemma4_text", layer_types=kinds, num_kv_shared_layers=2)
    _, gradient = train_once(sharded(path, 1, model={"recompute": "full"}), SAMPLES, GRPOLoss())
    architectures.assert_whole_close(gradient, architectures.gradient(architectures.load(path), SAMPLES))


def test_rounding_in_a_deep_gemma_4_stays_far_below_the_tolerance(monkeypatch):
    """It has the layers and heads of E4B. Its full width, and a GPU's order of sums, need the margin."""
    sizes = {"hidden_size": 128, "intermediate_size": 32, "vocab_size": 64, "hidden_size_per_layer_input": 0}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 256}
    deep = Gemma4TextConfig(num_hidden_layers=42, num_kv_shared_layers=18, **sizes, **heads)
    monkeypatch.setitem(_TOLERANCES, "cpu", _TOLERANCES["cpu"] / 10)
    assert probe(AutoFamily(deep), select_device("cpu"), 8)[0].form == "packed"


def test_a_model_whose_results_depend_on_the_longest_sample_is_refused(tmp_path):
    path = architectures.save_architecture(
        tmp_path, "phi3", rope_parameters=LONGROPE, original_max_position_embeddings=48
    )
    assert probed(path, 48)[0].form == "packed"
    with pytest.raises(InputError, match=r"No way of batching gives Phi3ForCausalLM .* packing.max_tokens below 64"):
        MegatronWorker(sharded(path, 1))


def test_running_out_of_memory_is_no_reason_to_try_another_form(architecture, monkeypatch):
    monkeypatch.setattr(Packed, "hidden", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(InputError, match="more than the GPU's memory"):
        probed(architecture("mistral"))


def test_a_model_that_is_not_causal_is_refused(architecture):
    with pytest.raises(InputError, match="No way of batching gives BertLMHeadModel"):
        probed(architecture("bert"))


def test_a_models_own_attention_runs_in_blocks_and_keeps_no_scores(architecture, monkeypatch):
    """Gemma 2 caps its attention scores, which no kernel of ours does."""
    path, saved = architecture("gemma2"), []
    monkeypatch.setattr(attention, "_BLOCK", 5)
    with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one.shape) or one, lambda one: one):
        _, gradient = train_once(sharded(path, 1), SAMPLES, GRPOLoss())
    architectures.assert_whole_close(gradient, architectures.gradient(architectures.load(path), SAMPLES))
    assert saved
    assert not [shape for shape in saved if shape[:3] == (1, 4, 5)]


@pytest.mark.filterwarnings("ignore:.*cannot be packed")
@pytest.mark.parametrize("name", ["bloom", "lfm2"])
def test_padded_rows_stay_within_the_token_budget(architecture, name):
    path, shapes = architecture(name), []
    samples = [
        Sample(prompt=[5] * 20, response=[7 + at] * length, advantages=1.0) for at, length in enumerate([40, *[2] * 8])
    ]
    with MegatronWorker(sharded(path, 1)) as worker:
        model = worker.model_chunks[0].hf
        watched = model.get_input_embeddings() if name == "bloom" else model.model.layers[0].conv.in_proj
        watched.register_forward_pre_hook(lambda module, inputs: shapes.append(inputs[0].shape[:2]))
        worker.forward_backward(samples, GRPOLoss())
    assert max(rows for rows, _ in shapes) > 1
    assert max(rows * width for rows, width in shapes) <= 64


@pytest.mark.parametrize(
    ("sections", "named"),
    [
        *(({"parallel": {axis: 2}}, f"parallel.{axis}=2") for axis in ("tp", "pp", "cp", "ep")),
        ({"model": {"path": "m", "fp8": "blockwise"}}, "model.fp8='blockwise'"),
        ({"moe": {"aux_loss_coef": 0.1}}, "moe.aux_loss_coef=0.1"),
        ({"optimizer": {"overlap": True}}, "optimizer.overlap=True"),
    ],
)
def test_megatrons_options_are_refused_by_name(sections, named):
    with pytest.raises(ValueError, match=f"backend='fsdp' does not support {named}"):
        WorkerConfig(**{"model": {"path": "m"}, "backend": "fsdp"} | sections)


def test_routes_and_samples_beyond_the_last_position_are_refused(architecture):
    with MegatronWorker(sharded(architecture("gpt2", n_positions=40), 1)) as worker:
        with pytest.raises(InputError, match=r"samples\[0\] has 41 tokens, but the model has only 40 positions"):
            worker.compute_logps([Sample(prompt=[1] * 40, response=[2])])
        with pytest.raises(InputError, match="backend='fsdp' does not support routing replay"):
            worker.compute_logps(SAMPLES, return_routes=True)
        with pytest.raises(InputError, match="backend='fsdp' does not support routing replay"):
            worker.compute_logps(with_random_routes(SAMPLES))
        assert len(worker.compute_logps(SAMPLES)) == len(SAMPLES)


def test_megatron_names_the_way_out(architecture, tiny):
    for path in (architecture("gpt2"), tiny("llama", attention_bias=True)):
        with pytest.raises(InputError, match="backend: fsdp"):
            MegatronWorker(config(path))
