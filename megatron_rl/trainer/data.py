"""Read a prompt file, and draw tokenized prompts from it. A bad row is reported by its line; none is dropped."""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_rl.config import Section
from megatron_rl.errors import InputError

PROMPT_KEYS = ("prompt", "messages", "question", "problem")
LABEL_KEYS = ("answer", "label", "ground_truth", "reward_model.ground_truth")
RESPONSE_KEYS = ("response", "completion")
Prompt = str | list[dict[str, Any]]
Records = list[tuple[str, dict[str, Any]]]  # each with its place in the file


class DataConfig(Section):
    path: Path
    """A JSONL file with one object a line, or a JSON file with a list of them."""
    prompt_key: str | None = None
    """The column of the prompt, as text or chat messages; dots reach into objects. Found by name if not given."""
    label_key: str | None = None
    """The column of the right answer. Found by name if not given."""
    response_key: str | None = None
    """The column of a ready-made response, for `sft` and `rollout.on_policy_fraction`. Found by name if not given."""
    teacher_prompt_key: str | None = None
    """The column of a prompt that the teacher reads in place of the student's."""
    system_prompt: str | None = None
    """Put before each prompt that has no system message."""
    chat_template: bool = True
    """Whether to render prompts with the tokenizer's chat template. If not, the text is tokenized as it is."""


@dataclass(frozen=True)
class Row:
    where: str
    prompt: Prompt
    teacher_prompt: Prompt | None
    label: Any
    response: str | None
    columns: dict[str, Any]


class PromptFile:
    def __init__(self, config: DataConfig, *, with_responses: bool = False) -> None:
        self._config = config
        records = _read_records(config.path)
        if not records:
            raise InputError(f"{config.path} has no rows.")
        self.prompt_key = config.prompt_key or _require_key(records, PROMPT_KEYS, "prompt_key")
        self.label_key = config.label_key or _choose_key(records, LABEL_KEYS, "label_key")
        self.response_key = None
        if with_responses:
            self.response_key = config.response_key or _require_key(records, RESPONSE_KEYS, "response_key")
        self.rows = [self._row(where, record) for where, record in records]

    def __str__(self) -> str:
        keys = {"prompts": self.prompt_key, "labels": self.label_key, "responses": self.response_key}
        chosen = ", ".join(f"{what} in {key!r}" for what, key in keys.items() if key)
        return f"{len(self.rows)} rows in {self._config.path}: {chosen}."

    def _row(self, where: str, record: dict[str, Any]) -> Row:
        label, teacher_key = _column(record, self.label_key), self._config.teacher_prompt_key
        if self.label_key is not None and label is None:
            raise InputError(f"{where}: {self.label_key!r} is missing.")
        return Row(
            where=where,
            prompt=self._prompt(where, record, self.prompt_key),
            teacher_prompt=self._prompt(where, record, teacher_key) if teacher_key else None,
            label=label,
            response=_response(where, record, self.response_key) if self.response_key else None,
            columns=record,
        )

    def _prompt(self, where: str, record: dict[str, Any], key: str) -> Prompt:
        prompt = _column(record, key)
        if _is_chat(prompt):
            if prompt and prompt[-1]["role"] == "assistant":
                raise InputError(f"{where}: {key!r} ends in an assistant turn, which would give the answer away.")
            if not self._config.chat_template:
                raise InputError(f"{where}: a list of messages needs data.chat_template=true.")
        elif not isinstance(prompt, str):
            raise InputError(f"{where}: {key!r} must be text or a list of messages, not {prompt!r:.60}.")
        if not (prompt.strip() if isinstance(prompt, str) else prompt):
            raise InputError(f"{where}: {key!r} is empty.")
        return prompt

    def draws(self, seed: int) -> Iterator[Row]:
        """Go through the rows again and again, each time in a new order."""
        generator = random.Random(seed)
        while True:
            yield from generator.sample(self.rows, len(self.rows))

    def encode(self, prompt: Prompt, tokenizer: Any) -> list[int]:
        system = self._config.system_prompt
        if not self._config.chat_template:
            return tokenizer(f"{system}\n{prompt}" if system else prompt)["input_ids"]
        if tokenizer.chat_template is None:
            raise InputError("The model's tokenizer has no chat template. Set data.chat_template=false.")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, dict) and {"role", "content"} <= set(turn) for turn in value
    )


def _response(where: str, record: dict[str, Any], key: str) -> str:
    response = _column(record, key)
    if _is_chat(response) and len(response) == 1:
        response = response[0]["content"]
    if not isinstance(response, str | int) or not str(response).strip():
        raise InputError(f"{where}: {key!r} must be text or one message, not {response!r:.60}.")
    return str(response)


def _read_records(path: Path) -> Records:
    try:
        raw = path.expanduser().read_bytes()
        text = raw.decode(json.detect_encoding(raw))  # takes a byte-order mark off
    except OSError as error:
        raise InputError(f"data.path={path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, line {line} is not UTF-8. Save the prompts as UTF-8 JSONL.") from error
    if text.lstrip().startswith("["):
        records = [(f"{path}, item {number}", record) for number, record in enumerate(_parse(f"{path}", text), 1)]
    else:  # not splitlines(), which also splits at separators that may stand inside a JSON string
        lines = [(f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        records = [(where, _parse(where, line)) for where, line in lines]
    for where, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{where} must be a JSON object, not {record!r:.60}.")
    return records


def _parse(where: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{where} is not JSON ({error}). Give JSONL, or a JSON list of objects.") from error


def _choose_key(records: Records, candidates: Sequence[str], option: str) -> str | None:
    """Look at every row, so that a gap in the first is reported as one."""
    found = [key for key in candidates if any(_column(record, key) is not None for _, record in records)]
    if len(found) > 1:
        raise InputError(f"The prompt file has the columns {found}. Set data.{option} to the one that is meant.")
    return found[0] if found else None


def _require_key(records: Records, candidates: Sequence[str], option: str) -> str:
    if (key := _choose_key(records, candidates, option)) is None:
        where, record = records[0]
        raise InputError(f"{where} has the columns {list(record)}, but none of {list(candidates)}. Set data.{option}.")
    return key


def _column(record: Any, key: str | None) -> Any:
    """Follow a dotted path, taking each name in another letter case if it is not there as written."""
    if key is None:
        return None
    for part in key.split("."):
        if not isinstance(record, dict):
            return None
        record = record.get(part, {name.strip().lower(): value for name, value in record.items()}.get(part.lower()))
    return record
