"""Choose the columns of the prompt, the label and the response, and check them in a record."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.trainer.attempts import label_number
from megatron_rl.trainer.data.config import DataConfig
from megatron_rl.trainer.data.messages import Message, from_text, has_gap, is_answered, is_blank, is_chat
from megatron_rl.trainer.data.source import BadRow, Record

PROMPT_KEYS = ("prompt", "messages", "question", "problem")
RARER_PROMPT_KEYS = ("input", "instruction")  # often beside one of the above, and then not the prompt
# The first entry that a file has is its label. Two columns of one entry are ambiguous.
LABEL_KEYS = (("answer", "label", "ground_truth"), ("reward_model.ground_truth",))
RESPONSE_KEYS = ("response", "completion")
Prompt = str | list[Message]
_NUMBER_WITH_COMMA = re.compile(r"\s*-?[\d.]+,\d+\s*")
# LaTeX with nothing in it, or what a table has in place of a missing value.
_NO_ANSWER = re.compile(
    r"(?:[\s${}]|\\(?:boxed|fbox|mbox|text\w*|math\w+|q?quad|[][(),;! ]))*+|\s*(?i:#?n/a|nan|null|#[\w/]+[!?])\s*"
)
_MAX_DIGITS = 1000
_TOO_MANY_DIGITS = re.compile(rf"(?<!\d)\d{{{_MAX_DIGITS + 1}}}")


@dataclass(frozen=True)
class Row:
    where: str
    prompt: Prompt
    teacher_prompt: Prompt | None
    label: Any
    response: str | None
    columns: dict[str, Any]
    response_message: Message | None = None
    """The assistant's message that has `response` as its content, with any other fields, such as `tool_calls`."""


class Columns:
    def __init__(
        self, config: DataConfig, records: Sequence[Record], *, with_responses: bool, reward: str, decimal_comma: bool
    ) -> None:
        """Look for the columns in many `records`, so that a gap in the first is reported as one."""
        self._config, self._records, self._decimal_comma = config, records, decimal_comma
        self._reward = reward
        self.prompt = self._choose("prompt_key", PROMPT_KEYS, RARER_PROMPT_KEYS) or self._lack("prompt", PROMPT_KEYS)
        self.response = None
        if with_responses:
            answered = [self.prompt] if any(_ends_in_answer(column(row, self.prompt)) for row in records) else []
            self.response = self._choose("response_key", RESPONSE_KEYS, answered)
            self.response = self.response or self._lack("response", RESPONSE_KEYS)
        # Beside a response, true or false is a vote, and no answer. Only a reward of the user's own may want it.
        votes = any(_vote(row) is not None and (with_responses or column(row, "completion")) for row in records)
        ranks = [[key for key in rank if not (votes and key == "label")] for rank in LABEL_KEYS]
        required = reward in ("math", "last_number")
        self.label = self._choose("label_key", *ranks, ["solution"] if required else ["label"] if ":" in reward else [])
        if required and not self.label:
            self._lack("label", [key for rank in ranks for key in rank])
        self._heeds_votes = with_responses and (":" in reward or (config.label_key or "").lower() != "label")
        self.teacher_prompt = self._choose("teacher_prompt_key")

    def _choose(self, option: str, *ranks: Sequence[str]) -> str | None:
        if given := getattr(self._config, option):
            if not self._has(given):
                raise InputError(f"data.{option}={given!r} is missing or empty in {self._describe()}.")
            return given
        for candidates in ranks:
            if len(found := list(filter(self._has, candidates))) > 1:
                raise InputError(
                    f"{self._config.path} has the columns {found}. Set data.{option} to the one that is meant."
                )
            if found:
                return found[0]
        return None

    def _has(self, key: str) -> bool:
        return any(column(record, key) is not None for record in self._records)

    def _lack(self, what: str, candidates: Sequence[str]) -> str:
        raise InputError(f"None of {list(candidates)} has values in {self._describe()}. Set data.{what}_key.")

    def _describe(self) -> str:
        return f"{self._config.path}, which has the columns {list(self._records[0])!s:.1000}"

    def is_rejected(self, record: Record) -> bool:
        """Whether the row's response was voted down, and so is not one to imitate."""
        return self._heeds_votes and _vote(record) is False

    def read(self, record: Record) -> tuple[Prompt, Prompt | None, Any, Message | None]:
        """Return the prompt, the teacher's prompt, the label and the response, or raise `BadRow`."""
        return (
            self._prompt(record, self.prompt),
            self._prompt(record, self.teacher_prompt) if self.teacher_prompt else None,
            self._label(record, self.label) if self.label else None,
            self._response(record, self.response) if self.response else None,
        )

    def _prompt(self, record: Record, key: str) -> Prompt:
        prompt = from_text(column(record, key))
        if isinstance(prompt, str) and not is_blank(prompt):
            return prompt
        if prompt is None:
            raise BadRow(f"{key!r} is missing")
        if isinstance(prompt, str) or prompt == []:
            raise BadRow(f"{key!r} is empty")
        if not is_chat(prompt):
            raise BadRow(f"{key!r} must be text or a list of messages", f", not {prompt!r:.60}.")
        if prompt[-1]["role"] == "assistant":
            # A whole conversation loses its answer. In `prompt`, that turn may be one that is meant to be continued.
            if key.lower() == "prompt" or not is_answered(prompt):
                raise BadRow(f"{key!r} ends in an assistant turn", ", which would give the answer away.")
            prompt = prompt[:-1]
        if has_gap(prompt):
            raise BadRow(f"{key!r} has an empty message")
        if not self._config.chat_template:
            raise BadRow("a list of messages needs data.chat_template=true")
        return prompt

    def _label(self, record: Record, key: str) -> Any:
        label = column(record, key)
        if label is None:
            raise BadRow(f"{key!r} is missing")
        if self._decimal_comma and _NUMBER_WITH_COMMA.fullmatch(str(label)):
            raise BadRow(
                f"{key!r} has a comma that may be a decimal mark",
                f": {label!r}. In a file with semicolons, write numbers as 1234.5.",
            )
        if self._reward != "none" and not isinstance(label, list) and (is_blank(label) or label != label):
            raise BadRow(f"{key!r} is blank")
        if self._reward == "last_number" and label_number(label) is None:
            raise BadRow(
                "the reward last_number needs a number as the label",
                f", not {label!r:.60}. Set data.label_key, or set reward.name to math, none or your own function.",
            )
        if self._reward in ("auto", "math") and not self._suits_math(label):
            raise BadRow(
                f"the reward math needs a formula or a number of up to {_MAX_DIGITS:,} digits as the label",
                f", not {label!r:.60}. Set data.label_key, or set reward.name to none or your own function.",
            )
        return label

    def _suits_math(self, label: Any) -> bool:
        """As far as can be told without parsing the label, which would take hours for millions of rows."""
        for answer in (label or [None]) if isinstance(label, list) else [label]:
            if (
                answer is None
                or isinstance(answer, dict | bytes)
                or (self._reward == "auto" and isinstance(answer, bool))
            ):
                return False
            text = str(answer).rpartition("####")[2]
            if _NO_ANSWER.fullmatch(text) or _TOO_MANY_DIGITS.search(text):
                return False
            if isinstance(answer, float) and not math.isfinite(answer):
                return False
        return True

    def _response(self, record: Record, key: str) -> Message:
        response = from_text(column(record, key))
        message = {"role": "assistant", "content": response}
        if is_answered(response) or (is_chat(response) and len(response) == 1 and key.lower() != "messages"):
            message = response[-1] | {"role": "assistant"}
        content = message.get("content")
        if message.get("tool_calls") and isinstance(content, str | None):
            if not self._config.chat_template:
                raise BadRow("a response with tool_calls needs data.chat_template=true")
            return message
        if not isinstance(content, str | int) or is_blank(content):
            raise BadRow(f"{key!r} must be text or an assistant's message", f", not {content!r:.60}.")
        return message | {"content": str(content)}


def _vote(record: Record) -> bool | None:
    """A table has its booleans as text."""
    label = column(record, "label")
    if isinstance(label, str):
        return {"true": True, "false": False}.get(label.strip().lower())
    return label if isinstance(label, bool) else None


def _ends_in_answer(value: Any) -> bool:
    with suppress(BadRow):  # it is reported with its place when every row is checked
        return is_answered(from_text(value))
    return False


def column(record: Any, key: str) -> Any:
    """Take the column of that name, in another letter case if need be, or else follow the dots in the name."""
    if not isinstance(record, dict):
        return None
    if key in record:
        return record[key]
    head, dot, rest = key.partition(".")
    if head in record:
        return column(record[head], rest)
    folded = {name.strip().lower(): value for name, value in record.items()}
    return folded.get(key.lower(), column(folded.get(head.lower()), rest) if dot else None)
