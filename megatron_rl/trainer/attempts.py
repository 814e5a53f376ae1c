"""What a reward function is given, and the ones that ship.

Grading processes load this file by its path to spare themselves the import of torch, so it imports nothing of ours.
"""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
_PLAIN_NUMBER = re.compile(_NUMBER.pattern + r"(?=[.,]?\s*(?:$|[A-Za-z]{2})|[.,]\s)")  # not the start of a formula
_FINAL_LINE = re.compile(r"(?<!#)####(?!#)\s*(\S.*)")
_BOX = re.compile(r"\\(?:boxed|fbox)")


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One response to be graded.

    Attributes:
        text: The decoded response, without special tokens.
        stopped: Whether it ended on a stop token, and was not cut off.
        label: The row's right answer as the file has it, or None if the file has no such column.
        row: All the row's columns.
    """

    text: str
    stopped: bool
    label: Any
    row: Mapping[str, Any]


def label_number(label: Any) -> Decimal | None:
    """Read a label that is one number, or a worked solution that ends in `#### number`."""
    text = str(label).rpartition("####")[2].strip().removeprefix("$").removesuffix(".")
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) else None


def last_number(attempt: Attempt) -> float:
    """1 if the response stopped by itself and its last number is the label's, and otherwise 0."""
    numbers = _NUMBER.findall(attempt.text)
    return float(attempt.stopped and bool(numbers) and label_number(numbers[-1]) == label_number(attempt.label))


def math(attempt: Attempt) -> float:
    """1 if the response stopped by itself and math-verify finds its final answer equal to the label, otherwise 0."""
    from math_verify import verify  # type: ignore[import-untyped]

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeouts are off
    labels = attempt.label if isinstance(attempt.label, list) else [attempt.label]
    right = [answer for label in labels for answer in _parse_label(label)]
    if not right:
        raise ValueError(f"math-verify finds no answer in the label {attempt.label!r:.100}.")
    # Its timeouts are signals, which work on the main thread alone and give a wrong answer's 0. The grader has its own.
    return float(attempt.stopped and verify(right, _parse_response(attempt.text), timeout_seconds=None))


def _parse_label(label: Any) -> list[Any]:
    if (number := Decimal(str(label)) if isinstance(label, float) else label_number(label)) is not None:
        return _parse(f"${number:f}$") if number.is_finite() else []
    text = str(label).rpartition("####")[2].strip()
    delimited = _BOX.search(text) or re.search(r"(?<!\\)\$.+\$|\\\(|(?<!\\)\\\[", text, re.DOTALL)
    return _parse(text if delimited else rf"\boxed{{{text}}}") if text and label is not None else []


def _parse_response(text: str) -> list[Any]:
    """Read what follows the reasoning. An answer after `####` counts unless a box comes later."""
    text = text.rpartition("</think>")[2]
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
