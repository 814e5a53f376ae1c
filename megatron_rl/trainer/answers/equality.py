"""Decide whether an answer, as a whole, equals a label's."""

import logging
import re
from typing import Any

from megatron_rl.trainer.answers.formulas import has_words
from megatron_rl.trainer.answers.numbers import CHOICE, NO_UNIT, UPRIGHT, Number, as_words, read_number, unstyled

_EQUALS = re.compile(r"(?<![<>!])=|\\approx")
_SEVERAL = re.compile(r"(?<![a-z]{2})[;,](?!\d{3})|\band\b|\\q?quad|\\\\|[<>]|\\(?:[lgn]eq?|pm)\b")
# math-verify would divide a time or a ratio, and multiply a word's letters.
_NOT_ARITHMETIC = re.compile(r"\d++(?: ?: ?\d++)++|[A-Za-z]{4,}+")
_DIVISION = re.compile(r"[-(\d.,) ]++/[-(\d.,) ]++")
_OPERATOR = r"(?:[-+*/]|\\times|\\cdot|\\div)"
_ARITHMETIC = re.compile(rf"(?=.*[\d)}}]{_OPERATOR})(?:[\d.,(){{}}]|\\[dt]?frac|{_OPERATOR})++")
_TRAILING_UNIT = re.compile(
    rf"(?<=[\d}})a-z])(?:(?:[\s/~]|\\[,;! ])*+(?:{UPRIGHT}[A-Za-z\s/~.]++\}}"
    r"|(?<=[\d})] )(?!abc)[a-z]{4,}(?: [a-z]{2,})*|(?<= )(?:[ckm]m|kg|ft))(?:\^\{?-?\d\}?)?)++$"
)
_BASE_OR_DAYTIME = re.compile(r"\d_\{? ?(\d+)|\d ?([ap])\.?m\b")  # math-verify overlooks both


def is_number(answer: str, label: Number) -> bool | None:
    """None if the answer is not written as a number. It may be the end of an equation, or be said in two ways."""
    options = [_values(option) for option in re.split(r"\bor\b", unstyled(as_words(answer)), maxsplit=3)]
    if not all(options):
        return None
    first, *others = (values[0] for values in options)
    if not all(_restates(first, other) or _restates(other, first) for other in others) or len(others) > 1:
        return False
    return any(value.matches(label) for values in options for value in values) and not _is_division(answer, label)


def _values(text: str) -> list[Number]:
    """The right side of an equation, and the side before it if the right side is that number rounded."""
    *before, last = _EQUALS.split(text)
    number = read_number(last)
    if number is None or _SEVERAL.search(re.sub(r"\([^()]*\)|\{[^{}]*\}", "", " ".join(before))):
        return []
    exact = read_number(before[-1]) if before else None
    return [number, exact] if exact and (exact.rounds_to(number) or exact.matches(number)) else [number]


def _restates(exact: Number, other: Number) -> bool:
    return exact.matches(other) or (exact.is_endless and exact.rounds_to(other, fewest_decimals=2))


def _is_division(answer: str, label: Number) -> bool:
    """One slash makes a fraction, unless the label is a whole number."""
    return label.value.denominator == 1 and bool(_DIVISION.match(_EQUALS.split(unstyled(answer))[-1].strip()))


def is_equal(answer: str, label: str) -> bool:
    """Numbers are compared exactly, words as text, and formulas by math-verify."""
    kinds = [_BASE_OR_DAYTIME.findall(unstyled(text).lower()) for text in (answer, label)]
    if all(kinds) and set(kinds[0]) != set(kinds[1]):
        return False
    if (number := read_number(label, is_label=True)) and (verdict := is_number(answer, number)) is not None:
        return verdict
    if is_same_text(answer, label) or is_same_text(_chosen(answer), label):
        return True
    if all(_NOT_ARITHMETIC.fullmatch(unstyled(text)) for text in (answer, label)):
        return False
    if len(answer) > 200 + 5 * len(label):  # math-verify's time grows steeply
        return False
    answer = _without_unit(answer)
    if number and not _is_worked_out(answer, number):
        return False
    from math_verify import verify  # type: ignore[import-untyped]

    right = _parse(number.latex if number else _without_unit(label))
    given = _parse(re.sub(r"(?<=[^=\s])\s*\\approx[^,]*$", "", answer))
    # Its timeouts are signals, which work on the main thread alone and give a wrong answer's 0. The grader has its own.
    return verify(right, given, float_rounding=number.decimals if number else 6, timeout_seconds=None)


def is_same_text(answer: str, label: str) -> bool:
    """Apart from fonts, spacing, delimiters, and the letter case of words."""
    texts = (unstyled(text).rstrip(". ") for text in (answer, label))
    texts = (text.casefold() if re.fullmatch(r"[^\W\d]{2}[\w ]*", text) else text for text in texts)
    return len({re.sub(r"(?<!\d) | (?!\d)|^\((?=[A-J]\)$)|(?<=^\([A-J])\)$", "", text) for text in texts}) == 1


def _chosen(answer: str) -> str:
    """The B of "(B) 12", and the yes of "Yes, it is prime", unless another choice follows."""
    found = CHOICE.match(text := unstyled(answer))
    if not found or re.search(
        r"\b(?:or|maybe|perhaps)\b|\b[A-J](?:[).]|$)|^(?i:yes|no|true|false)$", text[found.end() :]
    ):
        return answer
    return found[1] or found[2]


def _is_worked_out(answer: str, label: Number) -> bool:
    """Repeating the question's "12 + 10" is no answer, though "22 = 12 + 10" is. Nor are numbers among words."""
    plain = unstyled(answer)
    *before, last = _EQUALS.split(plain)
    if has_words(plain) or re.search(r"\d \d", plain):
        return False
    return label in map(read_number, before) or not _ARITHMETIC.fullmatch(last.replace(" ", ""))


def _without_unit(text: str) -> str:
    unit = _TRAILING_UNIT.search(text)
    return text[: unit.start()] if unit and not NO_UNIT.search(unit[0]) else text


def _parse(formula: str) -> list[Any]:
    """Its own removal of units would read `2t` as 2, and drop all from the first `\\text` on."""
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeouts are off
    reading = LatexNormalizationConfig(malformed_operators=True, nits=True, boxed="none")
    config = LatexExtractionConfig(boxed_match_priority=-1, normalization_config=reading)
    formula = re.sub(r"\\sqrt (\d+)", r"\\sqrt{\1}", re.sub(r"\\?\$", "", " ".join(formula.split())))
    return parse(f"$${formula} $$", [config], extraction_mode="first_match", parsing_timeout=None, raise_on_error=True)
