"""What a client must know of a served model, and SGLang does not tell: it is read from the model's config.json."""

import json
import os
from collections.abc import Sequence
from functools import cached_property

import torch

from megatron_rl.bridges.checkpoint import locate, read_json
from megatron_rl.bridges.registry import FAMILIES, read_config
from megatron_rl.errors import InputError
from megatron_rl.rollout.sglang.checks import check_server
from megatron_rl.rollout.sglang.fp8 import fp8_weights, update_shapes
from megatron_rl.rollout.sglang.quantization import with_quantization
from megatron_rl.rollout.sglang.served_config import check_divides_experts, check_servable, served_options
from megatron_rl.rollout.sglang.server import Server
from megatron_rl.weights.fp8 import FP8Weights


class ServedModel:
    """Args:
    path: A hub name or a folder. None takes the one that the servers were started from.
    """

    def __init__(self, servers: list[Server], path: str | None) -> None:
        self.path = path or servers[0].facts["tokenizer_path"]
        try:
            self.folder = locate(self.path, ["config.json"])
            self.config = read_config(self.folder)
            self.model_type = read_json(self.folder / "config.json").get("model_type")  # the config's may be an alias
        except (OSError, ValueError) as error:
            raise InputError(
                f"The served model's config.json cannot be read. Pass model=... to say where: {error}"
            ) from error
        self.text_config = self.config.get_text_config(decoder=True)  # a part, if the model is multimodal
        self._stages: dict[str, FP8Weights] = {}
        self.form = FAMILIES[self.model_type].form if self.model_type in FAMILIES else None
        if os.path.isdir(os.path.expanduser(self.path)):  # transformers reads no `~`, and the working folder may change
            self.path = str(self.folder)
        for server in servers:
            info = server.call("/model_info", admin=False)
            if (served := info.get("model_type")) not in (None, self.model_type, self.config.model_type):
                raise InputError(
                    f"{server.url} serves a {server.quote(served)}, but {self.path} is a {self.model_type}."
                )
            check_servable(served_options(self.folder, server.facts), server.facts["max_req_input_len"] + 1, server.url)
            backend = server.facts["prefill_attention_backend"] or server.facts["attention_backend"]
            if backend == "torch_native" and hasattr(self.text_config, "kv_lora_rank"):
                raise InputError(
                    f"{server.url} has attention_backend=torch_native, whose prefill takes MLA's cached latents for "
                    "its keys and values. Start it without that flag."
                )

    @property
    def routes_shape(self) -> tuple[int, int] | None:
        """The layers and the top k of a token's routes, or None for a dense model."""
        text = self.text_config
        top_k = getattr(text, "top_k_experts" if getattr(text, "enable_moe_block", False) else "num_experts_per_tok", 0)
        is_dense = text.model_type == "nemotron_h" and "moe" not in text.layers_block_type
        return (text.num_hidden_layers, top_k) if top_k and not is_dense else None

    def dtype_on(self, server: Server) -> str:
        """SGLang reports its flag. Under `auto` it takes the language model's, but narrows fp32: Gemma's to bf16."""
        name = server.facts["dtype"]
        if name == "auto":
            stated = self.text_config.dtype or self.config.dtype
            is_gemma = self.text_config.model_type.startswith("gemma")
            name = "bfloat16" if stated == torch.bfloat16 or (is_gemma and stated != torch.float16) else "float16"
        return {"float": "float32", "half": "float16"}.get(name, name)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the tensors that an update must bring, by name. A family's towers are not among them."""
        return update_shapes(self.config, str(self.model_type))

    def fp8_weights(self, servers: Sequence[Server]) -> FP8Weights | None:
        """Return the stage that quantizes an update, if the servers are in block FP8. All get the same buckets."""
        stages = {server.url: self._fp8_weights(server) for server in servers}
        (first, stage), *others = stages.items()
        for url, other in others:
            if other != stage:
                raise InputError(f"{first} and {url} are not quantized alike. Start all replicas from one checkpoint.")
        return stage

    def _fp8_weights(self, server: Server) -> FP8Weights | None:
        if not (stated := server.facts.get("fp8")):
            return None
        facts = {name: server.facts[name] for name in ("device", "disable_shared_experts_fusion", "megatron_rl_plugin")}
        if (key := json.dumps([stated, facts])) not in self._stages:
            self._stages[key] = fp8_weights(stated, self.shapes, str(self.model_type), facts, server.url)
        return self._stages[key]

    def check_takes_weights(self, server: Server, transport: str) -> None:
        """Refuse an update that the server would accept, and might then not follow."""
        check_divides_experts(self.model_type, server.facts, server.url)
        if getattr(self.text_config, "enable_moe_block", False) and not server.facts["refolds_routers"]:
            raise InputError(
                f"{server.url} would go on routing with the old scales of Gemma 4's routers, which SGLang reads only "
                "once. Start it with megatron_rl/compat/sglang/serve.py, or have the engine launch it."
            )
        shares_a_buffer = server.facts["device"] == "cpu" and server.ranks > 1 and server.beside is None
        if self.model_type == "gpt_oss" and transport == "shared_memory" and shares_a_buffer:
            raise InputError(
                f"The ranks of {server.url} may read one buffer, in which SGLang overwrites the biases of gpt-oss's "
                "experts. Choose another transport than shared_memory."
            )

    @cached_property
    def stop_token_ids(self) -> list[int]:
        from transformers import GenerationConfig

        try:
            ids = GenerationConfig.from_pretrained(self.path).eos_token_id
        except OSError:  # it has no generation_config.json
            ids = self.text_config.eos_token_id
        return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def check_running(servers: list[Server]) -> str | None:
    """Refuse running servers that could take no weights. Return `fp8` if they are in block FP8."""
    servers = [with_quantization(server) for server in servers]
    for server in servers:
        check_server(server)
    if not (quantized := [server for server in servers if server.facts["fp8"]]):
        return None
    ServedModel([], quantized[0].facts["model_path"]).fp8_weights(servers)
    return "fp8"
