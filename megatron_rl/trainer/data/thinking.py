"""Keep a response's reasoning, and each thinking tag once, whichever of the prompt, template and data has the tag."""

import re

from megatron_rl.dialect import REASONING_KEYS, Message
from megatron_rl.trainer.data.source import BadRow

TURNED_OFF = "the response has reasoning, which the chat template's prompt has turned off"
_OPEN, _CLOSE = "<think>", "</think>"
_EMPTY_BLOCK = re.compile(rf"\A\s*(?:{_OPEN}\s*)?{_CLOSE}\s*")


def without_marks(prompt: str) -> str:
    """Take away the thinking block that a prompt opens, or opens and closes."""
    for mark in (_CLOSE, _OPEN):
        if prompt.rstrip().endswith(mark):
            prompt = prompt.rstrip().removesuffix(mark)
    return prompt


def with_reasoning(message: Message) -> Message:
    """Write the reasoning into the content, for a response that no chat template writes."""
    if not (reasoning := _reasoning(message)):
        return message
    return message | {"content": f"{_OPEN}\n{reasoning}\n{_CLOSE}\n\n{message['content']}"}


def _reasoning(message: Message) -> str:
    return next(filter(None, map(message.get, REASONING_KEYS)), "")


def continue_thinking(asked: str, body: str, message: Message) -> str:
    """Make `body` go on from the prompt `asked`, with the response's reasoning, and each thinking mark only once."""
    opened, closed = asked.rstrip().endswith(_OPEN), asked.rstrip().endswith(_CLOSE)
    content = message.get("content")
    thought, mark, answer = content.rpartition(_CLOSE) if isinstance(content, str) else ("", "", "")
    if mark and thought.replace(_OPEN, "").strip() not in body:  # the template leaves it out of a finished turn
        body = thought + mark + answer[: len(answer) - len(answer.lstrip())] + body.rpartition(_CLOSE)[2].lstrip()
    elif opened and _CLOSE not in body:
        body = f"{_reasoning(message)}\n{_CLOSE}\n\n{body.lstrip()}"
    if mark and body.count(_CLOSE) > str(content).count(_CLOSE):  # the template adds an empty block of its own
        body = _EMPTY_BLOCK.sub("", body, count=1)
    if opened and body.lstrip().startswith(_OPEN):
        body = body.lstrip().removeprefix(_OPEN)
        return body.removeprefix(asked[len(asked.rstrip()) :])
    if closed and _CLOSE in body:
        thought, _, answer = body.partition(_CLOSE)
        if thought.replace(_OPEN, "").strip():
            raise BadRow(TURNED_OFF)
        return answer.lstrip()
    return body
