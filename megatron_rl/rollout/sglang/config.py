"""A run's options for SGLang, and whether the servers that they describe could serve it."""

from os import PathLike
from typing import Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from megatron_rl.bridges.checkpoint import locate
from megatron_rl.rollout.sglang.checks import check_exact_server, check_provable
from megatron_rl.rollout.sglang.deltas import check_takes_deltas
from megatron_rl.rollout.sglang.engine import EngineOptions
from megatron_rl.rollout.sglang.flags import (
    check_flags,
    check_memory_saver,
    check_records_routes,
    check_true_on_policy_flags,
    records_routes,
)
from megatron_rl.rollout.sglang.launch_options import LaunchOptions
from megatron_rl.rollout.sglang.model_flags import check_launchable
from megatron_rl.rollout.sglang.replicas import ServerURL, connect
from megatron_rl.rollout.sglang.served_model import check_running
from megatron_rl.rollout.sglang.teacher import TeacherOptions, check_teacher_temperature

_FOR_LAUNCHING = (*LaunchOptions.model_fields, "colocate", "flags", "python")
_WITH_ROUTES = {"enable_return_routed_experts": True}


class SGLangConfig(LaunchOptions, EngineOptions):
    """The keys are not here, since a run's config is saved: they are `$SGLANG_API_KEY` and `$SGLANG_ADMIN_API_KEY`."""

    urls: list[ServerURL] = Field(default_factory=list)
    """The URLs of running servers. With none, the trainer launches servers."""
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
        self.with_sizes(self.flags)
        if self.delta and (self.colocate or self.adapter_only):
            raise ValueError(
                "delta cannot help with colocate, whose servers drop their weights at every step, or with "
                "adapter_only, which sends no weights. Remove one of them."
            )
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
    ) -> str | None:
        """Refuse servers that could take no weights, and return `fp8` if they hold them in that form.

        Those in `urls` are asked, and with `routes` must record them.
        """
        flags = self.with_sizes(self.flags)
        if true_on_policy:
            check_true_on_policy_flags(flags, self.tp)
        if not self.urls:
            self.check_model(folder := locate(model, ["config.json"]))
            flags |= {"tp_size": self.tp, "true_on_policy": true_on_policy}
            return check_launchable(flags, folder, self.quantization, adapter_only=self.adapter_only)
        servers = connect(self.urls, None, None, timeout or self.timeout)
        quantization = check_running(servers)
        for server in servers:
            if true_on_policy:
                check_exact_server(server)
            if self.delta:
                check_takes_deltas(server)
            if self.verify == "all" and not self.adapter_only:
                check_provable(server)
            if routes:
                check_records_routes(server.facts, server.url)
            server.check_admin_key()
        return quantization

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
