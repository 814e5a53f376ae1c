"""Print the diagnosis."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from megatron_rl.config import WorkerConfig
from megatron_rl.doctor import packages, server
from megatron_rl.doctor.parity import TOLERANCES, Probe, transformer_engine_config, worker_configs
from megatron_rl.terminal import printable

_TRANSFORMER_ENGINE = "bfloat16, Transformer Engine"
_REMEDY = (
    "Do not train on this setup. Run doctor again with model.layers=local, moe.experts=sequential or parallel.tp=1, "
    "one at a time, to find the kernel or collective at fault."
)
_TRANSFORMER_ENGINE_REMEDY = (
    "The local layers are sound. Do not train with model.layers=transformer_engine or model.fp8 on this setup."
)


def print_diagnosis(overrides: Sequence[str], sglang_python: str | None = None) -> bool:
    """Return whether everything passed."""
    # The ranks may be on other machines, which share the working folder but not the temporary one.
    with tempfile.TemporaryDirectory(
        prefix=".doctor-", dir=Path.cwd() if "RAY_ADDRESS" in os.environ else None
    ) as name:
        configs = worker_configs(Path(name), overrides)
        if not _print_packages():
            return False
        from megatron_rl.dispatch.cluster import expected_device  # only now is Ray known to load

        device = expected_device(configs["bfloat16"].device)
        if fused := transformer_engine_config(configs["bfloat16"], device):
            configs[_TRANSFORMER_ENGINE] = fused
        can_serve = _print_servers(sglang_python, device)
        return _print_parity(Probe(Path(name)), configs) and can_serve


def _print_packages() -> bool:
    print(packages.machine(), end="\n\n")
    if failed := _print_findings(packages.findings()):
        print(f"\nMend {', '.join(failed)} first. The gradients were not compared.")
    return not failed


def _print_servers(python: str | None, device: str) -> bool:
    from megatron_rl.rollout.sglang.preflight import survey

    if python is None and not packages.is_installed("sglang"):
        print("\nSGLang was not checked. If another interpreter has it, name that with --sglang-python.")
        return True
    failed = []
    for found in survey(python, device, nccl=device == "cuda"):
        print(printable(f"\nSGLang's interpreter, {found.path} on {found.host}:"))
        failed += _print_findings(server.findings(found, device))
    return not failed


def _print_findings(findings: Iterable[packages.Finding]) -> list[str]:
    """Return the names of those that failed."""
    found = list(findings)
    for finding in found:
        print(printable(f"  {finding.name:20}{finding.version:18}{finding.status:8}{finding.remedy}".rstrip()))
    return [finding.name for finding in found if finding.status == "FAILED"]


def _print_parity(probe: Probe, configs: dict[str, WorkerConfig]) -> bool:
    layout = configs["float32"].parallel.model_dump(exclude_defaults=True)
    where = " ".join(f"{axis}={size}" for axis, size in layout.items()) or "one rank"
    print(f"\nThe largest error in a tiny MoE's gradient, against transformers ({where}):")
    width = max(map(len, configs)) + 2
    for row, config in configs.items():
        error, name = probe.error(config)
        allowed = TOLERANCES[config.model.dtype]
        passed = error <= allowed
        print(f"  {row:{width}}{error:.1e}, of {allowed:.0e} allowed  {'ok' if passed else f'FAILED in {name}'}")
        if not passed:
            print(f"\n{_TRANSFORMER_ENGINE_REMEDY if row == _TRANSFORMER_ENGINE else _REMEDY}")
            return False
    return True
