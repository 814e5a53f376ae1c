"""The indexer: which keys it chooses in each layout, that it stays as it is, and where a pipeline may be cut."""

import functools
import json
import shutil
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as modeling

from megatron_rl import InputError, MegatronWorker
from megatron_rl.bridges import read_family
from megatron_rl.bridges.layout import check_layout, chunk_layers
from megatron_rl.config import ParallelConfig
from megatron_rl.losses import GRPOLoss
from tests.support import recent, reference
from tests.support.ranks import on_ranks
from tests.support.workers import config, train_once, weights

SAMPLES = recent.tree_samples()[5:]
LARGE = [pytest.mark.slow, pytest.mark.large]
LAYOUTS = [
    pytest.param({"tp": 2, "pp": 2, "vpp": 2}, True, id="tp2-pp2-vpp2"),
    pytest.param({}, False, id="single-unshared", marks=LARGE),
    pytest.param({"tp": 2, "cp": 2}, True, id="tp2-cp2", marks=LARGE),
    pytest.param({"cp": 3}, False, id="cp3-unshared", marks=LARGE),
    pytest.param({"tp": 4}, True, id="tp4", marks=LARGE),
]


def only_two_heads_count(model):
    """Then about a quarter of the scores are exactly 0."""
    for name, parameter in model.named_parameters():
        if name.endswith("weights_proj.weight"):
            parameter[2:] = 0


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """A checkpoint with many ties, and the gradient and the choices of transformers when it sorts stably."""
    case = recent.cases()["glm-dsa"]._replace(adjust=only_two_heads_count)
    with mock.patch.object(recent, "cases", return_value={"glm-dsa": case}):
        path = recent.save_case(tmp_path_factory.mktemp("tied"), "glm-dsa")
    choices, ties, select = {}, [], modeling.select_topk_indices

    def stable(scores, budget):
        edge = scores[0, budget:].sort(descending=True).values[:, budget - 1 : budget + 1]
        ties.append(int((edge[:, :1] == edge[:, 1:]).sum()))
        return select(scores, budget, deterministic=True)

    def keep(layer, tokens, module, inputs, output):
        for position, chosen in enumerate(output[2][0].tolist()):
            choices[layer, *tokens[: position + 1]] = sorted(set(chosen) - {-1})

    with mock.patch.object(modeling, "select_topk_indices", stable), torch.no_grad():
        model = recent.load("glm-dsa", path)
        for sample in SAMPLES:
            tokens = [*sample.prompt.tolist(), *sample.response.tolist()]
            layers = enumerate(layer.self_attn for layer in model.model.layers)
            hooks = [one.register_forward_hook(functools.partial(keep, at, tokens)) for at, one in layers]
            model(torch.tensor([tokens]))
            for hook in hooks:
                hook.remove()
        with torch.enable_grad():
            gradient = recent.gradient("glm-dsa", path, SAMPLES, torch.float64)
    assert sum(ties) > 100
    return path, gradient, choices


def train_and_watch(options):
    """Return the gradient, each choice that a layer used by its layer and tokens, and how often an indexer ran."""
    from megatron_rl.model import model
    from megatron_rl.model.attention import sparse

    members, used, build, choose = {}, [], model.build_pack, sparse.SparseAttention._chosen_keys

    def build_pack(samples, **options):
        members[id(pack := build(samples, **options))] = samples
        return pack

    def chosen_keys(layer, *arguments):
        chosen, pack = choose(layer, *arguments), arguments[-1].pack
        rows = dict(zip(pack.places.tolist(), chosen.tolist(), strict=True))
        for sample, history in zip(members[id(pack)], pack.uncut(torch.arange(len(pack.key_order))), strict=True):
            tokens, places = [*sample.prompt.tolist(), *sample.response.tolist()], history.tolist()
            for position, place in enumerate(places):
                if place in rows:
                    positions = [places.index(key) for key in rows[place] if key >= 0]
                    used.append(((layer.index, *tokens[: position + 1]), positions))
        return chosen

    def numbered(layer, config, layer_number, start=sparse.SparseAttention.__init__, **options):
        start(layer, config, layer_number, **options)
        layer.index = layer_number - 1

    with (
        mock.patch.object(model, "build_pack", build_pack),
        mock.patch.multiple(sparse.SparseAttention, __init__=numbered, _chosen_keys=chosen_keys),
        mock.patch.object(sparse, "choose_keys", wraps=sparse.choose_keys) as indexer,
    ):
        return train_once(options, SAMPLES, GRPOLoss())[1], used, indexer.call_count / len(members)


@pytest.mark.parametrize(("parallel", "share"), LAYOUTS)
def test_every_layout_and_recomputation_choose_the_same_keys_among_ties(tied, parallel, share):
    path, gradient, choices = tied
    packing = {"max_tokens": 128, "share_prefixes": share}
    options = config(path, parallel=parallel, packing=packing, model={"recompute": "full"})
    results = on_ranks(options.parallel.world_size, lambda: train_and_watch(options))
    used = [one for _, of_rank, _ in results for one in of_rank]
    assert [query for query, positions in used if positions != choices[query]] == []
    assert len(dict(used)) > 0.9 * len(choices)  # a sample's last token is never a query
    assert {runs for *_, runs in results} == {4 / options.parallel.pp}
    assert recent.worst_error(results[0][0], gradient)[0] < reference.TOLERANCE


@pytest.mark.parametrize("overlap", [False, pytest.param(True, marks=LARGE)])
def test_the_indexer_takes_no_step_no_decay_and_no_optimizer_state(tied, overlap):
    options = config(tied[0], optimizer={"lr": 0.01, "weight_decay": 0.5, "overlap": overlap})
    with MegatronWorker(options) as worker:
        before = weights(worker)
        worker.train_step(SAMPLES[:3], GRPOLoss())
        same = {name for name, after in weights(worker).items() if torch.equal(after, before[name])}
        masters = sum(len(shard.master) for shard in worker._training.models.policy._optimizer.shards())
    frozen = {name for name in before if ".indexer." in name or name.endswith("e_score_correction_bias")}
    assert {name for name in same if "norm" not in name or ".indexer." in name} == frozen
    assert masters == sum(tensor.numel() for name, tensor in before.items() if name not in frozen)


def test_an_fp32_norm_in_a_bf16_checkpoint_comes_back_unrounded(tied, tmp_path):
    shutil.copytree(tied[0], tmp_path / "mixed")
    wide = ".indexer.k_norm.", "e_score_correction_bias"
    tensors = recent.stored(tied[0])
    tensors |= {name: one.bfloat16() for name, one in tensors.items() if not any(part in name for part in wide)}
    save_file(tensors, tmp_path / "mixed/model.safetensors", {"format": "pt"})
    with MegatronWorker(config(tmp_path / "mixed", model={"dtype": "bfloat16"})) as worker:
        worker.save_hf(tmp_path / "again")
    torch.testing.assert_close(recent.stored(tmp_path / "again"), tensors, rtol=0, atol=0)


def family_of(folder, model_type, **options):
    transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
    given = json.loads((folder / "config.json").read_text())
    given.pop("indexer_types", None)
    (folder / "config.json").write_text(json.dumps(given | options))
    return read_family(str(folder))


def test_every_pipeline_chunk_starts_at_a_layer_with_an_indexer(tmp_path):
    family = family_of(tmp_path, "glm_moe_dsa", index_topk_freq=4, index_skip_topk_offset=3)
    own = [index for index, kind in enumerate(family.hf.indexer_types) if kind == "full"]
    assert own == [0, 1, 2, *range(6, 78, 4)]
    for chunks in range(1, len(own) + 1):
        counts = chunk_layers(family, chunks)
        assert (len(counts), sum(counts)) == (chunks, 78)
        assert max(counts) < 78 / chunks + 4
        assert {sum(counts[:chunk]) for chunk in range(chunks)} <= set(own)
    assert chunk_layers(family, 4) == [18, 20, 20, 20]
    with pytest.raises(InputError, match="vpp=2 is more than the model's 21 layers with an indexer"):
        check_layout(ParallelConfig(pp=11, vpp=2), family)


@pytest.mark.parametrize(
    ("model_type", "option", "value"),
    [
        ("glm_moe_dsa", "indexer_types", ["shared"] + ["full"] * 77),
        ("glm_moe_dsa", "indexer_types", ["full"] * 77),
        ("glm_moe_dsa", "indexer_rope_interleave", False),
        ("glm_moe_dsa", "rope_interleave", False),
        ("deepseek_v32", "indexer_rope_interleave", True),
        ("deepseek_v32", "index_topk_freq", 4),
    ],
)
def test_an_option_that_transformers_cannot_follow_is_refused(tmp_path, model_type, option, value):
    with pytest.raises(InputError, match=f" {option}=.* is not supported"):
        family_of(tmp_path, model_type, **{option: value})


def test_lora_refuses_the_indexer_by_name(tied):
    with pytest.raises(InputError, match=r"has 'wq_b', .* indexers"):
        MegatronWorker(config(tied[0], lora={"r": 2, "target_modules": ["q_b_proj", "wq_b"]}))
