"""Choose the columns of the prompt, the label and the response, and check them in a record."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.trainer.attempts import label_number
from megatron_rl.trainer.data.config import DataConfig
from megatron_rl.trainer.data.source import BadRow, Record

PROMPT_KEYS = ("prompt", "messages", "question", "problem")
RARER_PROMPT_KEYS = ("input", "instruction")  # often beside one of the above, and then not the prompt
LABEL_KEYS = ("answer", "label", "ground_truth", "reward_model.ground_truth")
RESPONSE_KEYS = ("response", "completion")
Prompt = str | list[dict[str, Any]]
_NUMBER_WITH_COMMA = re.compile(r"\s*-?[\d.]+,\d+\s*")


@dataclass(frozen=True)
class Row:
    where: str
    prompt: Prompt
    teacher_prompt: Prompt | None
    label: Any
    response: str | None
    columns: dict[str, Any]


class Columns:
    def __init__(
        self, config: DataConfig, records: Sequence[Record], *, with_responses: bool, reward: str, decimal_comma: bool
    ) -> None:
        """Look for the columns in many `records`, so that a gap in the first is reported as one."""
        self._config, self._records, self._decimal_comma = config, records, decimal_comma
        self._numbers_only = reward in ("auto", "last_number")
        self.prompt = self._choose("prompt_key", PROMPT_KEYS, RARER_PROMPT_KEYS) or self._lack("prompt", PROMPT_KEYS)
        # Beside a completion, true or false is a thumbs-up, and no answer.
        votes = any(isinstance(column(row, "label"), bool) and column(row, "completion") for row in records)
        labels = [key for key in LABEL_KEYS if not (votes and key == "label")]
        # A column with a dot in its own name, as a flattened table has, gives way to any other.
        usual = [key for key in labels if "." not in key or not any(key in row for row in records)]
        if reward in ("math", "last_number"):
            self.label: str | None = self._choose("label_key", usual, labels, ["solution"])
            self.label = self.label or self._lack("label", labels)
        else:  # a reward of the user's own may well want the vote
            self.label = self._choose("label_key", usual, LABEL_KEYS if ":" in reward else labels)
        self.response = None
        if with_responses:
            answered = [self.prompt] if any(_is_answered(column(row, self.prompt)) for row in records) else []
            self.response = self._choose("response_key", RESPONSE_KEYS, answered)
            self.response = self.response or self._lack("response", RESPONSE_KEYS)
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
        return f"{self._config.path}, which has the columns {list(self._records[0])}"

    def read(self, record: Record) -> tuple[Prompt, Prompt | None, Any, str | None]:
        """Return the prompt, the teacher's prompt, the label and the response, or raise `BadRow`."""
        return (
            self._prompt(record, self.prompt),
            self._prompt(record, self.teacher_prompt) if self.teacher_prompt else None,
            self._label(record, self.label) if self.label else None,
            _response(record, self.response) if self.response else None,
        )

    def _prompt(self, record: Record, key: str) -> Prompt:
        prompt = column(record, key)
        if isinstance(prompt, str) and prompt.strip():
            return prompt
        if prompt is None:
            raise BadRow(f"{key!r} is missing")
        if isinstance(prompt, str) or prompt == []:
            raise BadRow(f"{key!r} is empty")
        if not _is_chat(prompt):
            raise BadRow(f"{key!r} must be text or a list of messages", f", not {prompt!r:.60}.")
        if prompt[-1]["role"] == "assistant":
            # A whole conversation loses its answer. In `prompt`, that turn may be one that is meant to be continued.
            if key.lower() == "prompt" or not _is_answered(prompt):
                raise BadRow(f"{key!r} ends in an assistant turn", ", which would give the answer away.")
            prompt = prompt[:-1]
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
        if self._numbers_only and label_number(label) is None:
            raise BadRow(
                "the reward last_number needs a number as the label",
                f", not {label!r:.60}. Set data.label_key, or set reward.name to math, none or your own function.",
            )
        return label


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, dict) and "role" in turn and "content" in turn for turn in value
    )


def _is_answered(value: Any) -> bool:
    return _is_chat(value) and len(value) > 1 and value[-1]["role"] == "assistant" != value[-2]["role"]


def _response(record: Record, key: str) -> str:
    response = column(record, key)
    if _is_answered(response) or (_is_chat(response) and len(response) == 1 and key.lower() != "messages"):
        response = response[-1]["content"]
    if not isinstance(response, str | int) or not str(response).strip():
        raise BadRow(f"{key!r} must be text or an assistant's message", f", not {response!r:.60}.")
    return str(response)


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
