"""Write messages as a tokenizer's chat template does, and read the model's text as a message."""

import inspect
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from transformers.utils.chat_parsing import ResponseParser, parse_response

from megatron_rl.dialect import REASONING_KEYS, Dialect, Message
from megatron_rl.errors import InputError
from megatron_rl.rollout.chat import syntax
from megatron_rl.rollout.chat.protocol import ApiError

_QUESTION, _MARK = "TheQuestionIsHere", "TheTurnEndsHere"
_ASK = {"role": "user", "content": _QUESTION}
_ARGUMENTS = {"key": "value"}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "the_probe", "description": "A tool", "parameters": _SCHEMA}}]
_IDS = ("123456789", "functions.the_probe:0")  # Mistral's templates insist on nine characters, and Kimi's hold the name
_PROMPT_END = 500  # characters, of which the parser reads what the template has written of the model's turn
_UNREADABLE = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


class ChatFormat:
    """Args:
    chat_template: In place of the tokenizer's.
    response_template: transformers' description of a reply. Without one, the chat template decides.
    """

    def __init__(self, tokenizer: Any, chat_template: str | None, response_template: dict[str, Any] | None) -> None:
        self._tokenizer, self._chat_template, self._given = tokenizer, chat_template, response_template
        self._dialect = Dialect(lambda messages: self._write(messages, {"tools": _TOOLS}, asking=False), json.loads)
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"documents", "kwargs"}
        self.reserved_variables, self.eos_token_id = {"messages", *arguments}, tokenizer.eos_token_id
        known = str(chat_template or tokenizer.chat_template), tokenizer.get_added_vocab()
        marked = (one for one in syntax.REASONING if any(one.field["open"] in place for place in known))
        self._reasoning = next(marked, None)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def prompt(self, messages: list[Message], variables: Mapping[str, Any], *, asking: bool = True) -> str:
        try:
            return self._write(list(map(self._dialect, messages)), variables, asking=asking)
        except Exception as error:  # a template is a program, and may raise anything
            raise ApiError(f"The chat template refuses the messages: {error!s:.300}", param="messages") from error

    def following(self, messages: list[Message], at: int, variables: Mapping[str, Any], ends: list[str]) -> str | None:
        """Return the prompt's text after the model's turn `messages[at]`, from the mark that ends that turn.

        Templates rewrite the model's earlier turns, or refuse what it wrote, so they are given stand-ins for those.

        Args:
            ends: The texts of the tokens with which the model may end a turn.

        Returns:
            None if the template does not show where the turn ends.
        """
        earlier = [_stand_in(one, "Text") if one["role"] == "assistant" else one for one in messages[:at]]
        turn = _stand_in(messages[at], _MARK)
        _, *after = self.prompt([*earlier, turn, *messages[at + 1 :]], variables).split(_MARK)
        if len(after) != 1:
            return None
        if "tool_calls" not in turn:
            return after[0]
        closing = self.prompt([_ASK, turn], variables, asking=False).rpartition(_MARK)[2]
        closing = closing[: min((closing.index(end) for end in ends if end in closing), default=len(closing))]
        return after[0][len(closing) :] if after[0].startswith(closing) else None

    def check_takes_tools(self) -> None:
        if self._tools_fault:
            raise ApiError(self._tools_fault, param="tools")

    def read(self, text: str, prompt: str, tools: list[dict[str, Any]] | None) -> Message:
        """Return the model's `text` as a message. Calls are read only with `tools`, and a malformed one stays text."""
        for template in (self._with_calls if tools else None, self._without_calls):
            with suppress(*_UNREADABLE):
                if template:
                    return _message(parse_response(text, template, prefix=prompt[-_PROMPT_END:], tools=_typed(tools)))
        return {"role": "assistant", "content": text}

    def _write(self, messages: list[Message], variables: Mapping[str, Any], *, asking: bool) -> str:
        options = {**variables, "chat_template": self._chat_template, "add_generation_prompt": asking}
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)

    @cached_property
    def _tools_fault(self) -> str | None:
        if _TOOLS[0]["function"]["name"] not in self.prompt([_ASK], {"tools": _TOOLS}):  # type: ignore[index]
            return (
                "The model's chat template leaves out `tools`. Give Episode.serve a chat_template that writes them, or "
                "use an agent that describes its tools in the prompt."
            )
        if self._with_calls is None:
            return (
                "No parser is known for the tool calls of the model's chat template. Give Episode.serve a "
                f"response_template. The known syntaxes are those of {'; '.join(syntax.CALLS)}."
            )
        return None

    @cached_property
    def _without_calls(self) -> dict[str, Any]:
        if self._given is None:
            return syntax.response_template(self._reasoning, None)
        return self._given | {
            "fields": {name: one for name, one in self._given["fields"].items() if name != "tool_calls"}
        }

    @cached_property
    def _with_calls(self) -> dict[str, Any] | None:
        if self._given is not None:
            return self._given if "tool_calls" in self._given["fields"] else None
        function = {"name": "the_probe", "arguments": json.dumps(_ARGUMENTS)}
        for name in _IDS:
            calls = [{"id": name, "type": "function", "function": function}]
            turn = {"role": "assistant", "content": None, "tool_calls": calls}
            with suppress(ApiError):
                written = self.prompt([_ASK, turn], {"tools": _TOOLS}, asking=False).rpartition(_QUESTION)[2]
                for one in syntax.CALLS.values():
                    with suppress(*_UNREADABLE):
                        [call] = _message(parse_response(written, syntax.response_template(None, one), prefix=""))[
                            "tool_calls"
                        ]
                        if call["function"] == function:
                            return syntax.response_template(self._reasoning, one)
        return None


def chat_format(tokenizer: Any, chat_template: str | None, response_template: dict[str, Any] | None) -> ChatFormat:
    """Return the format that all episodes with these arguments share, since it learns by trying the template."""
    if not (chat_template or tokenizer.chat_template):
        raise InputError("The tokenizer has no chat template. Give Episode.serve a chat_template.")
    given = response_template or tokenizer.response_template
    return _shared(tokenizer, str(tokenizer.chat_template), chat_template, json.dumps(given))


@lru_cache(maxsize=16)
def _shared(tokenizer: Any, own_template: str, chat_template: str | None, response_template: str) -> ChatFormat:
    """`own_template` only keys the cache, as a tokenizer's template can be replaced."""
    if (given := json.loads(response_template)) is not None:
        try:
            ResponseParser(given, prefix="")
        except ValueError as error:
            raise InputError(f"The response_template cannot be used: {error}") from error
    return ChatFormat(tokenizer, chat_template, given)


def _stand_in(message: Message, last_text: str) -> Message:
    """Return a turn that calls the same tools, and in which `last_text` is the last thing that the model chose."""
    if "tool_calls" not in message:
        return {"role": "assistant", "content": last_text}
    values = ["Text"] * (len(message["tool_calls"]) - 1) + [last_text]
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps({"key": value})}}
        for call, value in zip(message["tool_calls"], values, strict=True)
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def _typed(tools: list[dict[str, Any]] | None) -> Any:
    """The parser casts an argument to its schema's type, but does not follow the reference to a nested model."""
    return json.loads(json.dumps(tools), object_hook=lambda one: {"type": "object", **one} if "$ref" in one else one)


def _message(parsed: dict[str, Any]) -> Message:
    calls = []
    for call in parsed.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"].get("arguments", {})
        if not (name and isinstance(name, str) and isinstance(arguments, dict)):
            raise ValueError("A call needs a name and an object of arguments.")
        function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}
        "".join(function.values()).encode()  # an escape may have been half of a surrogate pair
        calls.append({"id": call.get("id"), "type": "function", "function": function})
    content, reasoning = parsed.get("content") or "", next(filter(None, map(parsed.get, REASONING_KEYS)), None)
    message = {"role": "assistant", "content": (content.strip() or None) if calls else content.lstrip()}
    return message | ({"reasoning_content": reasoning} if reasoning else {}) | ({"tool_calls": calls} if calls else {})
