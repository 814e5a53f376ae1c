"""Read a run's config from YAML, with `key=value` overrides."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor

from megatron_rl.errors import InputError
from megatron_rl.trainer.config import RunConfig


def read_config(path: Path, overrides: Sequence[str] = ()) -> RunConfig:
    try:
        tree = _load(path.read_bytes())
    except (OSError, YAMLError) as error:
        raise InputError(f"The config {path} cannot be read: {error}") from error
    if not isinstance(tree, dict):
        raise InputError(f"The config {path} must be a YAML mapping, with keys such as model and data.")
    apply_overrides(tree, overrides)
    try:
        return RunConfig.model_validate(tree)
    except ValidationError as error:
        raise InputError(f"The config {path} is not valid:\n{describe(error)}") from None


def apply_overrides(tree: dict[str, Any], overrides: Sequence[str]) -> None:
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"The override {override!r} must look like key=value, as in optimizer.lr=1e-6.")
        try:
            _assign(tree, key.split("."), _load_value(text))
        except (YAMLError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"The override {override!r} cannot be applied: {error}") from error


class _Constructor(SafeConstructor):
    """No option is a date, so `output_dir: 2026-01-31` stays text."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def _load(text: str | bytes) -> Any:
    yaml = YAML(typ="safe", pure=True)  # YAML 1.2: `1e-6` is a number, and a repeated key is an error
    yaml.Constructor = _Constructor
    return yaml.load(text)


def _load_value(text: str) -> Any:
    """A command line has no comments: `Put the answer after ####` is text to its end."""
    unquoted = not text.lstrip().startswith(("'", '"', "[", "{")) and "\n" not in text
    return text if unquoted and re.search(r"(^|\s)#", text) else _load(text)


def describe(error: ValidationError, *prefix: str) -> str:
    return "\n".join(
        f"  {'.'.join(map(str, (*prefix, *item['loc']))) or 'top level'}: {item['msg'].removeprefix('Value error, ')}"
        for item in error.errors()
    )


def _assign(tree: Any, keys: list[str], value: Any) -> None:
    key: Any = int(keys[0]) if isinstance(tree, list) else keys[0]
    if len(keys) == 1:
        tree[key] = value
        return
    if isinstance(tree, dict) and tree.get(key) is None:
        tree[key] = {}
    _assign(tree[key], keys[1:], value)
