import json
import shutil

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

from megatron_rl import InputError, MegatronWorker
from megatron_rl.losses import GRPOLoss
from megatron_rl.weights.export import plan_buckets
from tests.support import reference
from tests.support.exports import write_alone
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import config, weights


def test_buckets_are_bounded_and_a_large_tensor_goes_alone():
    assert plan_buckets({"a": 60, "b": 30, "c": 30, "d": 250, "e": 1}, 100) == [["a", "b"], ["c"], ["d"], ["e"]]


def test_the_two_down_projections_of_mla_share_a_bucket_however_small(tiny):
    with MegatronWorker(config(tiny("deepseek"))) as worker:
        buckets = [set(bucket) for bucket in worker.export_weights(bucket_bytes=1)]
    for layer in range(4):
        pair = {f"model.layers.{layer}.self_attn.{name}.weight" for name in ("q_a_proj", "kv_a_proj_with_mqa")}
        assert pair in buckets


def test_small_buckets_carry_each_name_once_and_any_rank_may_stop_early(tiny):
    options = config(tiny("moe-tied"), parallel={"tp": 2, "pp": 2, "ep": 2})

    def run():
        with MegatronWorker(options) as worker:
            buckets = []
            for bucket in worker.export_weights(bucket_bytes=20_000):
                buckets.append(bucket)
                if len(buckets) == dist.get_rank():
                    break
            return buckets, len(worker.compute_logps(make_samples()))

    results = on_ranks(4, run)
    buckets, stored = results[0][0], load_file(f"{tiny('moe-tied')}/model.safetensors")
    assert [(len(theirs), scored) for theirs, scored in results[1:]] == [(1, 11), (2, 11), (3, 11)]
    assert all(0 < sum(tensor.untyped_storage().nbytes() for tensor in bucket.values()) <= 20_000 for bucket in buckets)
    assert sum(map(len, buckets)) == len(stored)
    torch.testing.assert_close({name: t for bucket in buckets for name, t in bucket.items()}, stored, rtol=0, atol=0)


def test_a_step_in_the_middle_of_an_export_is_refused(tiny):
    with MegatronWorker(config(tiny("llama"))) as worker:
        stream = worker.export_weights(bucket_bytes=1)
        next(stream)
        worker.train_step(make_samples(), GRPOLoss())
        with pytest.raises(InputError, match="mix two versions"):
            next(stream)


def test_save_hf_keeps_the_dtype_and_the_tokenizer_files(tiny, tmp_path):
    source = shutil.copytree(tiny("moe"), tmp_path / "source")
    (source / "tokenizer.json").write_text("{}")
    (source / "chat_template.jinja").write_text("hello")
    with MegatronWorker(config(source, model={"dtype": "bfloat16"}, optimizer={"lr": 0.01})) as worker:
        worker.train_step(make_samples(), GRPOLoss())
        worker.save_hf(tmp_path / "out")
        with pytest.raises(InputError, match="holds the starting weights"):
            worker.save_hf(source)
        exported = weights(worker)
    assert {file.name for file in (tmp_path / "out").glob("[!.]*")} == {file.name for file in source.iterdir()}
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(reference.as_checkpoint(loaded), exported, rtol=0, atol=0)


def test_shards_replace_an_earlier_save_and_load_again(tiny, tmp_path):
    folder, source = shutil.copytree(tiny("llama", seed=1), tmp_path / "out"), tmp_path / "source"
    stored = load_file(shutil.copytree(tiny("llama"), source) / "model.safetensors")
    write_alone(folder, [stored], source=source, changes={"dtype": "float32"}, shard_bytes=50_000)
    assert len(set(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values())) > 2
    torch.testing.assert_close(reference.as_checkpoint(reference.load(folder)), stored, rtol=0, atol=0)
    with MegatronWorker(config(folder)) as worker:
        torch.testing.assert_close(weights(worker), stored, rtol=0, atol=0)


def test_a_save_that_fails_leaves_the_earlier_one(tiny, tmp_path):
    def buckets():
        yield {"a": torch.ones(9), "b": torch.ones(9)}
        raise OSError("No space left on device")

    folder = shutil.copytree(tiny("llama"), tmp_path / "out")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    with pytest.raises(InputError, match="No space"):
        write_alone(folder, buckets(), source=folder, changes={"dtype": "float32"}, shard_bytes=1)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_save_that_fails_on_rank_0_strands_nobody(tiny, tmp_path):
    (tmp_path / "file").touch()
    options = config(tiny("llama"), parallel={"tp": 2})

    def run():
        with MegatronWorker(options) as worker:
            with pytest.raises(InputError, match=r"rank 0: .*could not be written.*Not a directory"):
                worker.save_hf(tmp_path / "file" / "out")
            worker.save_hf(tmp_path / "out")
            return (tmp_path / "out" / "model.safetensors").exists()

    assert on_ranks(2, run) == [True, True]


def test_an_engine_that_fails_on_one_rank_strands_nobody(tiny):
    options = config(tiny("llama"), parallel={"dp": 2})

    class Engine:
        def load_weights(self, buckets, version):
            self.names = [name for bucket in ([1 / 0] if dist.get_rank() else buckets) for name in bucket]

    def run():
        with MegatronWorker(options) as worker:
            try:
                worker.update_weights(Engine())
            except ZeroDivisionError:
                return "failed", len(worker.compute_logps(make_samples()))
            return "updated", len(worker.compute_logps(make_samples()))

    assert on_ranks(2, run) == [("updated", 11), ("failed", 11)]
