"""What a reward function is given, and the ones that ship.

Grading processes load this file by its path to spare themselves the import of torch, so it imports nothing of ours.
"""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
_PLAIN_NUMBER = re.compile(_NUMBER.pattern + r"(?=[.,]?\s*(?:$|[A-Za-z]{2})|[.,]\s)")  # not the start of a formula
_FLOAT = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?")  # as a program prints one
_FINAL_LINE = re.compile(r"(?<!#)####(?!#)\s*(\S.*)")
_ENDLESS_DIGITS = re.compile(r"(?<!\d)(\d{2000})\d+")  # wrong like any other answer, but too long for Python's int
_TERM = r"[-(]*+[\d.,]++\)*+"
_ARITHMETIC = re.compile(rf"{_TERM}(?:(?:[-+*/\u00d7\u00f7\u00b7]|\\times|\\cdot|\\div){_TERM})++")
_BOX = re.compile(r"\\(?:boxed|fbox)")


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One response to be graded.

    Attributes:
        text: The decoded response, without special tokens. For an episode, its `turns` joined by a blank line.
        stopped: Whether it ended on a stop token, and was not cut off.
        label: The row's right answer as the file has it, or None if the file has no such column.
        row: All the row's columns.
        turns: The model's turns in a multi-turn episode. The shipped rewards grade the last one that has an answer.
    """

    text: str
    stopped: bool
    label: Any
    row: Mapping[str, Any]
    turns: tuple[str, ...] = ()


def label_number(label: Any) -> Decimal | None:
    """Read a label that is one number, or a worked solution that ends in `#### number`."""
    text = str(label).rpartition("####")[2].strip().removeprefix("$").removesuffix(".")
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) or _FLOAT.fullmatch(text) else None


def last_number(attempt: Attempt) -> float:
    """1 if the response stopped by itself and its last number is the label's, and otherwise 0."""
    numbers = _last_answer(attempt, _NUMBER.findall)
    return float(attempt.stopped and bool(numbers) and label_number(numbers[-1]) == label_number(attempt.label))


def math(attempt: Attempt) -> float:
    """1 if the response stopped by itself and math-verify finds its final answer equal to the label, otherwise 0.

    Where the label is a number, arithmetic that is left undone is no answer: repeating "12 + 10" would earn the reward.
    """
    from math_verify import verify  # type: ignore[import-untyped]

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeouts are off
    labels = attempt.label if isinstance(attempt.label, list) else [attempt.label]
    right = [answer for label in labels for answer in _parse_label(label)]
    if not right:
        raise ValueError(f"math-verify finds no answer in the label {attempt.label!r:.100}.")
    # It compares six decimals, to which all small numbers are alike.
    decimals = max([6, *(3 - number.adjusted() for number in map(label_number, labels) if number)])
    # Its timeouts are signals, which work on the main thread alone and give a wrong answer's 0. The grader has its own.
    answer = _last_answer(attempt, _parse_response) if attempt.stopped else []
    if not answer or _is_left_undone(answer[-1], list(map(label_number, labels))):
        return 0.0
    return float(verify(right, answer, float_rounding=decimals, timeout_seconds=None))


def _is_left_undone(answer: Any, labels: list[Decimal | None]) -> bool:
    """`answer` is the text that math-verify found. One slash makes a fraction, unless the label is a whole number."""
    *before, text = re.sub(r"\s|\\left|\\right|\\[,;! ]|[${}]|=[\s$]*$", "", str(answer)).split("=")
    if None in labels or any(label_number(side) in labels for side in before) or not _ARITHMETIC.fullmatch(text):
        return False
    is_whole = all(label == int(label) for label in labels if label)
    return is_whole or not re.fullmatch(f"{_TERM}/{_TERM}", text)


def _last_answer(attempt: Attempt, find: Callable[[str], list[Any]]) -> list[Any]:
    return next(filter(None, map(find, reversed(attempt.turns or (attempt.text,)))), [])


def _parse_label(label: Any) -> list[Any]:
    if (number := label_number(label)) is not None:
        return _parse(f"${number:f}$")
    if label is None or isinstance(label, float):  # not finite
        return []
    text = str(label).rpartition("####")[2].strip()
    delimited = _BOX.search(text) or re.search(r"(?<!\\)\$.+\$|\\\(|(?<!\\)\\\[", text, re.DOTALL)
    return _parse(text if delimited else rf"\boxed{{{text}}}") if text else []


def _parse_response(text: str) -> list[Any]:
    """Read what follows the reasoning. An answer after `####` counts unless a box comes later."""
    text = _ENDLESS_DIGITS.sub(r"\1", text.rpartition("</think>")[2])
    marks = list(_FINAL_LINE.finditer(text))
    if not marks or _BOX.search(text, marks[-1].end()):
        return _parse(text)
    line = marks[-1][1].replace("**", "").strip()
    numbered = re.match(r"(\d+)[.)] +[A-Z]", line)
    if re.match(r"[A-Za-z]{2}", line) or (numbered and (len(marks) > 1 or numbered[1] == "1")):  # a Markdown heading
        return _parse(text)
    number = _PLAIN_NUMBER.match(re.sub(r"\\?\$", "", line))
    return _parse_label(number[0] if number else line)


def _parse(text: str) -> list[Any]:
    from math_verify import parse

    return parse(text, parsing_timeout=None, raise_on_error=True)
