"""Write prompts and the assistant's turns as the model's chat template does, with each marker once."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from megatron_rl.dialect import Dialect, Message
from megatron_rl.errors import InputError
from megatron_rl.trainer.data.config import DataConfig
from megatron_rl.trainer.data.messages import Chat, Prompt, Verbatim, as_messages, is_trained, parse, with_system
from megatron_rl.trainer.data.rows import Reply
from megatron_rl.trainer.data.source import BadRow
from megatron_rl.trainer.data.thinking import TURNED_OFF, continue_thinking, with_reasoning, without_marks

_QUESTION, _PLACEHOLDER = "TheQuestionGoesHere", "TheResponseGoesHere"
_ASK = [{"role": "user", "content": _QUESTION}]
_ANSWER = {"role": "assistant", "content": _PLACEHOLDER}


class Template:
    """Its methods raise `BadRow` for a row that the chat template refuses."""

    def __init__(self, config: DataConfig, tokenizer: Any) -> None:
        if config.chat_template and tokenizer.chat_template is None:
            raise InputError("The model's tokenizer has no chat template. Set data.chat_template=false.")
        self._config, self.tokenizer = config, tokenizer
        self._bos, self._eos = tokenizer.bos_token or "", tokenizer.eos_token or ""
        self._added = tokenizer.added_tokens_decoder
        self._dialect = Dialect(
            lambda messages: self._render(messages, {}), lambda text: parse(text, "a call's arguments")
        )

    def is_plain(self, prompt: Prompt) -> bool:
        """Whether the prompt is text to which the tokenizer adds its own start, as no chat template has."""
        return not self._config.chat_template or isinstance(prompt, Verbatim)

    def prompt_text(self, prompt: Prompt) -> str:
        if isinstance(prompt, str) and self.is_plain(prompt):
            system, start = self._config.system_prompt, self._bos if prompt.startswith(self._bos) else ""
            return f"{start}{system}\n{prompt.removeprefix(start)}" if system else prompt
        if isinstance(prompt, str) and self._is_written(prompt):
            return prompt
        messages, variables = self._conversation(prompt, [])
        text = self._render(messages, variables, asking=True)
        if variables.get("tools") and text == self._render(messages, {**variables, "tools": None}, asking=True):
            raise BadRow("the chat template leaves out the row's tools", ". Set data.tools_key=null to go without.")
        return text

    def turns(self, reply: Reply) -> Iterator[tuple[str, str]]:
        """Yield, for each turn that is trained, the text that the model reads and the one that it is to write."""
        first = self.prompt_text(reply.prompt)
        if isinstance(reply.prompt, str) and (self.is_plain(reply.prompt) or self._is_written(reply.prompt)):
            message, *others = map(with_reasoning, reply.messages)
            if others or "tool_calls" in message:
                raise BadRow("a response with tool_calls or several turns needs a prompt of messages")
            end = self._eos if self.is_plain(reply.prompt) else self.end_token
            yield first, self._finished(first, self._without_markers(message["content"], end), message, end)
            return
        messages, variables = self._conversation(reply.prompt, reply.messages)
        start = len(messages) - len(reply.messages)
        for at in filter(lambda at: is_trained(messages[at]), range(start, len(messages))):
            asked = first if at == start else self._render(messages[:at], variables, asking=True)
            yield asked, self._turn(messages[:at], messages[at], variables, asked)

    @cached_property
    def end_token(self) -> str:
        """The token with which the assistant ends a turn."""
        with suppress(BadRow):
            if self._config.chat_template:
                return self._ending(self._render([*_ASK, _ANSWER], {}).rpartition(_PLACEHOLDER)[2])[1]
        return self._eos

    def tokens(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _is_written(self, text: str) -> bool:
        """Whether a file's text has been through the chat template already."""
        if not self._handover:
            return False
        start = text.lstrip()
        return (
            without_marks(text).rstrip().endswith(self._handover)
            or start.removeprefix(self._bos).lstrip().startswith(self._openers)
            or bool(self._bos and start.startswith(self._bos) and self._handover in text)
        )

    @cached_property
    def _example(self) -> str:
        """The prompt that the template writes for a made-up question, or no text if it refuses."""
        with suppress(BadRow):
            return self._render(_ASK, {}, asking=True)
        return ""

    @cached_property
    def _openers(self) -> tuple[str, ...]:
        """The tokens other than BOS that the template writes before a question."""
        before = self.tokens(self._example.partition(_QUESTION)[0])
        names = [self._added[one].content for one in before if one in self._added and self._added[one].special]
        return tuple(name for name in names if name != self._bos)

    @cached_property
    def _handover(self) -> str:
        """What the template writes between a question and its answer, if that is more than a word."""
        after = without_marks(self._example.rpartition(_QUESTION)[2]).strip()
        return after if any(token in self._added for token in self.tokens(after)) else ""

    def _conversation(self, prompt: Prompt, reply: list[Message]) -> tuple[list[Message], Mapping[str, Any]]:
        messages = list(map(self._dialect, [*as_messages(prompt), *reply]))
        for at, message in enumerate(messages):
            if isinstance(content := message["content"], str):
                if message["role"] == "assistant":
                    message["content"] = self._without_markers(content, self.end_token)
                elif not at and self._example.lstrip().startswith(self._bos):
                    message["content"] = content.removeprefix(self._bos)
        return with_system(messages, self._config.system_prompt), prompt.variables if isinstance(prompt, Chat) else {}

    def _without_markers(self, content: str, end: str) -> str:
        """Take from an assistant's text the tokens that start a sequence and end a turn, which are written for it."""
        content = content.removeprefix(self._bos)
        stop = len(content.rstrip())
        while mark := next((mark for mark in (end, self._eos) if mark and content.endswith(mark, 0, stop)), None):
            stop -= len(mark)
            while stop and content[stop - 1].isspace():
                stop -= 1
        return content[:stop] if stop < len(content.rstrip()) else content

    def _turn(self, history: list[Message], message: Message, variables: Mapping[str, Any], asked: str) -> str:
        """Return what follows the text `asked`, up to the token that ends the turn."""
        whole = self._render([*history, message], variables)
        # What does not depend on the history is found after the first question, since a trace may have many turns.
        short = history[: next((at + 1 for at, turn in enumerate(history) if turn["role"] == "user"), None)]
        if "tool_calls" in message and not self._writes_calls(short, message, variables):
            raise BadRow("the chat template leaves out the response's tool_calls")
        _, found, after = self._render([*short, _ANSWER], variables).rpartition(_PLACEHOLDER)
        # A generation prompt may open or close a thinking block, which a finished turn does not do in the same way.
        if (start := next(filter(whole.startswith, (asked, without_marks(asked))), None)) is None:
            start = self._render([*history, _ANSWER], variables).rpartition(_PLACEHOLDER)[0]
            if not (start and whole.startswith(start)):
                raise BadRow("the chat template does not write the response after the prompt")
        body = whole[len(start) :]
        after = after if body.endswith(after) else after.lstrip()
        if found and body.endswith(after):
            body, ending = body.removesuffix(after), self._ending(after)[0]
        else:  # a call of a tool may have an ending of its own
            last = self._added.get(next(reversed(self.tokens(body.rstrip()[-200:])), None))
            ending = last.content if last and last.special else self._eos
            body = body.rstrip().removesuffix(ending)
        turn = self._finished(asked, body, message, ending)
        opener = self._added.get(next(iter(self.tokens(asked.removeprefix(start)[:100])), None))
        if opener and asked.startswith(start) and turn.startswith(opener.content):  # a thinking tag of another name
            raise BadRow(TURNED_OFF)
        return turn

    def _finished(self, asked: str, body: str, message: Message, ending: str) -> str:
        if not self.tokens(body.strip()[:1000]):
            raise BadRow("the response encodes to no token")
        return continue_thinking(asked, body, message) + ending

    def _writes_calls(self, history: list[Message], message: Message, variables: Mapping[str, Any]) -> bool:
        try:
            without = self._render([*history, message | {"tool_calls": None}], variables)
            return without != self._render([*history, message], variables)
        except BadRow:  # it takes a null content only beside calls, and so it reads them
            return True

    def _ending(self, after: str) -> tuple[str, str]:
        """Cut what a template writes after a response at its end token. If it has none, the tokenizer's is used."""
        eos = self._eos
        if eos and eos in after:
            return after.partition(eos)[0] + eos, eos
        added = self._added
        names = [added[one].content if one in added else self.tokenizer.decode(one) for one in self.tokens(after)]
        ends = [name for name in names if name in after and re.fullmatch(r"<\S+>|\[\S+\]", name)]
        if ends and after.strip() == self._handover:  # the template opens the next turn, whether asked to or not
            return after.partition(ends[0])[0] + ends[0], ends[0]
        return (after.rpartition(ends[-1])[0] + ends[-1], ends[-1]) if ends else (eos, eos)

    def _render(self, messages: list[Message], variables: Mapping[str, Any], *, asking: bool = False) -> str:
        variables = {**self._config.chat_template_kwargs, **variables}
        try:
            return self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=asking, tokenize=False, **variables
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow("the chat template refuses the row", f": {error!s:.200}") from error
