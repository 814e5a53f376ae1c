"""Chat messages, in whichever way a file stores them, as the one form that transformers takes."""

import ast
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import pydantic_core

from megatron_rl.dialect import REASONING_KEYS, Message, is_parts
from megatron_rl.trainer.data.source import HALF_A_PAIR, BadRow, Unpadded

# The arguments of `apply_chat_template` that say what is written, and so are the trainer's to set.
NOT_FOR_TEMPLATES = {"conversation", "messages", "add_generation_prompt", "continue_final_message", "tokenize"}
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
    **{role: role for role in ("system", "developer")},
}
OBJECTS = re.compile(r"""\s*(?:\[\s*)?\{\s*["']""")
_MESSAGE_KEYS = (
    re.compile(rf"""["'](?:role|from)["']\s*:\s*["'](?i:{"|".join(_ROLES)})["']"""),
    re.compile(r"""["'](?:content|value|tool_calls)["']\s*:"""),
)
_MEDIA = {
    name.format(medium): kind
    for medium, kind in {"image": "an image", "video": "a video", "audio": "audio"}.items()
    for name in ("{}", "{}_url", "input_{}")
}
_MEDIA_FIELDS = {*_MEDIA, "type", "url", "path", "data", "source", "mimeType", "detail"}
_LIST_END = re.compile(r"\}\s*\]")
# How OpenAI, ms-swift, slime and axolotl mark an assistant's turn that is only context.
_WEIGHT_KEYS = ("weight", "loss", "step_loss_mask", "train")


class Chat(list[Message]):
    """Messages, with the `tools` and the other variables that their row has for the chat template."""

    def __init__(self, messages: Iterable[Message], variables: Mapping[str, Any]) -> None:
        super().__init__(messages)
        self.variables = variables


class Verbatim(str):
    """A text that its response goes on from, so that no chat template may come between the two."""


Prompt = str | list[Message]


def as_messages(prompt: Prompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """Put a system message first, unless there is one."""
    return (
        [{"role": "system", "content": system}, *messages] if system and messages[0]["role"] != "system" else messages
    )


def parse(text: str, what: str) -> Any:
    """Read what is written as JSON, or as Python or NumPy prints it."""
    try:
        return pydantic_core.from_json(text)
    except ValueError as error:
        complaint = str(error)
    text = text.strip().replace("}\n {", "}, {")  # NumPy puts no commas between the entries of an array
    for spelling in (text, text.replace("} {'", "}, {'")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(spelling)
            break
    else:
        raise BadRow(f"has {what} as text that cannot be parsed", f" ({complaint}).")
    try:
        pydantic_core.to_json(value)
    except ValueError:
        raise BadRow(HALF_A_PAIR) from None
    return value


def from_text(value: Any) -> Any:
    """Parse a message, or a list of them, that is stored as text. Return anything else as it is."""
    if not (isinstance(value, str) and OBJECTS.match(value)):
        return value
    if not all(key.search(value) for key in _MESSAGE_KEYS):
        return value
    try:
        parsed = parse(value, "a list of messages")
    except BadRow:
        if value.lstrip()[0] == "{" or (_LIST_END.search(value) and not value.rstrip().endswith("]")):
            return value  # a text that only starts with messages
        raise
    first = parsed[0] if isinstance(parsed, list) else parsed
    return parsed if isinstance(first, dict) and first.keys() & {"role", "from"} else value


def read_messages(value: Any) -> list[Message] | None:
    """Return None for a value that is no message, and no list of them."""
    if isinstance(value := from_text(value), dict):
        value = _transposed(value) if isinstance(value.get("role", value.get("from")), list) else [value]
    if not (value and isinstance(value, list)):
        return None
    for turn in value:
        if not (isinstance(turn, dict) and isinstance(turn.get("role") or turn.get("from"), str)):
            return None
    return list(map(_message, value))


def _transposed(columns: dict[str, Any]) -> list[Message] | None:
    """`datasets` stores a sequence of objects as an object of lists."""
    try:
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    except (TypeError, ValueError):
        return None


def _message(turn: Message) -> Message:
    if len(turn) == 2 and turn.get("role") in ("user", "assistant", "system") and type(turn.get("content")) is str:
        return turn
    # A template would take a key that is there as given, even with a null or an empty list.
    message = {key: value for key, value in turn.items() if value is not None}
    speaker = message.pop("role", None) or message.pop("from")
    if speaker.lower() not in _ROLES and not turn.get("role"):
        raise BadRow("has a message from an unknown speaker", f", {speaker!r:.40}. Use human, gpt, system or tool.")
    role, content = _ROLES.get(speaker.lower(), speaker), message.pop("content", message.pop("value", None))
    calls = message.pop("tool_calls", None)
    if speaker == "function_call":
        content, calls = None, content
    if isinstance(calls, str):
        calls = parse(calls, "tool_calls") if calls.strip() else None
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        wrap = speaker == "function_call"
        message["tool_calls"] = [{"type": "function", "function": call} if wrap else call for call in calls]
    _refuse_media(content, is_any_json=role == "tool")
    if role != "tool" or is_parts(content):  # a tool may answer with any JSON
        content = _content(content, message, role)
    return {"role": role, "content": content, **message}


def _refuse_media(content: Any, *, is_any_json: bool) -> None:
    """A chat template would write a placeholder for such a part, and the model would never see what it holds."""
    for part in content if isinstance(content, list) else [] if is_any_json else [content]:
        if isinstance(part, dict):
            keys = [key for key, value in part.items() if value is not None]
            if is_any_json and not _MEDIA_FIELDS.issuperset(keys):
                continue  # a record that speaks of media, such as a search result
            names = map(str, (part.get("type"), *([] if is_any_json else keys)))
            if kind := next((_MEDIA[name] for name in names if name in _MEDIA), None):
                raise BadRow(f"has a message whose content is not text but {kind}", ". Only text is supported.")


def _content(content: Any, message: Message, role: str) -> Any:
    """Return text, or several text parts, between which a template may put something. Reasoning goes to `message`."""
    if isinstance(content, str | None):
        return content
    if type(content) in (int, float) and content == content:
        return str(content)
    texts = []
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type", "text" if "text" in part else None) if isinstance(part, dict) else None
        if kind in ("text", "input_text", "output_text") and isinstance(part.get("text"), str | None):
            texts.append(part.get("text") or "")
        elif kind in REASONING_KEYS and role == "assistant" and isinstance(part.get(kind), str):
            message["reasoning_content"] = message.get("reasoning_content", "") + part[kind]
        else:
            raise BadRow("has a message whose content is not text", f": {part!r:.60}.")
    if len(texts) < 2 or role == "assistant":
        return "".join(texts)
    return [{"type": "text", "text": text} for text in texts]


def without_nulls(value: Any) -> Any:
    """Remove the keys with which Arrow has padded objects."""
    if isinstance(value, dict):
        keep = isinstance(value, Unpadded)
        return {key: without_nulls(inner) for key, inner in value.items() if keep or inner is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def is_blank(content: Any) -> bool:
    if isinstance(content, str):
        return not content or content.isspace()
    return content is None or (is_parts(content) and all(is_blank(part["text"]) for part in content))


def has_gap(messages: list[Message]) -> bool:
    """A tool's output may well be empty, and an empty system message turns off the template's own."""
    all_blank = True
    for turn in messages:
        blank = is_blank(content := turn["content"]) and "tool_calls" not in turn
        if blank and (content is None or turn["role"] in ("user", "assistant")):
            return True
        all_blank &= blank
    return all_blank


def without_weight(turn: Message) -> Message:
    return {key: value for key, value in turn.items() if key not in _WEIGHT_KEYS}


def is_trained(turn: Message) -> bool:
    return turn["role"] == "assistant" and not any(turn.get(key) in (0, "0", "false") for key in _WEIGHT_KEYS)
