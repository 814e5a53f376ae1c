"""Turn a record into a row, or say why it cannot be used."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from megatron_rl.dialect import Message
from megatron_rl.trainer.answers.labels import label_items
from megatron_rl.trainer.attempts import label_fault
from megatron_rl.trainer.data.columns import Columns, column
from megatron_rl.trainer.data.config import DataConfig
from megatron_rl.trainer.data.messages import (
    NOT_FOR_TEMPLATES,
    OBJECTS,
    Chat,
    Prompt,
    Verbatim,
    as_messages,
    has_gap,
    is_blank,
    is_trained,
    parse,
    read_messages,
    with_system,
    without_nulls,
    without_weight,
)
from megatron_rl.trainer.data.source import BadRow, Record, Source

_NUMBER_WITH_COMMA = re.compile(r"\s*-?\d[\d.\s]*,\d+\s*")


class NotImitated(BadRow):
    """The file itself says to leave the row out, so it is counted and never stops a run."""


class Reply(NamedTuple):
    """Messages that follow a prompt. The first and the last are the assistant's."""

    prompt: Prompt
    messages: list[Message]


@dataclass(frozen=True)
class Row:
    """Attributes:
    response: The content of the last message of the ready-made response.
    demonstration: The turns to imitate, and what comes before them.
    pair: The chosen reply and the rejected one, which have one prompt.
    """

    where: str
    prompt: Prompt
    teacher_prompt: Prompt | None
    label: Any
    response: str | None
    columns: dict[str, Any]
    demonstration: Reply | None = None
    pair: tuple[Reply, Reply] | None = None


class RowReader:
    def __init__(self, config: DataConfig, source: Source, columns: Columns, reward: str | None) -> None:
        self._config, self.source, self.columns, self._reward = config, source, columns, reward

    def row(self, index: int) -> Row:
        record = self.source.read(index)
        assert isinstance(record, dict)
        prompt, teacher_prompt, label, demonstration, pair = self.read(record)
        response = demonstration and (demonstration.messages[-1]["content"] or "")
        return Row(self.source.where(index), prompt, teacher_prompt, label, response, record, demonstration, pair)

    def read(self, record: Record) -> tuple[Prompt, Prompt | None, Any, Reply | None, tuple[Reply, Reply] | None]:
        """Return the prompt, the teacher's prompt, the label, the demonstration and the pair, or raise `BadRow`."""
        columns, pair, demonstration, teacher_prompt = self.columns, None, None, None
        if columns.vote and columns.is_voted_down(record):
            raise NotImitated(f"the response is voted down by {columns.vote!r}")
        prompt = self._prompt(record, columns.prompt)
        for tag in columns.media_tags:
            if tag in str(prompt):
                raise BadRow(f"the prompt has {tag}, which marks a place for media", ". Only text is supported.")
        if columns.response:
            demonstration = self._reply(record, columns.response, prompt)
            if columns.rejected:
                rejected = self._reply(record, columns.rejected, prompt)
                pair = _pair(demonstration, Reply(rejected.prompt, list(map(without_weight, rejected.messages))))
                prompt, demonstration = pair[0].prompt, pair[0]
            demonstration = self._imitated(demonstration)
        if columns.teacher_prompt:
            teacher_prompt = self._prompt(record, columns.teacher_prompt)
            if demonstration and len(demonstration.messages) > 1:
                raise BadRow("a response of several turns cannot follow a teacher's prompt")
        label = self._label(record, columns.read_label) if columns.read_label else None
        return prompt, teacher_prompt, label, demonstration, pair

    def _value(self, record: Record, key: str | None) -> Any:
        value = column(record, key) if key else None
        if value != value:  # pandas writes NaN for a missing value
            return None
        is_padded = isinstance(value, list | dict) and (self.source.pads_objects or self.columns.are_padded)
        return without_nulls(value) if is_padded else value

    def _prompt(self, record: Record, key: str) -> Prompt:
        value = self._value(record, key)
        if (messages := read_messages(value)) is None:
            return self._in_context(record, self._text_prompt(record, key, value))
        if messages[-1]["role"] == "assistant":
            # A whole conversation loses its answer. In `prompt`, that turn may be one that is meant to be continued.
            if key.lower() == "prompt" or not (start := _last_answer(messages)):
                raise BadRow(f"{key!r} ends in an assistant turn", ", which would give the answer away.")
            messages = messages[:start]
        return self._in_context(record, self._checked(messages, key))

    def _text_prompt(self, record: Record, key: str, text: Any) -> Prompt:
        columns = self.columns
        if key == "chosen" and isinstance(text, str) and isinstance(other := column(record, "rejected"), str):
            return _shared_start(text, other)
        if key == columns.prompt and columns.history and isinstance(text, str | None):
            if not is_blank(context := self._value(record, columns.context)):
                text = str(context) if is_blank(text) else f"{text}\n{context}"
            if not is_blank(text) and (history := self._history(record)):
                return self._checked([*history, *as_messages(text)], key)
        if text is None:
            raise BadRow(f"{key!r} is missing")
        if is_blank(text):
            raise BadRow(f"{key!r} is empty")
        if not isinstance(text, str):
            raise BadRow(f"{key!r} must be text or a list of messages", f", not {text!r:.60}.")
        return text

    def _history(self, record: Record) -> list[Message]:
        history = self._value(record, self.columns.history)
        if isinstance(history, str) and history.lstrip().startswith("["):
            history = parse(history, "'history'")
        if not isinstance(history, list):
            return []
        if messages := read_messages(history):
            return messages
        if not all(map(_is_exchange, history)):
            raise BadRow("'history' must be a list of [question, answer] pairs", f", not {history!r:.60}.")
        roles = ("user", "assistant")
        return [{"role": role, "content": text} for one in history for role, text in zip(roles, one, strict=True)]

    def _checked(self, messages: list[Message], key: str) -> list[Message]:
        if has_gap(messages):
            raise BadRow(f"{key!r} has an empty message")
        if not self._config.chat_template:
            raise BadRow("a list of messages needs data.chat_template=true")
        return messages

    def _in_context(self, record: Record, prompt: Prompt) -> Prompt:
        """Add the row's system message, and its variables for the chat template."""
        if isinstance(prompt, Verbatim) or not self.columns.add_to_prompt(record):
            return prompt
        system = self._value(record, self.columns.system)
        if isinstance(system, str) and not is_blank(system):
            prompt = with_system(as_messages(prompt), system)
        variables = self._variables(record)
        if tools := self._tools(record):
            variables = {"tools": tools} | variables
        return Chat(as_messages(prompt), variables) if variables else prompt

    def _variables(self, record: Record) -> dict[str, Any]:
        variables = self._value(record, self.columns.variables)
        if isinstance(variables, str):
            variables = None if is_blank(variables) else parse(variables, "'chat_template_kwargs'")
        if not variables:
            return {}
        if not (isinstance(variables, dict) and NOT_FOR_TEMPLATES.isdisjoint(variables)):
            raise BadRow("'chat_template_kwargs' must be an object of template variables", f", not {variables!r:.60}.")
        if "chat_template" in variables:  # a template is a program
            raise BadRow("'chat_template_kwargs' may not choose the chat_template")
        return {name: value for name, value in variables.items() if value is not None}

    def _tools(self, record: Record) -> list[Any]:
        tools = self._value(record, self.columns.tools) or []
        tools = tools if isinstance(tools, list) else [tools]
        tools = [parse(one, "tools") if isinstance(one, str) and OBJECTS.match(one) else one for one in tools]
        tools = [tool for one in tools for tool in (one if isinstance(one, list) else [one])]
        # A column of the tools' names is for a rollout function, since a template takes only schemas.
        return tools if any(isinstance(tool, dict) for tool in tools) else []

    def _reply(self, record: Record, key: str, prompt: Prompt) -> Reply:
        value = self._value(record, key)
        messages, is_own = read_messages(value), key == self.columns.prompt
        if messages and not is_own and messages[0]["role"] != "assistant":
            messages = self._after(prompt, messages, is_text=isinstance(value, str))
        if messages is None:
            if isinstance(prompt, Verbatim) and key in ("chosen", "rejected") and isinstance(value, str):
                value = value.removeprefix(prompt)
            messages = read_messages({"role": "assistant", "content": value})
            assert messages
        elif messages[0]["role"] != "assistant" or is_own:  # a conversation, with its own prompt
            while self._config.train_on == "all_turns" and len(messages) > 2 and messages[-1]["role"] != "assistant":
                messages = messages[:-1]
            if not (start := _last_answer(messages)):
                raise BadRow(f"{key!r} must end in the assistant's answer to a message")
            prompt, messages = self._in_context(record, self._checked(messages[:start], key)), messages[start:]
        if messages[-1]["role"] != "assistant" or has_gap(messages):
            raise BadRow(f"{key!r} must be text or the assistant's messages", f", not {value!r:.60}.")
        if not self._config.chat_template and (len(messages) > 1 or "tool_calls" in messages[0]):
            raise BadRow("a response with tool_calls or several turns needs data.chat_template=true")
        return Reply(prompt, messages)

    def _after(self, prompt: Prompt, messages: list[Message], *, is_text: bool) -> list[Message] | None:
        """Return the whole conversation of a response that has questions in it, and may repeat the prompt's.

        Text that only looks like a conversation is the response itself, for which this returns None.
        """
        asked = as_messages(prompt)
        system = asked[:1] if asked[0]["role"] == "system" != messages[0]["role"] else []
        question = next((turn["content"] for turn in asked if turn["role"] == "user"), None)
        if any(turn["content"] == question for turn in messages) or (isinstance(prompt, str) and self.columns.rejected):
            return [*system, *messages]  # as in TRL, a pair's conversations take the place of a text prompt
        return None if is_text and isinstance(prompt, str) else [*asked, *messages]

    def _imitated(self, reply: Reply) -> Reply:
        if self._config.train_on == "all_turns" and isinstance(reply.prompt, list):
            roles = [turn["role"] for turn in reply.prompt]
            asked = roles.index("user") if "user" in roles else len(roles)  # a greeting answers nothing
            reply = _split(reply, [*roles, "assistant"].index("assistant", asked))
        if not any(map(is_trained, reply.messages)):
            raise NotImitated("the response has a weight of 0")
        return reply

    def _label(self, record: Record, key: str) -> Any:
        label = column(record, key)
        if label is None:
            raise BadRow(f"{key!r} is missing")
        if self.source.decimal_comma and _NUMBER_WITH_COMMA.fullmatch(str(label)):
            raise BadRow(
                f"{key!r} has a comma that may be a decimal mark",
                f": {label!r}. In a file with semicolons, write numbers as 1234.5.",
            )
        if self._reward != "none" and not isinstance(label, list) and (is_blank(label) or label != label):
            raise BadRow(f"{key!r} is blank")
        if self.columns.has_label_lists and isinstance(label, str) and label.lstrip().startswith("["):
            label = label_items(label, may_be_interval=False)
        if fault := label_fault(self._reward or "none", label):
            raise BadRow(fault, f", not {label!r:.60}. Set data.label_key, or choose another reward.name.")
        return label


def _last_answer(messages: list[Message]) -> int:
    """Where the assistant's messages start with which the conversation ends. It is 0 if they answer nothing."""
    at = len(messages)
    while at and messages[at - 1]["role"] == "assistant":
        at -= 1
    return at if at < len(messages) else 0


def _is_exchange(value: Any) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [str, str]


def _split(reply: Reply, at: int) -> Reply:
    """Make the first `at` messages the prompt."""
    messages = [*as_messages(reply.prompt), *reply.messages]
    prompt = Chat(messages[:at], reply.prompt.variables) if isinstance(reply.prompt, Chat) else messages[:at]
    return Reply(prompt, messages[at:])


def _pair(chosen: Reply, rejected: Reply) -> tuple[Reply, Reply]:
    """Two whole conversations have as their prompt all that they share."""
    if chosen.prompt == rejected.prompt:
        return chosen, rejected
    both = [[*as_messages(reply.prompt), *reply.messages] for reply in (chosen, rejected)]
    at = _common_length(*both)
    if not at or any(messages[at]["role"] != "assistant" for messages in both):
        raise BadRow("the chosen and the rejected response answer different prompts")
    return _split(chosen, at), _split(rejected, at)


def _common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Of the start that the two share, which leaves something of each."""
    most = max(min(len(first), len(second)) - 1, 0)
    return next((at for at in range(most) if first[at] != second[at]), most)


def _shared_start(chosen: str, rejected: str) -> Verbatim:
    """The prompt that two whole texts imply. It ends after a word, so that its tokens are those of both texts."""
    at = _common_length(chosen, rejected)
    if not all(text[at : at + 1].isspace() for text in (chosen, rejected)):
        while at and not (last := chosen[at - 1]).isspace() and (last.isascii() or last.lower() != last.upper()):
            at -= 1
    if is_blank(start := chosen[:at]):
        raise BadRow("'chosen' and 'rejected' start with no common prompt", ". Set data.prompt_key.")
    return Verbatim(start.rstrip(" "))
