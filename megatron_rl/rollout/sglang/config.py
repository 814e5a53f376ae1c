"""A run's options for SGLang, and whether the servers that they describe could serve it."""

from os import PathLike
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from megatron_rl.bridges.checkpoint import locate
from megatron_rl.errors import InputError
from megatron_rl.rollout.sglang.checks import check_exact_server, check_server
from megatron_rl.rollout.sglang.engine import EngineOptions
from megatron_rl.rollout.sglang.flags import (
    check_flags,
    check_memory_saver,
    check_records_routes,
    check_true_on_policy_flags,
    records_routes,
)
from megatron_rl.rollout.sglang.model_flags import with_model_flags
from megatron_rl.rollout.sglang.quantization import quantized_by_checkpoint, quantized_by_flag, with_quantization
from megatron_rl.rollout.sglang.replicas import MAX_REPLICAS, ServerURL, connect
from megatron_rl.rollout.sglang.teacher import TeacherOptions, check_teacher_temperature

_FOR_LAUNCHING = ("replicas", "tp", "ep", "attention_dp", "quantization", "colocate", "flags", "python")
_WITH_ROUTES = {"enable_return_routed_experts": True}


class SGLangConfig(EngineOptions):
    """The keys are not here, since a run's config is saved: they are `$SGLANG_API_KEY` and `$SGLANG_ADMIN_API_KEY`."""

    urls: list[ServerURL] = Field(default_factory=list)
    """The URLs of running servers. With none, the trainer launches servers by the next eight options."""
    replicas: int = Field(default=1, gt=0, le=MAX_REPLICAS)
    """How many servers to launch."""
    tp: int = Field(default=1, gt=0, le=1024)
    """The GPUs of each launched server, which is its tensor parallel size."""
    ep: int = Field(default=1, gt=0, le=1024)
    """The expert parallel size of each launched server. It divides `tp`."""
    attention_dp: int = Field(default=1, gt=0, le=1024)
    """Into how many groups a launched server's GPUs split for attention, each with its own cache. It divides `tp`."""
    quantization: Literal["fp8"] | None = None
    """`fp8` launches servers that hold block-FP8 weights. The ranks quantize the weights as they send them."""
    colocate: bool = False
    """[Take turns](rollouts.md#sharing-gpus) on the policy's GPUs. Otherwise the servers need GPUs of their own."""
    flags: dict[str, Any] = Field(default_factory=dict)
    """SGLang's own server flags. The dtype, the seed and the flag that returns routes follow from the config."""
    python: str | None = None
    """The Python interpreter that has SGLang installed. `null` is the trainer's interpreter."""
    adapter_only: bool = False
    """Send only the LoRA adapter to the servers. With `colocate`, it needs `flags.enable_weights_cpu_backup`."""

    _named_alike = field_validator("flags")(check_flags)

    @field_validator("python", mode="before")
    @classmethod
    def _keep_as_text(cls, python: Any) -> Any:
        """As a `Path`, ./name would lose its dot, and be looked for on $PATH."""
        return str(python) if isinstance(python, PathLike) else python

    @model_validator(mode="after")
    def _check(self) -> Self:
        for option in _FOR_LAUNCHING if self.urls else ():
            if getattr(self, option) != SGLangConfig.model_fields[option].get_default(call_default_factory=True):
                raise ValueError(f"{option} has no effect on the running servers in urls. Remove one of the two.")
        if self.colocate:
            check_memory_saver()
            if self.adapter_only and not self.flags.get("enable_weights_cpu_backup"):
                raise ValueError("adapter_only with colocate needs flags.enable_weights_cpu_backup, to keep the base.")
        return self

    @property
    def would_record_routes(self) -> bool:
        """Whether a MoE that is launched with these flags can be made to return its routes."""
        return records_routes(_WITH_ROUTES | self.flags)

    def check_would_record_routes(self) -> None:
        check_records_routes(_WITH_ROUTES | self.flags, "For replay_routes, SGLang")

    def check_servers(
        self, model: str, *, routes: bool, true_on_policy: bool = False, timeout: float | None = None
    ) -> None:
        """Refuse servers that could take no weights. Those in `urls` are asked, and with `routes` must record them."""
        if true_on_policy:
            check_true_on_policy_flags(self.flags, self.tp)
        if self.urls:
            for server in connect(self.urls, None, None, timeout or self.timeout):
                check_server(with_quantization(server))
                if true_on_policy:
                    check_exact_server(server)
                if routes:
                    check_records_routes(server.facts, server.url)
        elif flag := quantized_by_flag(self.flags):
            raise InputError(
                f"rollout.sglang.flags has {flag}, but a quantized server takes no weights. Remove that flag."
            )
        else:
            folder = locate(model, ["config.json"])
            if how := quantized_by_checkpoint(folder, with_model_flags(self.flags, folder)):
                raise InputError(
                    f"The sampler would load model.path quantized ({how}), and could then take no weights. Set "
                    "rollout.sglang.flags.load_format=dummy, so that SGLang starts unquantized and gets its weights "
                    "from the trainer, or train from a bf16 copy, which save_hf writes."
                )
            if self.adapter_only and self.flags.get("load_format") == "dummy":
                raise InputError(
                    "With load_format=dummy the servers have no base for adapter_only. Remove one of them."
                )

    def check_interpreter(self, device: str) -> None:
        """Refuse an interpreter that could not run the servers to be launched."""
        if not self.urls:
            from megatron_rl.rollout.sglang.preflight import check_interpreter  # it loads Ray

            by_group = self.transport == "process_group" or (self.transport == "auto" and not self.colocate)
            check_interpreter(self.python, device, broadcasts=by_group and not self.adapter_only)


class ServedTeacherConfig(TeacherOptions):
    urls: list[ServerURL] = Field(min_length=1)
    """The URLs of the teacher's running servers."""

    check_temperature: ClassVar = staticmethod(check_teacher_temperature)
