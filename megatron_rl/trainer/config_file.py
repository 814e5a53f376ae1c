"""Read a run's config from YAML, with `key=value` overrides. Text in an override arrives as typed, or is refused."""

import os
import re
import textwrap
import typing
from collections.abc import Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any

from pydantic import BaseModel, ValidationError

from megatron_rl.errors import InputError
from megatron_rl.terminal import without_passwords
from megatron_rl.trainer import bounded_yaml
from megatron_rl.trainer.config import RunConfig

_QUOTED = re.compile(r""" *(?:'(?:[^'\n\r]|'')*+'|"(?:[^"\\\n\r]|\\.)*+") *""")
_NULL = ("", "~", "null", "Null", "NULL")


def read_config(path: Path, overrides: Sequence[str] = ()) -> RunConfig:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            tree = bounded_yaml.load(file.read(bounded_yaml.MAX_BYTES + 1))
    except (OSError, InputError) as error:
        raise InputError(without_passwords(f"The config {path} cannot be read: {error}")) from None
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
        if not equals or not key or "://" in key:
            shown = without_passwords(override)
            raise InputError(f"The override {shown!r:.200} must look like key=value, as in optimizer.lr=1e-6.")
        try:
            keys = bounded_yaml.plain_copy(key).split(".")
            _assign(tree, keys, bounded_yaml.plain_copy(_value(text, _types(keys)), len(keys)))
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(without_passwords(f"The override of {key!r:.200} cannot be applied: {error}")) from None


def _types(keys: list[str]) -> set[Any]:
    """Return the types that an option takes. Inside a free mapping, such as `loss`, none is known."""
    types: set[Any] = {RunConfig}
    if keys[:2] == ["eval", "sets"] and len(keys) > 3:  # a set has the options of its section
        keys = ["eval", *keys[3:]]
    for key in keys[1:] if keys[:2] in (["eval", "data"], ["eval", "reward"]) else keys:
        sections = [one for one in types if isinstance(one, type) and issubclass(one, BaseModel)]
        if not sections or key not in sections[0].model_fields:
            return set()
        annotation = sections[0].model_fields[key].annotation
        is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
        types = {typing.get_origin(one) or one for one in (typing.get_args(annotation) if is_union else [annotation])}
    return types


def _value(text: str, types: set[Any]) -> Any:
    """YAML would fold lines, cut at ` #` and make a mapping of `Answer: 4`, so it gets only what is meant for it."""
    if _QUOTED.fullmatch(text):
        return bounded_yaml.load(text)
    is_one_path = Path in types and not text.lstrip().startswith("[")
    if is_one_path or (types and types <= {str, Path, NoneType}):
        return None if text in _NULL and (text != "~" or NoneType in types) else text
    is_collection = text.lstrip().startswith(("[", "{"))
    if re.search(r"(^|\s)#", text) and "\n" not in text and not (is_collection and text.rstrip().endswith(("]", "}"))):
        return text
    if is_collection or (types and str not in types):
        return bounded_yaml.load(text, may_fold=False)
    if re.fullmatch(r" *(?![-.]{3}|- *$)[\w.+~-]* *", text):  # perhaps a number, true or null
        value = bounded_yaml.load(text)
        return text if isinstance(value, str) else value
    return text


def _assign(tree: Any, keys: list[str], value: Any) -> None:
    key: Any = int(keys[0]) if isinstance(tree, list) else keys[0]
    if len(keys) == 1:
        tree[key] = value
        return
    if isinstance(tree, dict) and tree.get(key) is None:
        tree[key] = {}
    _assign(tree[key], keys[1:], value)


def describe(error: ValidationError, *prefix: str) -> str:
    """Return a line for each option, of the first twenty that are wrong."""
    faults: dict[str, list[str]] = {}
    for item in error.errors():
        # Where an option takes several types, pydantic adds the name of each to the place.
        keys = [str(key) for key in (*prefix, *item["loc"]) if not re.match(r"constrained-|[\w-]+\[", str(key))]
        faults.setdefault(".".join(keys) or "top level", []).append(item["msg"].removeprefix("Value error, "))
    lines = [without_passwords(f"{where}: {'; or: '.join(said)}") for where, said in list(faults.items())[:20]]
    return textwrap.indent("\n".join(line[:1000] for line in lines), "  ")
