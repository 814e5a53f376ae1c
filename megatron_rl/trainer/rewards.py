"""What a reward function is given, and the one that ships."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from megatron_rl.config import Section

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")


class RewardConfig(Section):
    name: str = "auto"
    """`last_number`, `none`, or `module:function` from an `Attempt` to a number. `auto` is the first if the rows have
    labels, and otherwise `none`."""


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


REWARDS = {"last_number": last_number, "none": None}
