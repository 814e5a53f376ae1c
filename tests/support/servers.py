"""Real SGLang servers, and a proxy that provokes the faults which a real one cannot be made to have."""

import json
import os
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import torch

from megatron_rl.rollout import SGLangEngine, SGLangTeacher
from megatron_rl.rollout.sglang.model_flags import with_model_flags
from megatron_rl.rollout.sglang.process import ServerProcess
from megatron_rl.rollout.sglang.server import Server

KEYS = {"api_key": "generation-secret", "admin_api_key": "admin-secret"}


def sglang_python():
    assert "SGLANG_PYTHON" in os.environ, "Run these with `make test-sglang`."
    return os.environ["SGLANG_PYTHON"]


def start(model, **flags):
    environment = {f"SGLANG_{name.upper()}": key for name, key in KEYS.items()}
    flags = {"model_path": model, "device": "cpu", "skip_tokenizer_init": True, **flags}
    return ServerProcess(sglang_python(), with_model_flags(flags, Path(model)), environment)


def engine(url, **options):
    return SGLangEngine(url, **{**KEYS, "timeout": 60, "bucket_bytes": 20_000, **options})


def client(url):
    return Server(url=url, timeout=60, **KEYS)


def served_logprobs(url, samples):
    with SGLangTeacher(url, api_key=KEYS["api_key"], timeout=60) as teacher:
        return torch.cat(teacher.compute_teacher_logps(samples, temperature=1.0))


def sharded_source(worker):
    """What a sender is given on this rank."""
    worker._run_sender(_Idle())
    return worker._training.models.outputs._source


class _Idle:
    def send(self, source, connections, version):
        pass


def is_paused(url):
    body = {"input_ids": [3], "sampling_params": {"max_new_tokens": 1}}
    try:
        httpx.post(f"{url}/generate", json=body, headers={"Authorization": f"Bearer {KEYS['api_key']}"}, timeout=2)
    except httpx.ReadTimeout:
        return True
    return False


def reporting(url, meddle=lambda route, body: None, **facts):
    """A proxy that reports other flags, for those on which a server does not start without a GPU."""
    info = json.dumps(client(url).call("/server_info", admin=False) | facts)
    return proxy(url, lambda route, body: (200, info) if route == "/server_info" else meddle(route, body))


@contextmanager
def listening(respond):
    """Yield a loopback URL. `respond(request, body)` returns a status and a text or chunks, or None to hang up."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if answer := respond(self, json.loads(raw) if raw else None):
                self.send_response(answer[0])
                self.end_headers()
                with suppress(ConnectionError, httpx.TransportError):  # either end has gone
                    self.wfile.writelines([answer[1].encode()] if isinstance(answer[1], str) else answer[1])

        do_GET = do_POST

        def log_message(self, *details):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def proxy(url, meddle=lambda route, body: None, watch=lambda line: None):
    """Yield a URL and the routes called on it. `meddle` may change the body, or return a status and a reply.

    `watch` sees each line of a stream before it is passed on.
    """
    routes = []

    def relay(route, body, headers):
        with httpx.stream("POST", url + route, json=body, headers=headers, timeout=60) as reply:
            for line in reply.iter_lines():
                watch(line.encode())
                yield line.encode() + b"\n"

    def respond(request, body):
        routes.append(request.path)
        if (answer := meddle(request.path, body)) is not None:
            return answer
        headers = {"Authorization": request.headers["Authorization"]}
        if body and body.get("stream"):
            return 200, relay(request.path, body, headers)
        try:
            reply = httpx.request(request.command, url + request.path, json=body, headers=headers, timeout=60)
        except httpx.TransportError:
            return None  # and so hang up, as the server did
        return reply.status_code, reply.text

    with listening(respond) as own:
        yield own, routes
