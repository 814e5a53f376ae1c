"""Import a package that only some runs need, or say how to install it."""

import importlib
from typing import Any

from megatron_rl.errors import InputError


def import_extra(module: str, *, extra: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{needed_by} needs the package {module}, which cannot be imported ({error}). "
            f"Run: pip install 'megatron-rl[{extra}]'"
        ) from error
