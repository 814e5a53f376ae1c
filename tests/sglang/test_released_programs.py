"""The programs in the docs of release 54e4c8a that need an SGLang server."""

import functools
from unittest import mock

import pytest
import torch

from megatron_rl import MegatronWorker, WorkerGroup
from megatron_rl.losses import GRPOLoss
from megatron_rl.rollout import SGLangEngine
from megatron_rl.weights.transports import TRANSPORTS
from tests.support.models import make_samples
from tests.support.released import RECORD, SNIPPETS, run
from tests.support.servers import KEYS, engine, served_logprobs, sglang_python
from tests.support.workers import config

pytestmark = pytest.mark.sglang


def test_the_transport_of_the_docs_delivers_the_weights(restored):
    server, samples = restored("qwen3"), make_samples()
    transport = run(SNIPPETS["transport"]).NamedTensors
    # The docs add a name to the option's choices in the source. Here the transport takes over a name that is there.
    with (
        mock.patch.dict(TRANSPORTS, http=transport),
        mock.patch.object(transport, "send", autospec=True, side_effect=transport.send) as send,
        MegatronWorker(config(server.model, optimizer={"lr": 0.01})) as worker,
        engine(server.url, transport="http") as served,
    ):
        worker.train_step(samples, GRPOLoss())
        ours = torch.cat(worker.compute_logps(samples))
        assert (served_logprobs(server.url, samples) - ours).abs().max() > 0.05
        metrics = worker.update_weights(served)
    assert send.call_count > 1
    assert (served_logprobs(server.url, samples) - ours).abs().max() < 1e-4
    assert set(RECORD["sglang_metrics"].split()) <= set(metrics)


def test_the_program_for_a_running_server_generates(restored, monkeypatch):
    server = restored("qwen3")
    monkeypatch.setenv("SGLANG_API_KEY", KEYS["api_key"])
    source = SNIPPETS["running-server"].replace("http://127.0.0.1:30000", server.url)
    given = {"config": config(server.model), "key": KEYS["admin_api_key"], "prompts": [[3, 4, 5]]}
    [group] = run(source, WorkerGroup=MegatronWorker, **given).groups
    assert [completion.weight_version for completion in group] == [0] * 8


def test_the_program_for_sharing_gpus_takes_turns_with_a_launched_server(tiny):
    path = tiny("llama")
    source = SNIPPETS["sharing-gpus"].replace("replicas=2, tp=4", "replicas=1, tp=1")  # for a machine with two cores
    launch = functools.partial(SGLangEngine.launch, python=sglang_python(), flags={"skip_tokenizer_init": True})
    given = {"path": path, "steps": 2, "prompts": [[3, 4, 5]], "samples": make_samples(), "loss": GRPOLoss()}
    with WorkerGroup(config(path, optimizer={"lr": 0.01})) as actor, mock.patch.object(SGLangEngine, "launch", launch):
        program = run(source, actor=actor, SGLangEngine=SGLangEngine, **given)
        program.engine.shutdown()
        assert (program.groups[0][0].weight_version, actor.weight_version) == (1, 2)
