"""What a reward function is given, the ones that ship, and the labels that those can use.

Grading processes load this file by its path to spare themselves the import of torch, so of ours it imports only
`answers`, which they load in the same way.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from megatron_rl.trainer.answers.equality import is_equal, is_number, is_same_text
from megatron_rl.trainer.answers.labels import label_answers, label_items
from megatron_rl.trainer.answers.labels import label_number as label_number
from megatron_rl.trainer.answers.marks import Reply
from megatron_rl.trainer.answers.numbers import MAX_DIGITS, read_number, tidy, unstyled
from megatron_rl.trainer.answers.reasoning import outside_reasoning

# LaTeX with nothing in it, or what a table has in place of a missing value.
_NO_ANSWER = re.compile(
    r"(?:[\s${}]|\\(?:boxed|fbox|mbox|text\w*|math\w+|q?quad|[][(),;! ]))*+|\s*(?i:#?n/a|nan|null|#[\w/]+[!?])\s*"
)
_TOO_MANY_DIGITS = re.compile(rf"(?<!\d)\d{{{MAX_DIGITS + 1}}}")


@dataclass(frozen=True)
class Turn:
    """One part of an attempt's conversation.

    Attributes:
        role: Who wrote it. An observation is all that the model read between two of its turns, such as a tool's output.
        text: A prompt or an observation has its special tokens, and the model's turn is as in `Attempt.text`.
        thread: Counts from 0. A turn that continues no earlier one, as a sub-agent's, begins a thread with its prompt.
    """

    role: Literal["prompt", "model", "observation"]
    text: str
    thread: int = 0


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One response to be graded.

    Attributes:
        text: The decoded response, without special tokens other than the marks of reasoning and of an answer. For an
            episode, its `turns` joined by a blank line.
        stopped: Whether it ended on a stop token, and was not cut off.
        label: The row's right answer as the file has it, or None if the file has no such column.
        row: All the row's columns.
        turns: The model's turns in a multi-turn episode. The shipped rewards grade the last one that has an answer.
        conversation: The prompt, the model's turns and the observations between them, in order.
        extra: What the rollout function put in its samples' `extra`, as plain data.
    """

    text: str
    stopped: bool
    label: Any
    row: Mapping[str, Any]
    turns: tuple[str, ...] = ()
    conversation: tuple[Turn, ...] = ()
    extra: Mapping[str, Any] = field(default_factory=dict)


def last_number(attempt: Attempt) -> float:
    """1 if the response stopped by itself and its last answer is a number that the label accepts, and otherwise 0."""
    labels = (read_number(label, is_label=True) for label in _accepted(attempt.label, may_be_interval=False))
    answer, is_marked = _last_answer(attempt)
    if not is_marked:  # of two numbers with a hyphen between them, the second is the last
        answer = re.sub(r"^\d+-(?=\d+$)", "", answer)
    return float(any(is_number(answer, label) for label in labels if label))


def math(attempt: Attempt) -> float:
    """1 if the response stopped by itself and its last answer equals one that the label accepts, and otherwise 0.

    Where the label is a number, arithmetic that is left undone is no answer: repeating "12 + 10" would earn the reward.
    """
    if not (labels := _accepted(attempt.label, may_be_interval=True)):
        raise ValueError(f"The reward math finds no answer in the label {attempt.label!r:.100}.")
    may_be_words = not any(re.search(r"[\d\\]", unstyled(label)) for label in labels)
    answer, _ = _last_answer(attempt, may_be_words=may_be_words)
    is_echo = isinstance(attempt.label, str) and is_same_text(answer, tidy(attempt.label))
    return float(bool(answer) and (is_echo or any(is_equal(answer, label) for label in labels)))


def label_fault(reward: str, label: Any) -> str | None:
    """Say why `reward` cannot use a label, as far as shows without math-verify, which is too slow for every row."""
    if reward == "last_number":
        items = label_items(label, may_be_interval=False)
        numbers = (_is_usable(item) and read_number(label_answers(item)[0], is_label=True) for item in items)
        if not items or not all(numbers):
            return "the reward last_number needs a number as the label"
    elif reward in ("auto", "math"):
        items = label_items(label)
        if not items or not all(
            _is_usable(item) and not (reward == "auto" and isinstance(item, bool)) for item in items
        ):
            return f"the reward math needs a formula or a number of up to {MAX_DIGITS:,} digits as the label"
    return None


def _is_usable(item: Any) -> bool:
    if item is None or isinstance(item, dict | bytes):
        return False
    text = str(item).rpartition("####")[2]
    is_infinite = not isinstance(item, str) and text in ("inf", "-inf")
    return not (is_infinite or _NO_ANSWER.fullmatch(text) or _TOO_MANY_DIGITS.search(text))


def _accepted(label: Any, *, may_be_interval: bool) -> list[str]:
    items = filter(_is_usable, label_items(label, may_be_interval=may_be_interval))
    return [answer for item in items for answer in label_answers(item) if answer]


def _last_answer(attempt: Attempt, *, may_be_words: bool = False) -> tuple[str, bool]:
    """Return the answer of the last turn that has one, and whether it is marked as the answer."""
    turns = [outside_reasoning(turn) for turn in attempt.turns or (attempt.text,)] if attempt.stopped else [[""]]
    for parts in reversed(turns):
        for is_before_reasoning, text in enumerate(reversed(parts)):
            reply = Reply(text, may_be_words=may_be_words)
            if (marked := reply.marked()) is not None:
                return marked, True
            if not is_before_reasoning and (unmarked := reply.unmarked()):
                return unmarked, False
    return turns[-1][-1].strip(" \n.!") if may_be_words else "", False
