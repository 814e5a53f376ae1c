"""Read a label as the answers that it accepts, whichever way a file has stored it."""

import re
import struct
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from megatron_rl.trainer.answers.formulas import BOX_COMMAND, DELIMITER, has_words
from megatron_rl.trainer.answers.marks import Reply
from megatron_rl.trainer.answers.numbers import tidy
from megatron_rl.trainer.answers.reasoning import outside_reasoning

_FLOAT = r"[-+]?(?:\d++(?:\.\d*+)?|\.\d++)(?:[eE][-+]?\d{1,3})?"  # as a program prints one
_PLAIN_NUMBER = re.compile(rf"{_FLOAT}|-?\d{{1,3}}(?:,\d{{3}})++(?:\.\d++)?")
_QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
_ITEM = re.compile(rf"(?:(?:np\.\w+|Decimal)\()?({_QUOTED}|{_FLOAT}|null|None|nan|NaN)\)?")
_LIST = re.compile(rf"(?:array\()?\[\s*+(?P<items>(?:{_ITEM.pattern}(?:[,\s]++|(?=\])))*+)\](?:(?:, dtype=\S+)?\))?")
# An escape that starts a command, as in "\frac" or "\neq", is LaTeX whose backslash was not doubled.
_ESCAPE = re.compile(r"""\\(?:([\\"'/])|u([0-9a-fA-F]{4})|x([0-9a-f]{2})|n(?![a-z]))""")


def label_items(label: Any, *, may_be_interval: bool = True) -> list[Any]:
    """Return the entries of a list, or of its text from JSON, Python or NumPy. Any other label is the only entry.

    Different numbers with commas and no quotes, as in "[0, 1]", are an interval or a vector wherever they can be.
    """
    if not isinstance(label, str):
        is_list = isinstance(label, Iterable) and not isinstance(label, Mapping | bytes)
        return list(label) if is_list else [label]
    if not (found := _LIST.fullmatch(label.strip())):
        return [_unquoted(label) if re.fullmatch(_QUOTED, label) else label]
    items = _ITEM.findall(found["items"])
    is_numbers = re.fullmatch(r"\[[-+.,\deE\s]*\]", found[0]) and "," in found[0]
    if may_be_interval and is_numbers and len(set(map(Decimal, items))) > 1:
        return [label]
    return [None if item == "None" else _unquoted(item) for item in items]


def _unquoted(item: str) -> str:
    def unescape(found: re.Match[str]) -> str:
        return found[1] or chr(int(found[2] or found[3] or "a", 16))

    return _ESCAPE.sub(unescape, item[1:-1]) if item[0] in "\"'" else item


def label_answers(item: Any) -> list[str]:
    """Return the answer that one entry states. A float32 with a double's digits also has the one that was written."""
    if (number := _as_stored(item)) is not None:
        return [str(each) for each in dict.fromkeys([_narrowed(number), number])]
    text = "" if item is None else tidy(str(item)).strip()
    is_delimited = len(DELIMITER.findall(text)) > 1
    if BOX_COMMAND.search(text) or "####" in text or has_words(text):
        reply = Reply(outside_reasoning(text)[-1], may_be_words="####" in text and not BOX_COMMAND.search(text))
        if (marked := reply.marked()) is not None:
            return [marked]
        text = re.sub(r"^[A-Z][A-Za-z ,]+ (?:is|are) (?=\$|\\\()", "", text)
    return [DELIMITER.sub("", text).strip().rstrip(".") if is_delimited else text]


def label_number(label: Any) -> Decimal | None:
    """Read a label that is one number in decimals, or a worked solution that ends in `#### number`."""
    items = label_items(label)
    number = _as_stored(items[0]) if len(items) == 1 else None
    return None if number is None else _narrowed(number)


def _as_stored(item: Any) -> Decimal | None:
    text = tidy(str(item).rpartition("####")[2]).strip().removeprefix("$").removesuffix(".")
    return Decimal(text.replace(",", "")) if _PLAIN_NUMBER.fullmatch(text) else None


def _narrowed(number: Decimal) -> Decimal:
    """Turn 2.700000047683716 back into 2.7, if the digits are those of a float32, and too many to be so by chance."""
    count = len(number.normalize().as_tuple().digits)
    is_count = number == number.to_integral_value() and (number.as_tuple().exponent == 0 or abs(number) < 2**53)
    if not 8 <= count <= 17 or is_count or abs(number.adjusted()) > 37:
        return number
    single = struct.pack("f", float(number))
    [value] = struct.unpack("f", single)
    if float(number) not in (value, float(f"{value:.{count}g}")):
        return number
    texts = (f"{value:.{fewer}g}" for fewer in range(1, count - 2))
    return next((Decimal(text) for text in texts if struct.pack("f", float(text)) == single), number)
