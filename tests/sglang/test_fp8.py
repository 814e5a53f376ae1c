"""A real server in block FP8 takes the trainer's weights, and then holds what transformers' quantizer makes of them."""

import json
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_rl import MegatronWorker, RolloutError
from megatron_rl.losses import GRPOLoss, ImportanceSampling
from megatron_rl.rollout import SGLangEngine
from megatron_rl.rollout.sglang.checks import checksums
from megatron_rl.rollout.sglang.model_flags import with_model_flags
from megatron_rl.rollout.sglang.process import ServerProcess
from megatron_rl.rollout.sglang.served_config import OVERRIDES
from megatron_rl.trainer.learner import Learner
from megatron_rl.weights.fp8 import FP8Weights
from tests.sglang.test_families import SAMPLES, save
from tests.support import fp8, runs, servers
from tests.support.models import save_model
from tests.support.workers import config

pytestmark = pytest.mark.sglang


def save_quantized(tensors, like, folder):
    """Write a checkpoint as the published FP8 ones are."""
    matrices = {name: one for name, one in tensors.items() if name.endswith("_proj.weight")}
    folder.mkdir()
    save_file(tensors | fp8.by_transformers(matrices), folder / "model.safetensors", {"format": "pt"})
    options = json.loads(Path(like, "config.json").read_text()) | {"quantization_config": fp8.stated()}
    (folder / "config.json").write_text(json.dumps(options))
    return folder


def start(folder, **flags):
    flags = {"model_path": str(folder), "device": "cpu", "skip_tokenizer_init": True, **flags}
    keys = {f"SGLANG_{name.upper()}": key for name, key in servers.KEYS.items()}
    return closing(ServerProcess(servers.sglang_python(), with_model_flags(flags, Path(folder), "fp8"), keys))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It starts from another model's FP8 checkpoint. Each of its two ranks has half a block of every expert."""
    root = tmp_path_factory.mktemp("fp8")
    ours, theirs = (save_model(root / str(seed), "moe", seed, **fp8.WIDE_MOE) for seed in (0, 1))
    folder = save_quantized(load_file(Path(theirs, "model.safetensors")), theirs, root / "quantized")
    with start(folder, tp_size=2) as process:
        yield SimpleNamespace(url=process.wait(240), model=ours)


def exported(worker):
    return {name: one for bucket in worker.export_weights() for name, one in bucket.items()}


def assert_holds(url, worker, like, folder):
    """SGLang's own load of an independently quantized checkpoint must change nothing."""
    client = servers.client(url)
    after_update = checksums(client)
    save_quantized(exported(worker), like, folder)
    client.call("/weights_checker", {"action": "reset_tensors"})
    client.call("/update_weights_from_disk", {"model_path": str(folder), "load_format": "auto", "flush_cache": False})
    assert checksums(client) == after_update


def gap_share(worker, url):
    ours = torch.cat(worker.compute_logps(SAMPLES))
    return float((servers.served_logprobs(url, SAMPLES) - ours).abs().mean() / ours.std())


@pytest.mark.parametrize("transport", ["process_group", "shared_memory", "http", "disk", "load_weights"])
def test_every_way_of_sending_leaves_the_independent_quantizers_weights(server, tmp_path, transport):
    sync = {"load_weights": {}, "disk": {"transport": "disk", "folder": tmp_path / "sync"}}
    with (
        servers.engine(server.url, bucket_bytes=400_000, **sync.get(transport, {"transport": transport})) as engine,
        MegatronWorker(config(server.model, optimizer={"lr": 0.01})) as worker,
    ):
        assert engine.quantization == "fp8"
        worker.train_step(SAMPLES, GRPOLoss())
        servers.client(server.url).call("/weights_checker", {"action": "reset_tensors"})
        if transport == "load_weights":
            engine.load_weights(worker.export_weights(), version=1)
        else:
            sent = worker.update_weights(engine)["sync/bytes"]
            assert sent < 0.27 * sum(one.nbytes for one in exported(worker).values())  # these are fp32
        assert 1e-3 < gap_share(worker, server.url) < 0.2
        assert_holds(server.url, worker, server.model, tmp_path / "wanted")


def test_an_adapter_is_merged_before_it_is_quantized(server, tmp_path):
    lora = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj", "o_proj"]}
    with (
        servers.engine(server.url, bucket_bytes=400_000) as engine,
        MegatronWorker(config(server.model, lora=lora, optimizer={"lr": 0.02})) as worker,
    ):
        worker.update_weights(engine)
        base = checksums(servers.client(server.url))
        worker.train_step(SAMPLES, GRPOLoss())
        worker.update_weights(engine)
        assert checksums(servers.client(server.url)) != base
        assert_holds(server.url, worker, server.model, tmp_path / "wanted")


def test_the_probe_catches_scales_that_do_not_fit_their_matrices(server, monkeypatch):
    quantize = FP8Weights._quantize

    def inverted(stage, matrices, values, scales):
        quantize(stage, matrices, values, scales)
        scales.reciprocal_()

    monkeypatch.setattr(FP8Weights, "_quantize", inverted)
    with (
        servers.engine(server.url, bucket_bytes=400_000) as engine,
        MegatronWorker(config(server.model)) as worker,
        pytest.raises(RolloutError, match="its log-probs differ from the trainer's"),
    ):
        worker.update_weights(engine)


@pytest.mark.parametrize("loss", ["grpo", "cispo"])
def test_a_run_corrects_for_an_fp8_server_that_is_given_by_its_url(server, tmp_path, monkeypatch, loss):
    monkeypatch.chdir(runs.make_run_folder(tmp_path))
    save_model("model", "moe", **fp8.WIDE_MOE)
    for name, key in servers.KEYS.items():
        monkeypatch.setenv(f"SGLANG_{name.upper()}", key)
    spy = mock.patch.object(Learner, "_update", autospec=True, side_effect=Learner._update)
    with runs.in_this_process(), spy as update:
        [metrics] = runs.train_here("steps=1", f"loss.name={loss}", f"rollout.sglang={{urls: ['{server.url}']}}")
    assert metrics["logprob_gap/mean"] > 0.005  # which would stop a run whose sampler were in fp32
    _, _, samples, trained_with = update.call_args.args
    if loss == "grpo":
        assert trained_with.corrections == (ImportanceSampling(),)
    else:  # its ratio is an importance weight
        assert all(torch.equal(one.old_logprobs, one.rollout_logprobs) for one in samples)


@pytest.mark.large
def test_a_launched_server_holds_an_unquantized_checkpoints_model_in_fp8(tmp_path):
    model = save_model(tmp_path / "model", "moe", **fp8.WIDE_MOE)
    options = {"python": servers.sglang_python(), "flags": {"skip_tokenizer_init": True}, "tp": 2, "ep": 2}
    with (
        SGLangEngine.launch(model, quantization="fp8", api_key=servers.KEYS["api_key"], **options) as engine,
        MegatronWorker(config(model)) as worker,
    ):
        worker.update_weights(engine)
        assert engine.quantization == "fp8"
        assert 1e-3 < gap_share(worker, engine.urls) < 0.2


@pytest.mark.large
@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "deepseek",
        "glm",
        "kimi-k25",
        "minimax-m2",
        "qwen3_next",
        "qwen3_5_moe",
        "nemotron-3",
        "gemma3",
        "gemma4-text",
    ],
)
def test_a_server_of_each_kind_of_layer_follows_the_trainer(tmp_path, name):
    model = save(tmp_path, name, 0)
    stated = fp8.stated(2, modules_to_not_convert=["vision_tower", "visual"])
    with (
        start(model, **{OVERRIDES: {"quantization_config": stated}}) as process,
        servers.engine(url := process.wait(240)) as engine,
        MegatronWorker(config(model, optimizer={"lr": 0.01})) as worker,
    ):
        for _ in range(2):  # the second update must also replace what SGLang has derived from the first
            worker.train_step(SAMPLES, GRPOLoss())
            worker.update_weights(engine)
            print(share := gap_share(worker, url))
            assert 1e-3 < share < 0.2
