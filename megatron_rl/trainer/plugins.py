"""Turn names in a config into objects: the shipped ones by short name, and the user's own by `module:name`."""

import dataclasses
import inspect
import os
import pkgutil
import sys
import typing
from collections.abc import Mapping
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from megatron_rl import losses
from megatron_rl.config import checked_number
from megatron_rl.errors import InputError, suggest
from megatron_rl.trainer.config_file import describe
from megatron_rl.trainer.reward_script import import_fault

LOSSES = {
    "grpo": losses.GRPOLoss,
    "gspo": losses.GSPOLoss,
    "cispo": losses.CISPOLoss,
    "sapo": losses.SAPOLoss,
    "opmd": losses.OPMDLoss,
    "gkd": losses.GKDLoss,
    "sft": losses.SFTLoss,
    "dpo": losses.DPOLoss,
    "value": losses.ValueLoss,
    "sum": losses.WeightedSum,
}
CORRECTIONS = {"opsm": losses.OPSM, "importance_sampling": losses.ImportanceSampling}


def find(where: str, name: Any, shipped: Mapping[str, Any]) -> Any:
    if not isinstance(name, str):
        raise InputError(f"{where} must be one name, such as module:name, and not a {type(name).__name__}.")
    if name in shipped:
        return shipped[name]
    if ":" not in name:
        raise InputError(f"{where}={name!r} is not known. {suggest(name, shipped)} Name your own as module:name.")
    if os.getcwd() not in sys.path:  # an installed command, unlike a script, does not look there
        sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        raise InputError(f"{where}={name!r} cannot be imported: {import_fault(error)}") from error


def build_loss(options: Mapping[str, Any], where: str = "loss") -> losses.LossBase:
    loss = _build(where, {"name": "grpo", **options}, LOSSES, losses.LossBase)
    if type(loss) is not losses.WeightedSum or "chosen" not in loss.requires:
        return loss
    # A supervised term must not imitate a file's rejected responses.
    terms = [
        (weight, dataclasses.replace(term, chosen_only=True) if isinstance(term, losses.SFTLoss) else term)
        for weight, term in loss.terms
    ]
    return losses.WeightedSum(terms=terms)


def _build(where: str, options: Any, shipped: Mapping[str, Any], base: type) -> Any:
    if not isinstance(options, Mapping) or "name" not in options:
        raise InputError(f"{where} must be a mapping with a name, such as {{name: {next(iter(shipped))}, ...}}.")
    arguments = dict(options)
    cls = find(f"{where}.name", arguments.pop("name"), shipped)
    if isinstance(cls, base) and not arguments:
        return cls
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise InputError(f"{where}.name={options['name']!r} is not a subclass of {base.__name__}.")
    parameters = inspect.signature(cls).parameters
    types = typing.get_type_hints(cls) if dataclasses.is_dataclass(cls) else {}
    if cls is losses.WeightedSum and "terms" in arguments:
        arguments["terms"] = _terms(f"{where}.terms", arguments["terms"])
    for key, value in arguments.items():
        if key not in parameters and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            nearest = suggest(str(key), ["name", *parameters])
            raise InputError(f"{where}: {cls.__name__} has no option {key!r}. {nearest}")
        if isinstance(value, bool) and key in parameters and _takes_number(parameters[key]):
            raise InputError(f"{where}.{key}: Input should be a number, not {str(value).lower()}")
        arguments[key] = _convert(f"{where}.{key}", value, types.get(key, Any))
    try:
        return cls(**arguments)
    except TypeError as error:
        raise InputError(f"{where}: {error}") from error


def _takes_number(parameter: inspect.Parameter) -> bool:
    """Also for a class that is no dataclass, whose arguments are passed on unconverted."""
    if parameter.annotation is parameter.empty:
        return type(parameter.default) in (int, float)
    return parameter.annotation in (int, float, int | None, float | None, "int", "float", "int | None", "float | None")


def _terms(where: str, terms: Any) -> list[tuple[float, losses.LossBase]]:
    if not isinstance(terms, list) or not all(isinstance(term, dict) and "name" in term for term in terms):
        raise InputError(f"{where} must be a list, such as [{{name: grpo}}, {{name: sft, weight: 0.1}}].")
    options = [dict(term) for term in terms]
    return [
        (_convert(f"{where}.{at}.weight", term.pop("weight", 1.0), float), build_loss(term, f"{where}.{at}"))
        for at, term in enumerate(options)
    ]


def _convert(where: str, value: Any, annotation: Any) -> Any:
    if annotation == tuple[losses.Correction, ...]:
        if not isinstance(value, list):
            raise InputError(f"{where} must be a list, such as [{{name: opsm, delta: 0.1}}].")
        return tuple(_build(f"{where}.{at}", item, CORRECTIONS, losses.Correction) for at, item in enumerate(value))
    try:
        adapter = TypeAdapter(tuple[annotation], config=ConfigDict(arbitrary_types_allowed=True))
        return checked_number(value, adapter.validate_python((value,))[0])
    except ValidationError as error:
        raise InputError(describe(error, where).strip().replace(f"{where}.0", where)) from None
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None
