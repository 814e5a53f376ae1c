"""Choose which of a file's columns hold the prompt, the label and the responses."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from megatron_rl.dialect import Message
from megatron_rl.errors import InputError
from megatron_rl.trainer.answers.labels import label_items
from megatron_rl.trainer.data.config import DataConfig
from megatron_rl.trainer.data.messages import read_messages
from megatron_rl.trainer.data.source import BadRow, Record

PROMPT_KEYS = ("prompt", "messages", "question", "problem")
# In each of these, the first rank that a file has is taken. Two columns of one rank are ambiguous.
_PROMPT_RANKS = (PROMPT_KEYS, ("instruction",), ("input",), ("conversations", "conversation", "query"), ("chosen",))
_LABEL_RANKS = (("answer", "label", "ground_truth"), ("reward_model.ground_truth",))
_RESPONSE_KEYS = ("response", "completion")
RARER_PROMPT_KEYS = tuple(key for rank in _PROMPT_RANKS[1:] for key in rank)
_VOTES = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
_MEDIA = {f"<{medium}>": (medium, f"{medium}s") for medium in ("image", "video", "audio")}


class Columns:
    """Each attribute is a column's name, or None where the file has none or the run needs none.

    Attributes:
        context, history: In Alpaca's layout, the text that follows the instruction, and the earlier exchanges.
        are_padded: Whether the objects in them have Arrow's nulls, whatever the file's format.
        has_label_lists: Whether the labels are lists of answers as text, so that "[0, 1]" among them is no interval.
        read_label: `label`, unless the run reads no labels.
        vote: In KTO-style data, whether the response is a good one.
    """

    def __init__(
        self,
        config: DataConfig,
        name: str,
        records: Sequence[Record],
        *,
        with_responses: bool,
        with_pairs: bool,
        reward: str | None,
    ) -> None:
        """Look for the columns in many `records`, so that a gap in the first is reported as one."""
        self._config, self._name, self._records = config, name, records
        # Beside `chosen`, `messages` is a copy of it.
        self.prompt = self._need("prompt_key", *[["prompt"]] * self._has("chosen"), *_PROMPT_RANKS)
        is_alpaca = self.prompt.lower() == "instruction"
        # A column that only adds to the prompt may be in a few rows only, which the sample has missed.
        self.context = (
            ("context" if self._has("context") and not self._has("input") else "input") if is_alpaca else None
        )
        self.history = "history" if is_alpaca or self.prompt.lower() == "query" else None
        self.teacher_prompt = self._choose("teacher_prompt_key")
        self.system = self.tools = self.variables = self.response = self.rejected = None
        if config.chat_template:
            self.system, self.tools, self.variables = config.system_key, config.tools_key, "chat_template_kwargs"
            for option in ("system_key", "tools_key"):
                if getattr(config, option) != DataConfig.model_fields[option].default:
                    self._choose(option)
        if with_pairs:
            self.rejected = self._need("rejected_key", ["rejected"], ["rejected_response"])
        if with_responses or with_pairs:
            chosen = ["chosen", "chosen_response"]
            roles = [[turn["role"] for turn in _messages(column(record, self.prompt))[1:]] for record in records]
            ends_in_answer = [self.prompt] * any(one[-1:] == ["assistant"] for one in roles)
            has_answer = [self.prompt] * (any("assistant" in one for one in roles) or self.prompt == "messages")
            ranks = [chosen * with_pairs, _RESPONSE_KEYS, ends_in_answer, ["output"], chosen, has_answer]
            self.response = self._need("response_key", *ranks)
        keys = list(filter(None, (self.prompt, self.response, self.rejected, self.tools)))
        self.are_padded = any(_shows_padding(column(record, key)) for record in records for key in keys)
        self._choose_label(reward, with_responses)
        self.read_label = None if reward is None else self.label
        self.has_label_lists = reward in ("auto", "math") and _are_lists(
            [column(one, self.label or "") for one in records]
        )
        self._additions = _names(self.context, self.history, self.system, self.tools, self.variables)
        self._added_columns = self._additions | {key.partition(".")[0] for key in self._additions}
        # verl, slime and LLaMA-Factory keep the media in a column, and mark their places in the text.
        self.media_tags = [tag for tag, keys in _MEDIA.items() if any(one.get(key) for one in records for key in keys)]
        self.summary = self._summarize()
        del self._records  # there may be thousands of files

    def _choose_label(self, reward: str | None, with_responses: bool) -> None:
        """Beside a response, true or false is a vote, and no answer. Only a reward of the user's own may want it."""
        required, is_own = reward in ("math", "last_number"), reward is not None and ":" in reward
        is_vote = (with_responses or self._has("completion")) and self._has_votes(with_responses and not required)
        ranks = [[key for key in rank if not (is_vote and key == "label")] for rank in _LABEL_RANKS]
        last = ["solution"] if required else ["label"] if is_own else []
        if reward is None:  # no label is read, so two candidates are no fault
            ranks = [[key] for rank in ranks for key in rank]
        self.label = (self._need if required else self._choose)("label_key", *ranks, last)
        is_vote &= is_own or (self._config.label_key or "").lower() != "label"
        self.vote = ("kto_tag" if self._has("kto_tag") else "label" if is_vote else None) if with_responses else None

    def _has_votes(self, may_be_numbers: bool) -> bool:
        """Text or a number in `label` is an answer if it has a third value, or if every response says it."""
        labels = [(label, record) for record in self._records if (label := column(record, "label")) is not None]
        if any(isinstance(label, bool) for label, _ in labels):
            return True
        words = [str(label).strip().lower() for label, _ in labels]
        if not words or not all(word in _VOTES and (may_be_numbers or word.isalpha()) for word in words):
            return False
        responses = [column(record, self.response or "completion") for _, record in labels]
        texts = [str((_messages(one) or [{"content": one}])[-1]["content"]).lower() for one in responses]
        return not all(re.search(rf"\b{word}\W*$", text[-99:]) for word, text in zip(words, texts, strict=True))

    def is_voted_down(self, record: Record) -> bool:
        given = column(record, self.vote or "")
        if (vote := _VOTES.get(str(given).strip().lower())) is None:
            raise BadRow(f"{self.vote!r} must be true or false", f", not {given!r:.60}.")
        return not vote

    def used(self) -> set[str]:
        keys = self.prompt, self.teacher_prompt, self.read_label, self.response, self.rejected, self.vote
        return _names(*keys) | self._additions

    def add_to_prompt(self, record: Record) -> bool:
        """Whether the record has any column that adds to its prompt. Most have none, and are checked faster for it."""
        return not self._added_columns.isdisjoint(_folded(tuple(record)))

    def _summarize(self) -> str:
        prompt = (
            f"{self.prompt!r} and {self.context!r}" if self.context and self._has(self.context) else repr(self.prompt)
        )
        keys = {"system messages": self.system, "tools": self.tools, "labels": self.read_label}
        keys |= {"responses": self.response, "rejected responses": self.rejected}
        found = [f"{what} in {key!r}" for what, key in keys.items() if key and self._has(key)]
        return ", ".join([f"prompts in {prompt}", *found])

    def _choose(self, option: str, *ranks: Sequence[str]) -> str | None:
        if given := getattr(self._config, option):
            if not self._has(given):
                raise InputError(f"data.{option}={given!r} is missing or empty in {self._describe()}.")
            return given
        for candidates in ranks:
            if len(found := list(filter(self._has, candidates))) > 1:
                raise InputError(f"{self._name} has the columns {found}. Set data.{option} to the one that is meant.")
            if found:
                return found[0]
        return None

    def _need(self, option: str, *ranks: Sequence[str]) -> str:
        if key := self._choose(option, *ranks):
            return key
        names = list(dict.fromkeys(key for rank in ranks for key in rank))
        raise InputError(f"None of {names} has values in {self._describe()}. Set data.{option}.")

    def _has(self, key: str) -> bool:
        return any(column(record, key) is not None for record in self._records)

    def _describe(self) -> str:
        return f"{self._name}, which has the columns {list(self._records[0])!s:.1000}"


def _names(*keys: str | None) -> set[str]:
    return {key.lower() for key in keys if key}


def _are_lists(labels: Sequence[Any]) -> bool:
    texts = [label for label in labels if isinstance(label, str) and label.lstrip().startswith("[")]
    plainly = sum(label_items(text) != [text] for text in texts)
    return len(texts) == len(labels) - labels.count(None) and 2 * plainly >= len(texts) > 0


def _shows_padding(value: Any) -> bool:
    """JSON that was written from Arrow has nulls where no user would put one: in a question, or as a schema."""
    if isinstance(value, list):
        return any(map(_shows_padding, value))
    if not isinstance(value, dict):
        return False
    padded = value if value.get("role") == "user" else value.get("properties")
    return (isinstance(padded, dict) and None in padded.values()) or any(map(_shows_padding, value.values()))


def _messages(value: Any) -> list[Message]:
    with suppress(BadRow):  # it is reported with its place when every row is checked
        return read_messages(value) or []
    return []


def column(record: Any, key: str) -> Any:
    """Take the column of that name, in another letter case if need be, or else follow the dots in the name."""
    if not isinstance(record, dict):
        return None
    if key in record:
        return record[key]
    head, dot, rest = key.partition(".")
    if head in record:
        return column(record[head], rest)
    names = _folded(tuple(record))
    if key.lower() in names:
        return record[names[key.lower()]]
    return column(record[names[head.lower()]], rest) if dot and head.lower() in names else None


@lru_cache(maxsize=64)
def _folded(names: tuple[str, ...]) -> dict[str, str]:
    return {str(name).strip().lower(): name for name in names}
