"""Find the latest reply of ours that a request's messages continue, in whichever way the client has stored them."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from megatron_rl.dialect import Message
from megatron_rl.rollout.chat.tree import Turn


@dataclass(frozen=True)
class Reply:
    """Attributes:
    message: As the client was sent it.
    unsent: The rest of the model's text, from a stop string on. None if the turn ended on a stop token.
    """

    turn: Turn
    message: Message
    unsent: str | None

    def addition(self, message: Message) -> str | None:
        """Return the text that a client has added to this reply to get `message`, or None if that is another reply."""
        if _calls(message) != _calls(self.message):
            return None
        theirs, ours = _text(message), _text(self.message)
        if theirs.rstrip() == ours.rstrip():
            return ""
        # An agent may put the stop string back, and write more of the unfinished turn itself.
        written = ours + (self.unsent or "")
        if self.unsent is None or "tool_calls" in message or not written.strip():
            return None
        if not theirs.startswith(written.rstrip()):
            return None
        return theirs[len(written.rstrip()) :].removeprefix(written[len(written.rstrip()) :])


class Match(NamedTuple):
    reply: Reply
    at: int
    addition: str


class History:
    """Holds each reply under a digest of the request that it answered."""

    def __init__(self) -> None:
        self._replies: dict[bytes, list[Reply]] = {}

    def add(self, digest: bytes, reply: Reply) -> None:
        self._replies.setdefault(digest, []).append(reply)

    def find(self, messages: list[Message], variables: Mapping[str, Any]) -> tuple[bytes, Match | None]:
        """Return the request's digest, and the last of its messages that is a reply to all that precedes it."""
        running, digests = hashlib.sha256(_canonical(variables)), []
        for message in messages:
            digests.append(running.digest())
            text = _text(message).rstrip() if message["role"] == "assistant" else message["content"]
            running.update(_canonical([message["role"], text, _calls(message)]))
        for at in reversed(range(len(messages))):
            replies = self._replies.get(digests[at], ()) if messages[at]["role"] == "assistant" else ()
            found = [Match(one, at, more) for one in replies if (more := one.addition(messages[at])) is not None]
            if found:
                return running.digest(), max(reversed(found), key=lambda one: _likeness(one.reply, messages[one.at]))
        return running.digest(), None


def _likeness(reply: Reply, message: Message) -> tuple[bool, ...]:
    """Rank replies that say the same to the same request, by what a client is free to drop."""
    theirs, ours = ([call["id"] for call in one.get("tool_calls", ())] for one in (message, reply.message))
    thinks_alike = message.get("reasoning_content") == reply.message.get("reasoning_content")
    return theirs == ours, thinks_alike, not reply.turn.is_continued


def _text(message: Message) -> str:
    """Without the reasoning, which some clients write into the content."""
    text = (message["content"] or "").lstrip()
    return text.partition("</think>")[2].lstrip() if text.startswith("<think>") and "</think>" in text else text


def _calls(message: Message) -> list[tuple[str, Any]]:
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        with suppress(ValueError, TypeError, RecursionError):
            arguments = json.loads(arguments)
        calls.append((call["function"]["name"], arguments))
    return calls


def _canonical(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, default=str).encode()
