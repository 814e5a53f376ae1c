"""Compare the installed packages with what the library needs, and say how to mend each difference."""

import importlib
import platform
from collections.abc import Iterator
from importlib import metadata
from typing import Literal, NamedTuple

import torch
from packaging.requirements import Requirement

_DEVELOPMENT = ("dev", "bench")
# Their compiled parts are tied to one build of torch, so a right version can still fail to load.
_IMPORTS = {
    "megatron-core": "megatron_rl.compat.megatron",
    "ray": "ray",
    "transformer-engine": "transformer_engine.pytorch",
    "deep_ep": "deep_ep",
    "sgl-deep-ep": "deep_ep",
}
_DEEP_EP = "For moe.dispatcher=deepep. The sglang extra has it, or build it from github.com/deepseek-ai/DeepEP."


class Finding(NamedTuple):
    name: str
    version: str
    status: Literal["ok", "absent", "unused", "FAILED"]
    remedy: str = ""


def machine() -> str:
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    names = ", ".join(f"{gpu.name} ({gpu.total_memory >> 30} GiB)" for gpu in gpus)
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    return f"Python {platform.python_version()} on {platform.platform()}. torch is {build}. GPUs: {names or 'none'}."


def findings() -> Iterator[Finding]:
    """A package of an extra may be absent. One that is present must work."""
    if (version := _version("megatron-rl")) is None:
        yield Finding("megatron-rl", "-", "FAILED", "It runs from a checkout. Install it: pip install -e .")
        return
    yield Finding("megatron-rl", version, "ok")
    extras = [
        name for name in metadata.metadata("megatron-rl").get_all("Provides-Extra", []) if name not in _DEVELOPMENT
    ]
    seen = set()
    for wanted in map(Requirement, metadata.requires("megatron-rl") or ()):
        users = [name for name in ("", *extras) if not wanted.marker or wanted.marker.evaluate({"extra": name})]
        if users and wanted.name not in seen:
            seen.add(wanted.name)
            yield _examine(wanted, users[0] and f"Optional: {_pip(wanted.name)} 'megatron-rl[{users[0]}]'")
    yield _deep_ep()


def is_installed(name: str) -> bool:
    return _version(name) is not None


def _deep_ep() -> Finding:
    """SGLang brings the module `deep_ep` in a package of another name."""
    if is_installed("deep_ep") or (version := _version("sgl-deep-ep")) is None:
        return _examine(Requirement("deep_ep"), _DEEP_EP)
    if not torch.cuda.is_available():
        return Finding("sgl-deep-ep", version, "unused", "It loads only where there is a GPU.")
    return _examine(Requirement("sgl-deep-ep"), _DEEP_EP)


def _examine(wanted: Requirement, if_optional: str) -> Finding:
    name, extras = wanted.name, f"[{','.join(sorted(wanted.extras))}]" if wanted.extras else ""
    install = f"{_pip(name)} '{name}{extras}{wanted.specifier}'"
    if (version := _version(name)) is None:
        return Finding(name, "-", "absent", if_optional) if if_optional else Finding(name, "-", "FAILED", install)
    if not wanted.specifier.contains(version, prereleases=True):
        return Finding(name, version, "FAILED", install)
    try:
        if name in _IMPORTS:
            importlib.import_module(_IMPORTS[name])
    except Exception as error:
        remedy = f"It does not import ({error!r:.200}). Reinstall it for torch {torch.__version__}."
        return Finding(name, version, "FAILED", remedy)
    return Finding(name, version, "ok")


def _pip(name: str) -> str:
    """Transformer Engine compiles against the installed torch, which an isolated build would not see."""
    return "pip install --no-build-isolation" if name == "transformer-engine" else "pip install"


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
