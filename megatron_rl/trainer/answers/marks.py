"""Choose a text's last answer. Only one is ever chosen, and it includes whatever the text offers along with it.

A firm mark is a box, answer tags, or a line such as `Answer: 5`. Bold type, and a sentence after `Answer:`, also occur
within the working, so they count only if the working does not go on after them.
"""

import re
from bisect import bisect_left
from dataclasses import dataclass

from megatron_rl.trainer.answers.formulas import BOX, END, LATEX, NAMING, bracket, find_formulas, has_words
from megatron_rl.trainer.answers.numbers import tidy

_TAG = r"(?:final[_ ])?answer|solution"
_OPEN_TAG, _CLOSE_TAG = rf"<(?:{_TAG})>|<\|begin_of_box\|>", rf"</(?:{_TAG})>|<\|end_of_box\|>"
TAGS = re.compile(f"{_OPEN_TAG}|{_CLOSE_TAG}", re.IGNORECASE)
_TAGGED = re.compile(rf"(?:{_OPEN_TAG})((?:(?!{TAGS.pattern}).)*+)(?:{_CLOSE_TAG}|\Z)", re.IGNORECASE | re.DOTALL)
_NOISE = re.compile(r"<<[^<>\n]*+>>|[\x01-\x05\r`]")  # GSM8K's calculator notes, and our own brackets
_OTHER_TAGS = re.compile(rf"{TAGS.pattern}|<\|\w++\|>|</?(?:response|output|result)>", re.IGNORECASE)
_BOLD, _BOLD_END = "\x04", "\x05"  # like the brackets \x01 to \x03 of `formulas`
_BOLD_TYPE = re.compile(
    r"(?<![\d)*])\*{2,3}([^\s*](?:[^*\n]|\*(?!\*))*+)\*{2,3}|\b__([^_\n]++)__|<(?:b|strong)>([^<\n]++)</(?:b|strong)>"
)
_BOLD_LATEX = re.compile(r"\\(?:text|math)bf\{[-\d\\].*\}")
_BOLD_SPAN = re.compile(r"\x04([^\x04\x05]*+)\x05(?!:)")
_LINE_MARK = re.compile(
    r"""(?P<aside>\b(?:if|whether|of|(?:check|verify|confirm)(?:ing)?)\ (?:the|my|our)\ (?:final\ )?)?
    (?: (?P<hashes>(?<!\#)\#{4}(?!\#))
      | (?P<verb> \banswers?(?:\ to\ [\w ]{1,40}?)?\ (?:is|are|(?:would|should|must|will)\ be)\b
        | 答案[是为] )
      | (?:\bfinal[ _]|\b)answer[\x04\x05"'\ ]{0,3}[:=] | \bfinal\ answer(?=\x05?\ \d)
      | (?<![a-z]\ )\b(?:final\ )?answer[\x05\ ]{0,3}(?=\n) | 答案[\x04\x05]?: )""",
    re.VERBOSE | re.IGNORECASE,
)
_LEAD_IN = re.compile(
    r"""(?:[\s:\x04\x05"'*>]|(?<=\n)-\ |(?:indeed|therefore|thus|then|just|simply|exactly|about|approximately
    |actually|still|either|option|equal\ to)\b,?)*+""",
    re.VERBOSE | re.IGNORECASE,
)
_SENTENCE = re.compile(r"(?:[\x01\x02][^\x03]*+\x03|:[\s\x04\x05]*+|\.(?![\s\x04\x05]|\Z)|[^.\n])*+")
_NUMBERED = re.compile(r"(\d++)[.)] ++\x04?[A-Z]")
_HEADING = re.compile(r":$|^\d++[.)] |^[A-Z][a-z]++ \d")
_FEW_WORDS = re.compile(r"[ \x05]*+(?:(?!because|since)[^\W\d]++[ \x05]*+){0,3}+(?:[^\w ]|because|since|\Z)")
_ENDS_SENTENCE = re.compile(r"[ !]*+(?:\.(?!\d)|\n|\Z)")
# The words between a mark and what follows tell a new answer from a remark on the old one.
_CORRECTION = re.compile(r"\b(?:wait|actually|correction|corrected|mistake|wrong|sorry|oops|rather|no,)", re.IGNORECASE)
_ASIDE = re.compile(r"check|verif|\b(?:note|because|since|explanation)\b|(?<=\s)\(", re.IGNORECASE)
_CONCLUSION = re.compile(r"(?:=|\b(?:so|thus|therefore|hence|then|finally|total|gets?|gives?)\b)[^\d\n]{0,80}\d", re.I)
_DENIAL = re.compile(r"(?:\bnot|n't|\bnever|\bthan)(?: be| equal(?: to)?)?[ \x04]*$", re.IGNORECASE)
_CIRCUMSTANCE = re.compile(r"\b(?:in|after|for|on|per|over|from|within|during|the|all|with|at)[ \x04]*$", re.IGNORECASE)
# What stands between two formulas that are offered together.
_OR = re.compile(
    r"\W*+(?P<unit>[a-z]+\b)??\W*+"
    r"(?:\b(?:or|maybe|perhaps|possibly|alternatively|but(?= it (?:could|might|may)))\b\W*+|或者?\W*+)+"
    rf"(?:(?:it|is|could|might|may|be|else|even|also)\b\W*+)*(?:{NAMING}\W*)?",
    re.IGNORECASE,
)
_AND = re.compile(
    r" ?(?:(?:hours?|minutes?|feet|ft|dollars?) (?:and)?|(?P<unit>[a-z]+ ?)??(?:[,;&] ?(?:and)?|and)"
    rf"|to|remainder|plus|minus|times|over|out of|divided by) ?(?:{NAMING} ?)?"
)
_NEXT_WORD = re.compile(r"[ \x05]*([a-z]*)")


@dataclass(frozen=True)
class _Mark:
    """The answer is `text`, or else the formula at `index` with its neighbours."""

    end: int
    is_firm: bool
    index: int = -1
    text: str | None = None
    may_be_aside: bool = False


class Reply:
    """A text without reasoning. With `may_be_words`, a word such as "yes" is an answer wherever a number would be."""

    def __init__(self, text: str, *, may_be_words: bool = False) -> None:
        self._may_be_words = may_be_words
        text = _TAGGED.sub(self._tag_as_box, tidy(_NOISE.sub("", text)))
        text = bracket(_OTHER_TAGS.sub(" ", text))
        self._text = _BOLD_TYPE.sub(lambda found: _BOLD + found[found.lastindex or 0] + _BOLD_END, text)
        self._formulas = find_formulas(self._text)
        self._starts = [formula.start for formula in self._formulas]

    def _tag_as_box(self, found: re.Match[str]) -> str:
        content = found[1].strip()
        reply = Reply("Answer: " + (content if has_words(content) else " ".join(content.split())), may_be_words=True)
        return BOX + (reply.marked() or reply.unmarked() or "") + END

    def marked(self) -> str | None:
        """The last marked answer, which is empty if its mark is."""
        boxes = [_Mark(formula.end, True, at) for at, formula in enumerate(self._formulas) if formula.is_boxed]
        marks = sorted([*self._lines(), *self._bold(), *boxes], key=lambda mark: (mark.end, mark.is_firm))
        if not marks:
            return None
        last, firm = marks[-1], next((mark for mark in reversed(marks) if mark.is_firm), None)
        if firm and last.may_be_aside and not self._replaces(last, firm):
            last = firm
        if not last.is_firm and _CONCLUSION.search(_ASIDE.split(self._text[last.end :], maxsplit=1)[0]):
            return None
        return self._together(last.index) if last.text is None else re.sub("[\x01-\x05]", "", last.text).strip(" \"'*")

    def unmarked(self) -> str | None:
        """The last formula that is more than a name, and is not denied."""
        found = self._values(0, len(self._text))
        if self._may_be_words:
            found += [at for at, start in enumerate(self._starts) if self._text.startswith(LATEX, start)]
        return self._together(max(found), is_marked=False) if found else None

    def _values(self, start: int, end: int) -> list[int]:
        within = range(bisect_left(self._starts, start), bisect_left(self._starts, end))
        return [
            at
            for at in within
            if re.search(r"[\d\\]|\w ?[-+^=] ?\w", self._formulas[at].text) and not self._follows(_DENIAL, at)
        ]

    def _follows(self, words: re.Pattern[str], at: int) -> bool:
        return bool(words.search(self._text, max(self._starts[at] - 20, 0), self._starts[at]))

    def _leading(self, start: int, end: int) -> int | None:
        at = bisect_left(self._starts, start)
        return at if self._starts[at : at + 1] == [start] and start < end else None

    def _is_within(self, line: re.Match[str]) -> bool:
        before = bisect_left(self._starts, line.start()) - 1
        return before >= 0 and self._formulas[before].end > line.start()

    def _lines(self) -> list[_Mark]:
        lines = [line for line in _LINE_MARK.finditer(self._text) if not (line["aside"] or self._is_within(line))]
        limits = [*(line.start() for line in lines[1:]), len(self._text)]
        hashes = sum(bool(line["hashes"]) for line in lines)
        return [mark for line, limit in zip(lines, limits, strict=False) if (mark := self._line(line, limit, hashes))]

    def _line(self, line: re.Match[str], limit: int, hashes: int) -> _Mark | None:
        """Read what follows a mark such as `Answer:`, up to the next one at `limit`."""
        start = _end(_LEAD_IN, self._text, line.end(), limit)
        end = _end(_SENTENCE, self._text, start, limit)
        sentence, values, at = self._text[start:end], self._values(start, end), self._leading(start, end)
        numbered = _NUMBERED.match(self._text, start)
        starts_line = line["hashes"] or "\n" in self._text[line.end() : start]
        if numbered and starts_line and (numbered[1] == "1" or hashes > 1):
            return None  # the first item of a list, or one of several headings
        goes_on = values and self._link(values[-1], is_marked=False) == " or " and self._starts[values[-1] + 1] >= end
        is_whole = not (goes_on or has_words(sentence) or re.search(rf"[{BOX}{_BOLD}]| \(\d", sentence))
        sentence = sentence.rstrip("! ")
        if at is not None:
            formula = self._formulas[at]
            is_firm = not re.search(r"[\d)] ?=", formula.text) and bool(_FEW_WORDS.match(self._text, formula.end))
            return _Mark(end, is_firm, text=sentence) if is_whole else _Mark(formula.end, is_firm, at)
        if values and is_whole:
            return _Mark(end, True, text=sentence)
        if line["verb"] or line["hashes"]:  # these also start remarks and headings
            is_word = self._may_be_words and sentence and not re.match("correct|right", sentence)
            return _Mark(end, False, text=sentence, may_be_aside=True) if is_word else None
        if values:
            at = next((at for at in reversed(values) if not self._follows(_CIRCUMSTANCE, at)), values[-1])
            return _Mark(self._formulas[at].end, False, at)
        introduces_working = self._values(end, limit) and not self._may_be_words
        return None if introduces_working else _Mark(end, len(sentence.split()) == 1, text=sentence)

    def _bold(self) -> list[_Mark]:
        in_latex = (at for at, formula in enumerate(self._formulas) if _BOLD_LATEX.fullmatch(formula.text))
        marks = [_Mark(self._formulas[at].end, False, at, may_be_aside=True) for at in in_latex]
        text_end = len(self._text.rstrip(". \n"))
        for bold in _BOLD_SPAN.finditer(self._text):
            if _HEADING.search(bold[1]) or _ASIDE.match(bold[1]) or _LINE_MARK.search(bold[1] + "\n"):
                continue
            values = self._values(*bold.span())
            is_title = self._text[bold.start() - 1 : bold.start()] in "\n" and not bold[1].endswith(".")
            if values and (self._leading(*bold.span(1)) is not None or (len(values) == 1 and not is_title)):
                marks.append(_Mark(bold.end(), False, values[0], may_be_aside=True))
            elif self._may_be_words and not values and not (is_title and bold.end() < text_end):
                marks.append(_Mark(bold.end(), False, text=bold[1].rstrip("."), may_be_aside=True))
        return marks

    def _replaces(self, later: _Mark, firm: _Mark) -> bool:
        """After a firm mark, a later one must be a correction, or a value in bold type that ends a sentence."""
        between = self._text[firm.end : later.end]
        ends = _ENDS_SENTENCE.match(self._text, later.end) or between.endswith("." + _BOLD_END)
        concludes = later.text is None and _BOLD in between and ends and not _ASIDE.search(between)
        return bool(concludes or _CORRECTION.search(between))

    def _together(self, at: int, *, is_marked: bool = True) -> str:
        first = last = at
        while self._link(first - 1, is_marked=False):
            first -= 1
        while self._link(last, is_marked=is_marked):
            last += 1
        texts = dict.fromkeys(formula.text for formula in self._formulas[first : last + 1])
        return self._link(first, is_marked=True).join(texts)

    def _link(self, at: int, *, is_marked: bool) -> str:
        """What joins the formula at `at` and the next into one answer, if anything does."""
        if not 0 <= at < len(self._formulas) - 1:
            return ""
        left, right = self._formulas[at : at + 2]
        gap = re.sub("[ \x04\x05]+", " ", self._text[left.end : right.start])
        after = self._text[right.end : _end(_NEXT_WORD, self._text, right.end, len(self._text))].strip(" \x05")
        names = [formula.text.rpartition("=")[0].strip(" $") for formula in (left, right)]
        is_next_step = names[0] != names[1] and (names[1] or right.is_boxed) and not left.is_boxed
        if len(gap) > 40:
            return ""
        if found := _OR.fullmatch(gap):
            # "90 minutes, or 1.5 hours" and "2x = 4, or x = 2" offer no choice.
            is_converted = after in ("less", "more", "fewer") or (found["unit"] and after not in ("", found["unit"]))
            return "" if is_converted or (is_next_step and names[0]) else " or "
        if left.is_boxed != right.is_boxed or not (found := _AND.fullmatch(gap)):
            return ""
        if found["unit"] and found["unit"].strip() != after and not left.is_boxed:
            return ""
        return ", " if is_marked or left.is_boxed or not (is_next_step or after) else ""


def _end(pattern: re.Pattern[str], text: str, start: int, limit: int) -> int:
    found = pattern.match(text, start, limit)
    return found.end() if found else start
