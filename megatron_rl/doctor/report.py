"""Print the diagnosis."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from megatron_rl.config import WorkerConfig
from megatron_rl.doctor import packages
from megatron_rl.doctor.parity import TOLERANCES, Probe, worker_configs

_REMEDY = (
    "Do not train on this setup. Run doctor again with model.layers=local, moe.experts=sequential or parallel.tp=1, "
    "one at a time, to find the kernel or collective at fault."
)


def print_diagnosis(overrides: Sequence[str]) -> bool:
    """Return whether everything passed."""
    # The ranks may be on other machines, which share the working folder but not the temporary one.
    with tempfile.TemporaryDirectory(
        prefix=".doctor-", dir=Path.cwd() if "RAY_ADDRESS" in os.environ else None
    ) as name:
        configs = worker_configs(Path(name), overrides)
        return _print_packages() and _print_parity(Probe(Path(name)), configs)


def _print_packages() -> bool:
    print(packages.machine(), end="\n\n")
    found = list(packages.findings())
    for finding in found:
        print(f"  {finding.name:20}{finding.version:18}{finding.status:8}{finding.remedy}".rstrip())
    if failed := [finding.name for finding in found if finding.status == "FAILED"]:
        print(f"\nMend {', '.join(failed)} first. The gradients were not compared.")
    return not failed


def _print_parity(probe: Probe, configs: dict[str, WorkerConfig]) -> bool:
    layout = configs["float32"].parallel.model_dump(exclude_defaults=True)
    where = " ".join(f"{axis}={size}" for axis, size in layout.items()) or "one rank"
    print(f"\nThe largest error in a tiny MoE's gradient, against transformers ({where}):")
    for dtype, config in configs.items():
        error, name = probe.error(config)
        passed = error <= TOLERANCES[dtype]
        print(f"  {dtype:10}{error:.1e}, of {TOLERANCES[dtype]:.0e} allowed  {'ok' if passed else f'FAILED in {name}'}")
        if not passed:
            print(f"\n{_REMEDY}")
            return False
    return True
