"""What a client must know of a served model, and SGLang does not tell: it is read from the model's config.json."""

import os
from functools import cached_property

import torch

from megatron_rl.bridges.checkpoint import locate
from megatron_rl.bridges.places import checkpoint_slots
from megatron_rl.errors import InputError
from megatron_rl.rollout.sglang.server import Server


class ServedModel:
    """Args:
    path: A hub name or a folder. None takes the one that the servers were started from.
    """

    def __init__(self, servers: list[Server], path: str | None) -> None:
        from transformers import AutoConfig

        self.path = path or servers[0].facts["tokenizer_path"]
        try:
            self.folder = locate(self.path, ["config.json"])
            self.config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"The served model's config.json cannot be read. Pass model=... to say where: {error}"
            ) from error
        if os.path.isdir(os.path.expanduser(self.path)):  # transformers reads no `~`, and the working folder may change
            self.path = str(self.folder)
        for server in servers:
            info = server.call("/model_info", admin=False)
            if (served := info.get("model_type")) not in (None, self.config.model_type):
                raise InputError(
                    f"{server.url} serves a {server.quote(served)}, but {self.path} is a {self.config.model_type}."
                )

    @property
    def routes_shape(self) -> tuple[int, int] | None:
        """The layers and the top k of a token's routes, or None for a dense model."""
        top_k = getattr(self.config, "num_experts_per_tok", None)
        return (self.config.num_hidden_layers, top_k) if top_k else None

    def dtype_on(self, server: Server) -> str:
        """SGLang reports its flag. Under `auto` it takes the checkpoint's dtype, but fp16 for fp32."""
        name = server.facts["dtype"]
        if name == "auto":
            name = "bfloat16" if self.config.dtype == torch.bfloat16 else "float16"
        return {"float": "float32", "half": "float16"}.get(name, name)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the checkpoint's tensors, by name."""
        from transformers import AutoModelForCausalLM

        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(self.config)
        return {name: tuple(slot.shape) for name, slot in checkpoint_slots(model).items()}

    @cached_property
    def stop_token_ids(self) -> list[int]:
        from transformers import GenerationConfig

        try:
            ids = GenerationConfig.from_pretrained(self.path).eos_token_id
        except OSError:  # it has no generation_config.json
            ids = self.config.eos_token_id
        return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)
