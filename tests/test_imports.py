"""Each folder imports only what the table in docs/architecture.md allows it, and no file imports itself in a circle.

Imports inside functions and under TYPE_CHECKING count. A name that an `__init__.py` re-exports counts for the file that
defines it.
"""

import ast
import functools
import graphlib
import importlib
import inspect
from pathlib import Path

import pytest

from megatron_rl.config import Section

ROOT = Path(__file__).parents[1]
DEPENDENCIES = {"megatron", "mbridge", "ray", "sglang"}
BASE = {"sample", "config", "errors", "ranks", "lockstep", "device", "ambient", "disk", "garbage", "lora_config"}
BASE |= {"terminal", "patching", "background", "dialect", "padded", "progress", "host_memory"}
COMMANDS = {"cli", "plan", "doctor", "report", "testing"}

_MODEL = {"bridges", "packing", "kernels", "compat", "megatron"}
_STEP = {"losses", "advantages", "weights", "checkpoint", "model", "backend", *_MODEL} - {"megatron"}
MAY_IMPORT = {
    "base": set(),
    "losses": set(),
    "advantages": set(),
    "bridges": {"mbridge"},
    "packing": {"losses"},
    "kernels": {"packing"},
    "compat": {"kernels", *DEPENDENCIES},
    "weights": {"bridges"},
    "checkpoint": {"bridges", "megatron"},
    "model": _MODEL,
    "backend": {"model", "checkpoint", *_MODEL},
    "step": _STEP,
    "dispatch": {"packing", "losses", "compat", "ray"},
    "verbs": {"step", "dispatch", *_STEP},
    "rollout": {"bridges", "weights", "kernels", "compat"},
    "rollout.sglang": {"rollout", "bridges", "weights", "kernels", "compat", "packing", "dispatch", "ray"},
    "trainer": set(),  # and public names, and each part's config class
}


def _module_name(file):
    parts = [part for part in file.relative_to(ROOT).with_suffix("").parts if part not in ("megatron_rl", "__init__")]
    return ".".join(["megatron_rl", *parts])


FILES = {
    _module_name(file): file for top in ("megatron_rl", "losses", "bridges") for file in (ROOT / top).rglob("*.py")
}


def row_of(module):
    if module not in FILES:
        return module.partition(".")[0]
    folder = module.partition(".")[2].partition(".")[0]
    if module.startswith("megatron_rl.rollout.sglang"):
        return "rollout.sglang"
    return "base" if folder in BASE else "verbs" if folder in ("worker", "group") else folder


def imports_in(source):
    """Yield each imported module, with the name that is taken from it or None."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import"
            yield from ((node.module, alias.name) for alias in node.names)


@functools.cache
def imports_of(module):
    return list(imports_in(FILES[module].read_text(encoding="utf-8")))


def is_package(module):
    return module in FILES and FILES[module].name == "__init__.py"


def home(module, name):
    """Return the module that defines `name`, or that `name` is."""
    if f"{module}.{name}" in FILES:
        return f"{module}.{name}"
    sources = [source for source, taken in imports_of(module) if taken == name] if name and is_package(module) else []
    return home(sources[0], name) if sources else module


def is_public(module, name):
    if name is None or f"{module}.{name}" in FILES:
        return module == "megatron_rl" and hasattr(importlib.import_module(f"{module}.{name}"), "__all__")
    value = getattr(owner := importlib.import_module(module), name)
    return name in getattr(owner, "__all__", ()) or (inspect.isclass(value) and issubclass(value, Section))


def forbidden(module, imports):
    row, found = row_of(module), []
    for source, name in imports:
        theirs = row_of(home(source, name))
        is_ruled = source in FILES or theirs in DEPENDENCIES
        if not is_ruled or row in COMMANDS or theirs in (row, "base") or theirs in MAY_IMPORT[row]:
            continue
        if not (row == "trainer" and source in FILES and is_public(source, name)):
            found.append(f"{module} -> {source}" + (f".{name}" if name else ""))
    return found


def only_reexports(module):
    body = ast.parse(FILES[module].read_text(encoding="utf-8")).body[1:]
    if module == "megatron_rl":  # it re-exports each name on its first use
        return True
    return is_package(module) and all(isinstance(one, ast.ImportFrom) or "__all__" in ast.unparse(one) for one in body)


def test_every_folder_has_a_row():
    assert {row_of(module) for module in FILES} - {""} == {*MAY_IMPORT, *COMMANDS}


def test_each_file_imports_only_what_its_row_allows():
    found = [one for module in FILES if not only_reexports(module) for one in forbidden(module, imports_of(module))]
    assert found == []


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("megatron_rl.weights.export", "if TYPE_CHECKING:\n    from megatron_rl.rollout import RolloutEngine"),
        ("megatron_rl.step.objective", "def late():\n    import megatron.core"),
        ("megatron_rl.rollout.episode", "from megatron_rl.rollout import SGLangEngine"),
        ("megatron_rl.dispatch.modes", "from megatron_rl import MegatronWorker"),
        ("megatron_rl.trainer.loop", "from megatron_rl.packing.plan import plan"),
        ("megatron_rl.device", "from megatron_rl.kernels import head"),
    ],
)
def test_an_import_against_the_table_is_found(module, source):
    assert len(forbidden(module, imports_in(source))) == 1


def test_there_is_no_circle():
    graph = {module: {home(*one) for one in imports_of(module)} & FILES.keys() for module in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_only_one_file_reads_mbridge_and_none_uses_unittest():
    def importers(package):
        return {module for module in FILES if any(row_of(source) == package for source, _ in imports_of(module))}

    assert importers("mbridge") == {"megatron_rl.bridges.mbridge_mapping", "megatron_rl.compat.megatron"}
    assert importers("unittest") == set()
