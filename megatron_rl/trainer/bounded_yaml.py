"""Load YAML 1.2 within limits, so that no text can take long or much memory. No error quotes a line of the text."""

import re
from typing import Any

from ruamel.yaml import YAML, YAMLError, events
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError

from megatron_rl.errors import InputError

MAX_BYTES = 256 * 2**10
_MAX_VALUES = 10_000
_MAX_DEPTH = 32
_TOO_DEEP = f"it is nested more than {_MAX_DEPTH} levels deep."
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class _Constructor(SafeConstructor):
    """No option is a date, so `output_dir: 2026-01-31` stays text."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def load(text: str | bytes, *, may_fold: bool = True) -> Any:
    """Return values that share nothing, whatever aliases there were. An `InputError` has a clause with the fault.

    Args:
        may_fold: Whether a value may go on over several lines, which YAML then joins with spaces.
    """
    if len(text) > MAX_BYTES:
        raise InputError(f"it is over the limit of {MAX_BYTES >> 10} KiB.")
    try:
        _check_expanded_size(text, may_fold)
        return plain_copy(_parser().load(text))
    except InputError:
        raise
    except MarkedYAMLError as error:
        # Its own text has an excerpt of the line, and for a repeated key both values.
        problem = str(error.problem).partition(" with value ")[0]
        parts = [(error.context, error.context_mark), (problem, error.problem_mark)]
        said = [f"{what} at line {at.line + 1}, column {at.column + 1}" for what, at in parts if what and at]
        raise InputError(f"{': '.join(said)}.") from None
    except YAMLError as error:
        raise InputError(str(error)) from None
    except (ValueError, LookupError, TypeError, AssertionError):
        raise InputError("a number has too many digits, or a value does not suit its YAML tag or place.") from None


def _parser() -> YAML:
    yaml = YAML(typ="safe", pure=True)  # YAML 1.2: `1e-6` is a number, and a repeated key is an error
    yaml.Constructor = _Constructor
    yaml.composer.warn_double_anchors = False
    return yaml


def _check_expanded_size(text: str | bytes, may_fold: bool) -> None:
    """Count the values and their characters as if every alias were written out, before anything is built."""
    values = characters = 0
    opened: list[tuple[str | None, int, int]] = []  # each unfinished collection's anchor, and the counts before it
    sizes: dict[str | None, tuple[int, int]] = {}
    for event in _parser().parse(text):
        if isinstance(event, events.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in opened):
                raise InputError(f"the alias at line {event.start_mark.line + 1} is inside the value that it names.")
            size = sizes.get(event.anchor, (0, 0))
            values, characters = values + size[0], characters + size[1]
        elif isinstance(event, events.ScalarEvent):
            if not may_fold and event.style not in ("|", ">") and event.start_mark.line != event.end_mark.line:
                raise InputError("YAML would join the lines of a text in it. Give that text an override of its own.")
            sizes[event.anchor] = (1, len(event.value))
            values, characters = values + 1, characters + len(event.value)
        elif isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, values, characters))
            values += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, values_before, characters_before = opened.pop()
            sizes[anchor] = (values - values_before, characters - characters_before)
        if len(opened) > _MAX_DEPTH:
            raise InputError(_TOO_DEEP)
        if values > _MAX_VALUES or characters > MAX_BYTES:
            raise InputError(
                f"with its aliases written out, it is over the limit of {_MAX_VALUES:,} keys and values, or of "
                f"{MAX_BYTES >> 10} KiB."
            )


def plain_copy(value: Any, depth: int = 0) -> Any:
    """Copy a value that stands `depth` levels down, and refuse what a run could not print, tokenize or save."""
    if depth > _MAX_DEPTH:
        raise InputError(_TOO_DEEP)
    if isinstance(value, dict):
        return {plain_copy(key, depth + 1): plain_copy(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [plain_copy(item, depth + 1) for item in value]
    if isinstance(value, int) and value.bit_length() > 64:
        raise InputError("a whole number in it has over 64 bits.")
    if isinstance(value, str):
        # JSON writes an emoji as two escapes, which YAML leaves apart.
        value = value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
        if found := _NOT_TEXT.search(value):
            raise InputError(f"it holds {found[0]!a}: a NUL, half a surrogate pair, or a byte that is not UTF-8.")
    return value
