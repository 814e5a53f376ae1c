import contextlib
from types import SimpleNamespace

import pytest

from tests.support import servers
from tests.support.runs import save_tokenizer

SERVERS = {
    "qwen3": {"tp_size": 2, "skip_tokenizer_init": False},
    "llama3-tied": {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": "all"},
    "moe": {"tp_size": 2, "enable_return_routed_experts": True, "incremental_streaming_output": True},
}


@pytest.fixture(scope="session")
def served(tiny):
    """`served("moe")` has the `url`, `model` and `process` of a server that the tests share, with any weights."""
    running = {}

    def get(name):
        if name not in running:
            model = tiny(name, intermediate_size=64)  # on a CPU, SGLang pads another size and then refuses an adapter
            save_tokenizer(model)
            process = servers.start(model, **SERVERS[name])
            cleanup.callback(process.close)
            running[name] = SimpleNamespace(url=process.wait(240), model=model, process=process)
        return running[name]

    with contextlib.ExitStack() as cleanup:
        yield get


@pytest.fixture
def restored(served):
    """Like `served`, with the weights that it started from."""

    def get(name):
        server = served(name)
        client = servers.client(server.url)
        body = {"model_path": server.model, "weight_version": "default", "flush_cache": False}
        client.call("/update_weights_from_disk", body)
        client.flush_cache()  # which waits for the last test's requests to leave the queue, as the call above does not
        client.unpause()
        return server

    return get
