"""Lists of chat messages: recognize them, also where they are stored as text, and check them."""

import ast
import re
from typing import Any

import pydantic_core

from megatron_rl.trainer.data.source import HALF_A_PAIR, BadRow

Message = dict[str, Any]
_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")
_KEYS = [re.compile(rf"""["']{key}["']\s*:""") for key in ("role", "content")]
_LIST_END = re.compile(r"\}\s*\]")


def from_text(value: Any) -> Any:
    """Parse messages that are written as JSON, or as Python or NumPy prints them. Return anything else as it is."""
    if not (isinstance(value, str) and _LIST_OF_OBJECTS.match(value) and all(key.search(value) for key in _KEYS)):
        return value
    try:
        return pydantic_core.from_json(value)
    except ValueError as error:
        complaint = str(error)
    try:
        messages = ast.literal_eval(value.strip().replace("}\n {", "}, {"))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if _LIST_END.search(value) and not value.rstrip().endswith("]"):
            return value  # a text that only starts with such a list
        raise BadRow("has a list of messages as text that cannot be parsed", f" ({complaint}).") from None
    try:
        pydantic_core.to_json(messages)
    except ValueError:
        raise BadRow(HALF_A_PAIR) from None
    return messages


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, dict) and isinstance(turn.get("role"), str) and ("content" in turn or "tool_calls" in turn)
        for turn in value
    )


def is_answered(value: Any) -> bool:
    return is_chat(value) and len(value) > 1 and value[-1]["role"] == "assistant" != value[-2]["role"]


def is_blank(content: Any) -> bool:
    """Whether a text, or a list of parts, has nothing in it."""
    if isinstance(content, list):
        return all(map(is_blank, content))
    if isinstance(content, dict) and content.get("type") == "text":
        return is_blank(content.get("text"))
    return content is None or (isinstance(content, str) and (not content or content.isspace()))


def has_gap(messages: list[Message]) -> bool:
    """A template would write a null as `None`. Only the user must say something: a tool's output may well be empty."""
    all_blank = True
    for turn in messages:
        content = turn.get("content")
        blank = is_blank(content) and not turn.get("tool_calls")
        if blank and (content is None or turn["role"] == "user"):
            return True
        all_blank &= blank
    return all_blank
