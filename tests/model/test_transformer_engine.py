"""As much of the Transformer Engine path as can be checked without it: its choice, its names and its ring layout."""

import dataclasses

import pytest
import torch

from megatron_rl import InputError, MegatronWorker, WorkerConfig
from megatron_rl.losses import GRPOLoss
from megatron_rl.model.options import LayerOptions, choose_layers, megatron_options
from megatron_rl.packing.pack import build_pack
from tests.support import reference
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import config, step_gradient

UNSHARED = {"parallel": {"cp": 2}, "packing": {"share_prefixes": False}}
ASKED = {"model": {"path": "m", "layers": "transformer_engine"}}


@pytest.mark.parametrize(
    ("device", "sections", "fused", "ring"),
    [
        ("cuda", {}, False, False),
        ("cuda", UNSHARED, False, False),
        ("cuda", {"model": {"path": "m", "fp8": "blockwise"}}, True, False),
        ("cuda", ASKED | {"parallel": {"cp": 2}}, True, False),
        ("cuda", ASKED | UNSHARED, True, True),
        ("cuda", UNSHARED | {"model": ASKED["model"] | {"dtype": "float32"}}, True, False),
        ("cuda", {"lora": {"r": 2}}, False, False),
        ("cpu", UNSHARED, False, False),
    ],
)
def test_when_it_is_chosen(monkeypatch, device, sections, fused, ring):
    monkeypatch.setattr("megatron_rl.model.options.find_spec", lambda name: object())
    layer_options = choose_layers(WorkerConfig(**{"model": {"path": "m"}, **sections}), device)
    assert (layer_options.transformer_engine, layer_options.ring) == (fused, ring)


def test_its_fusions_are_on_and_it_never_takes_a_micro_batch_for_the_first(tiny):
    """With accumulation fused, it overwrites the gradient in a first micro-batch, of which a step may have several."""
    from megatron_rl.bridges.registry import read_family

    layer_options = LayerOptions(transformer_engine=True, ring=False, grouped_experts=True)
    options = megatron_options(WorkerConfig(**ASKED), read_family(tiny("moe")), layer_options)
    fusions = "gradient_accumulation_fusion", "moe_permute_fusion", "bias_activation_fusion", "moe_grouped_gemm"
    assert all(options[name] for name in (*fusions, "disable_parameter_transpose_cache"))
    gathering = WorkerConfig(**ASKED, moe={"dispatcher": "allgather"})
    assert not megatron_options(gathering, read_family(tiny("moe")), layer_options)["moe_permute_fusion"]


@pytest.mark.parametrize("model", [{"layers": "transformer_engine"}, {"fp8": "blockwise", "dtype": "bfloat16"}])
def test_asking_for_it_where_it_cannot_run_is_an_error(tiny, model):
    with pytest.raises(InputError, match="needs Transformer Engine's layers, but the device is not CUDA"):
        MegatronWorker(config(tiny("moe"), model=model))


@pytest.mark.parametrize(
    ("name", "expert", "stored"),
    [
        ("self_attention.linear_qkv.layer_norm_weight", None, ["input_layernorm"]),
        ("mlp.linear_fc1.layer_norm_weight", None, ["post_attention_layernorm"]),
        ("mlp.experts.linear_fc1.weight12", 12, ["mlp.experts.12.gate_proj", "mlp.experts.12.up_proj"]),
        ("mlp.experts.linear_fc2.weight0", 0, ["mlp.experts.0.down_proj"]),
    ],
)
def test_its_parameter_names_lead_to_the_same_checkpoint_tensors(tiny, name, expert, stored):
    from megatron_rl.bridges.registry import read_family
    from megatron_rl.bridges.rule_table import RuleTable

    rule, _, _, found = RuleTable(read_family(tiny("moe-mixed"))).of_parameter(name, 3)
    names = rule.tensors(3, found)
    assert (found, names) == (expert, [f"model.layers.3.{part}.weight" for part in stored])


@pytest.mark.parametrize(("cp", "multiple"), [(2, 1), (2, 4), (3, 2), (4, 128)])
def test_a_ring_pack_gives_rank_r_pieces_r_and_its_mirror_of_every_sequence(cp, multiple):
    for samples in ([sample for sample in make_samples() if sample.trained.any()], []):
        for rank in range(cp):
            pack = build_pack(samples, share=False, cp=cp, cp_rank=rank, multiple=multiple, ring=True)
            sequences = torch.arange(int(pack.edges[-1])).split(pack.edges.diff().tolist())
            wanted = [places.view(2 * cp, -1)[[rank, 2 * cp - 1 - rank]].flatten() for places in sequences]
            assert pack.places.tolist() == torch.cat(wanted).tolist()
            assert len(pack.tokens) % multiple == 0


def test_the_padding_of_a_ring_pack_leaves_the_gradient_alone(tiny):
    """With our own attention in the ring's place."""
    options, samples = config(tiny("moe"), parallel={"tp": 2, "cp": 2, "ep": 2}), make_samples()

    def run():
        with MegatronWorker(options) as worker:
            model = worker._training.models.policy._model
            model.layer_options = dataclasses.replace(model.layer_options, ring=True)
            return step_gradient(worker, lambda: worker.train_step(samples, GRPOLoss()))[1]

    reference.assert_close(on_ranks(4, run)[0], reference.gradient(tiny("moe"), samples)[1])
