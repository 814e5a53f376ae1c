"""One SGLang server's HTTP routes. Every call has a deadline, and an error quotes the reply and never a key."""

import functools
import json
import logging
import ssl
import time
import uuid
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx

from megatron_rl.errors import RolloutError
from megatron_rl.weights.update import each

T = TypeVar("T")
_LOG = logging.getLogger(__name__)
MEMORY = frozenset({"weights", "kv_cache", "cuda_graph"})
_BRIEF_SECONDS = 10.0
_FLUSH_PAUSES = (0.25, 0.5, 1, 2, 4, 8, 16)
_FACTS = ["tp_size", "pp_size", "dp_size", "device", "dtype", "base_gpu_id", "gpu_id_step", "quantization"]
_FACTS += ["tokenizer_path", "max_req_input_len", "enable_lora", "enable_return_routed_experts", "moe_runner_backend"]
_FACTS += ["model_path", "modelopt_quant", "json_model_override_args", "enable_deterministic_inference"]
_FACTS += ["true_on_policy", "load_format", "attention_backend", "prefill_attention_backend", "refolds_routers"]
_FACTS += ["skip_tokenizer_init", "incremental_streaming_output", "nnodes", "attn_dp_size", "attn_cp_size"]
_FACTS += ["megatron_rl_plugin"]
# Which experts each rank holds:
_FACTS += ["ep_size", "moe_dp_size", "dwdp_size", "moe_a2a_backend", "elastic_ep_backend", "enable_eplb"]
_FACTS += ["ep_num_redundant_experts", "init_expert_location", "disable_shared_experts_fusion"]


class Refused(RolloutError):
    """The server answered, but not as it should."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Silent(RolloutError):
    """The server took a request, and then said nothing for too long."""


@functools.cache
def _tls() -> ssl.SSLContext:
    """Building one takes far longer than a request."""
    return httpx.create_ssl_context()


@dataclass(kw_only=True)
class Server:
    """An `Endpoint` for the transports. `key_name` is what a message calls the `api_key`."""

    url: str
    timeout: float
    api_key: str | None = field(default=None, repr=False)
    admin_api_key: str | None = field(default=None, repr=False)
    key_name: str = "the engine's api_key"
    facts: dict[str, Any] = field(default_factory=dict)
    beside: int | None = None

    @property
    def ranks(self) -> int:
        return self.facts["tp_size"] * self.facts["pp_size"]

    @property
    def needs_seeds(self) -> bool:
        """In deterministic mode, SGLang gives the same seed to every request that brings none."""
        return bool(self.facts["enable_deterministic_inference"])

    def briefly(self) -> Self:
        """For calls that a working server answers at once."""
        return replace(self, timeout=min(self.timeout, _BRIEF_SECONDS))

    def described(self) -> Self:
        info = self.call("/server_info", admin=False)
        if not (isinstance(info, dict) and isinstance(info.get("max_req_input_len"), int)):
            # The reply is not quoted, since a server's flags may hold keys that we do not know.
            raise RolloutError(f"{self.url} did not answer /server_info as SGLang does. Check the address.")
        return replace(self, facts={name: info.get(name) for name in _FACTS})

    def call(self, route: str, body: Any = None, *, admin: bool = True) -> Any:
        """Post `body`, or with none get the route."""
        try:
            with httpx.Client(**self.client_options(admin)) as client:
                return self.read(client.request("GET" if body is None else "POST", route, json=body), admin)
        except httpx.RequestError as error:
            raise self.unanswered(route, error) from None

    def client_options(self, admin: bool) -> dict[str, Any]:
        key = (admin and self.admin_api_key) or self.api_key
        return {
            "base_url": self.url,
            "headers": {"Authorization": f"Bearer {key}"} if key else {},
            "timeout": httpx.Timeout(self.timeout, connect=min(self.timeout, _BRIEF_SECONDS)),
            "verify": _tls(),
            "trust_env": False,  # a cluster's proxy for the internet cannot reach its own nodes
        }

    def read(self, reply: httpx.Response, admin: bool) -> Any:
        try:
            content = reply.json()
        except ValueError:
            content = reply.text
        if reply.is_success and not (isinstance(content, dict) and content.get("success") is False):
            return content
        remedy = {
            401: " Check the engine's admin_api_key." if admin else f" Check {self.key_name}.",
            403: " Start the server with an admin key, and give the engine the same admin_api_key.",
        }.get(reply.status_code, "")
        message = f"{self.url} answered {reply.url.path} with {reply.status_code}: {self.quote(reply.text)}{remedy}"
        raise Refused(message, reply.status_code)

    def quote(self, said: object) -> str:
        """Return what the server said, for a message: short, and without the keys, however it has escaped them."""
        text, keys = str(said), filter(None, (self.api_key, self.admin_api_key))
        forms = {form for key in keys for form in (key, repr(key)[1:-1], json.dumps(key)[1:-1], quote(key, safe=""))}
        forms |= {form.replace("/", "\\/") for form in forms}
        for form in sorted(forms, key=len, reverse=True):  # one key may hold the other
            text = text.replace(form, "<key>")
        return text.strip()[:1000]

    def unanswered(self, route: str, error: httpx.RequestError) -> RolloutError:
        late = isinstance(error, httpx.ReadTimeout | httpx.WriteTimeout)
        why = f" within {self.timeout:g} s" if late else f" ({type(error).__name__}: {self.quote(error)})"
        return (Silent if late else RolloutError)(f"{self.url} did not answer {route}{why}.")

    def weight_version(self) -> str:
        return str(self.briefly().call("/model_info", admin=False).get("weight_version"))

    def lacks_weights(self) -> bool:
        """Whether it started with random weights, and has had no update. The version of an update is a number."""
        return self.facts["load_format"] == "dummy" and not self.weight_version().isdigit()

    def set_weight_version(self, version: str) -> None:
        self.call("/update_weight_version", {"new_version": version, "abort_all_requests": False})

    def pause(self) -> None:
        self.call("/pause_generation", {"mode": "abort"})  # in the other modes, old requests go on with new weights

    def unpause(self) -> None:
        self.call("/continue_generation", {})

    def hold(self, version: str) -> None:
        """After a failure: pause under an earlier version, if the server still answers."""
        with suppress(RolloutError):
            self.briefly().pause()
            self.briefly().set_weight_version(version)

    def begin_update(self) -> None:
        try:
            self.call("/begin_weight_update", {})
        except Refused as error:
            if "already open" not in str(error):
                raise
            try:  # an update that failed has left it open
                self.end_update()
            except Refused as complaint:  # about that update, which this one replaces
                if complaint.status != 400:
                    raise
            self.call("/begin_weight_update", {})

    def end_update(self) -> None:
        self.call("/end_weight_update", {})

    def check_admin_key(self) -> None:
        """Ask for something that needs the key and changes nothing: the end of a group that does not exist."""
        try:
            self.call("/destroy_weights_update_group", {"group_name": f"megatron_rl-{uuid.uuid4().hex}"})
        except Refused as error:
            if error.status in (401, 403):
                raise

    def release(self, tags: Set[str]) -> None:
        if tags:  # to SGLang, none means all
            self.call_when_idle("/release_memory_occupation", {"tags": sorted(tags)})

    def resume(self, tags: Set[str]) -> None:
        if tags:
            self.call("/resume_memory_occupation", {"tags": sorted(tags)})

    def flush_cache(self) -> None:
        self.call_when_idle("/flush_cache", {})

    def call_when_idle(self, route: str, body: Any) -> None:
        """The server refuses while requests that it has answered or aborted are still leaving its queue."""
        deadline = time.monotonic() + self.timeout
        for pause in (*_FLUSH_PAUSES, None):
            try:
                self.call(route, body)
                return
            except Refused as error:
                if error.status != 400 or pause is None or time.monotonic() + pause > deadline:
                    raise
                time.sleep(pause)


def each_that_answers(servers: Sequence[Server], action: Callable[[Server], T]) -> dict[str, T]:
    """Like `each`, by URL. A server that does not answer is left out with a warning, unless none is left."""

    def attempt(server: Server) -> T | RolloutError:
        try:
            return action(server)
        except Refused:
            raise
        except RolloutError as error:
            return error

    answers = dict(zip((server.url for server in servers), each(servers, attempt), strict=True))
    silence = " ".join(str(answer) for answer in answers.values() if isinstance(answer, RolloutError))
    if not (results := {url: answer for url, answer in answers.items() if not isinstance(answer, RolloutError)}):
        raise RolloutError(silence)
    if silence:
        _LOG.warning("%s The other replicas go on without it.", silence)
    return results
