"""Choose a text's last answer. Only one is ever chosen, and it includes whatever the text offers along with it.

A firm mark is a box, answer tags, or a line such as `Answer: 5`. Only a later firm mark or a correction replaces one.
Bold type, and a sentence after `Answer:`, also occur within the working, so they count only if it does not go on.
"""

import re
from bisect import bisect_left
from dataclasses import dataclass

from megatron_rl.trainer.answers.formulas import BOX, END, LATEX, NAMING, bracket, find_formulas, has_words
from megatron_rl.trainer.answers.numbers import CHOICE, tidy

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
    r"""(?:[\s:\x04\x05"'*>→]|(?<=\n)-\ |(?:indeed|therefore|thus|then|just|simply|exactly|about|approximately
    |actually|still|either|option|equal\ to)\b,?)*+""",
    re.VERBOSE | re.IGNORECASE,
)
_SENTENCE = re.compile(r"(?:[\x01\x02][^\x03]*+\x03|:[\s\x04\x05]*+|\.(?![\s\x04\x05]|\Z)|[^.\n])*+")
_NUMBERED = re.compile(r"(\d++)[.)] ++\x04?[A-Z]")
_HEADING = re.compile(r":$|^\d++[.)] |^[A-Z][a-z]++ \d")
_FEW_WORDS = re.compile(r"[ \x05]*+(?:(?!because|since)[^\W\d]++[ \x05]*+){0,3}+(?:[^\w $/*+=]|because|since|\Z)")
# The words between a mark and what follows tell a new answer from a remark on the old one.
_CORRECTION = re.compile(
    r"\b(?:wait[,.!:\u2014](?! let\W\w+ [\w-]*(?:check|verify))|no, (?:it|that)|(?-i:Actually)|correction|corrected"
    r"|sorry|oops|or rather|(?:my|made a) mistake|(?:that|this|I)\W\w*s wrong)",
    re.IGNORECASE,
)
_CALCULATION = re.compile(r"^=|[\d)] ?=")
_CONDITION = re.compile(
    r"\b(?:if|when|unless|otherwise|suppos\w+|assuming|would|without|note|(?-i:For))\b", re.IGNORECASE
)
_ASIDE = re.compile(r"check|verif|\b(?:note|because|since|explanation)\b|(?<=\s)\(", re.IGNORECASE)
_CONCLUSION = re.compile(
    r"(?:=|\b(?:so|thus|therefore|hence|then|finally|(?<!in )total|gets?|gives?)\b)[^\d\n]{0,80}\d", re.IGNORECASE
)
_DENIAL = re.compile(r"(?:\bnot|n't|\bnever|\bthan|confidence)(?: be| equal(?: to)?)?[ :\x04\x05]*$", re.IGNORECASE)
_CIRCUMSTANCE = re.compile(
    r"\b(?:in|after|for|on|per|over|above|below|from|within|during|the|all|with|at|by|(?<!total )of|to \w+"
    r"|(?<!, )\w+ing|(?:if|when|which|because|since)(?: \w+){0,3})[ \x04]*$|\([^()]*$",
    re.IGNORECASE,
)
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
        marked = reply.marked()
        return BOX + ((reply.unmarked() or "") if marked is None else marked) + END

    def marked(self) -> str | None:
        """The last marked answer, which is empty if its mark is."""
        boxes = [_Mark(formula.end, True, at) for at, formula in enumerate(self._formulas) if formula.is_boxed]
        if not (marks := [*boxes, *self._lines(), *self._bold()]):
            return None
        corrections = _CORRECTION.finditer(self._text, 0, max(mark.end for mark in marks) - 1)
        corrected = max((found.start() for found in corrections), default=-1)
        last = max(marks, key=lambda mark: (mark.end > corrected, mark.is_firm, mark.end))
        if not last.is_firm and self._goes_on(last.end, len(self._text)):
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

    def _goes_on(self, start: int, end: int) -> bool:
        return bool(_CONCLUSION.search(_ASIDE.split(self._text[start:end], maxsplit=1)[0]))

    def _follows(self, words: re.Pattern[str], at: int) -> bool:
        return bool(words.search(self._text, max(self._starts[at] - 30, 0), self._starts[at]))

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
        if BOX in sentence:
            return None
        before = re.split(r"[.!?]\s|\n", self._text[max(line.start() - 200, 0) : line.start()])[-1]
        is_firm = not (line["verb"] and _CONDITION.search(before + line[0] + sentence))
        is_hedged = values and self._link(values[-1], is_marked=False) == " or " and self._starts[values[-1] + 1] >= end
        is_whole = not (is_hedged or has_words(sentence) or re.search(rf"{_BOLD}| \(\d", sentence))
        whole = _Mark(end, is_firm, text=sentence.rstrip("! "))
        if self._may_be_words and CHOICE.match(sentence.replace(_BOLD_END, "")):
            return whole
        if at is not None:
            formula = self._formulas[at]
            is_short = _FEW_WORDS.match(self._text, formula.end)
            if (not is_short or _CALCULATION.search(formula.text)) and self._goes_on(formula.end, limit):
                return None
            if is_short or line["verb"] or line["hashes"] or not values:
                return whole if is_whole else _Mark(formula.end, is_firm, at)
        if values and is_whole:
            return whole
        if line["verb"] or line["hashes"]:  # these also start remarks and headings
            is_word = self._may_be_words and sentence and not re.match("correct|right", sentence)
            return _Mark(end, False, text=whole.text) if is_word else None
        if values:
            return None if self._goes_on(end, limit) else self._stated(values, end)
        if self._values(end, limit) and not self._may_be_words:
            return None  # it introduces the working
        is_alone = len(sentence.split()) == 1 or self._text[end : end + 2].lstrip(".")[:1] in "\n"
        is_cut_off = end == limit < len(self._text)
        return _Mark(end, self._may_be_words and is_alone and not is_cut_off, text=whole.text)

    def _stated(self, values: list[int], end: int) -> _Mark:
        """Of a sentence's values, the one that is no mere circumstance. Where several may be meant, none is."""
        result = self._formulas[values[-1]]
        if _CALCULATION.search(result.text) and not _ASIDE.search(self._text, self._starts[values[0]], result.start):
            return _Mark(end, True, values[-1])
        values = [at for at in values if at == values[0] or not self._link(at - 1, is_marked=True)]
        values = [at for at in values if not self._is_circumstance(at)] or values
        values = [at for at in values if self._text.endswith(_BOLD, 0, self._starts[at])] or values
        *others, last = (self._formulas[at] for at in values)
        if all(other.text == last.text for other in others) or self._goes_on(others[-1].end, last.end):
            return _Mark(end, True, values[-1])
        return _Mark(end, True, text="")

    def _is_circumstance(self, at: int) -> bool:
        """A sum of money may be the answer wherever it stands, as in "she sells 9 eggs for $18"."""
        text = self._formulas[at].text
        return text.startswith("(") or (("$" not in text or "=" in text) and self._follows(_CIRCUMSTANCE, at))

    def _bold(self) -> list[_Mark]:
        in_latex = (at for at, formula in enumerate(self._formulas) if _BOLD_LATEX.fullmatch(formula.text))
        marks = [_Mark(self._formulas[at].end, False, at) for at in in_latex]
        text_end = len(self._text.rstrip(". \n"))
        for bold in _BOLD_SPAN.finditer(self._text):
            if _HEADING.search(bold[1]) or _ASIDE.match(bold[1]) or _LINE_MARK.search(bold[1] + "\n"):
                continue
            values = self._values(*bold.span())
            is_title = self._text[bold.start() - 1 : bold.start()] in "\n" and not bold[1].endswith(".")
            is_title &= not self._text.startswith(",", bold.end())
            if values and (self._leading(*bold.span(1)) is not None or (len(values) == 1 and not is_title)):
                is_same_sentence = marks and not re.search(r"[.,:\n]", self._text[marks[-1].end : bold.start()][-200:])
                if not (is_same_sentence and self._is_circumstance(values[0])):
                    marks.append(_Mark(bold.end(), False, values[0]))
            elif self._may_be_words and not values and not (is_title and bold.end() < text_end):
                marks.append(_Mark(bold.end(), False, text=bold[1].rstrip(".")))
        return marks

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
