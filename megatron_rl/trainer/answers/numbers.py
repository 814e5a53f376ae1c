"""Read a text that is one number, in any spelling, as an exact fraction. A text that says more is no number."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cache

MAX_DIGITS = 1000
TEXT_COMMAND = r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|bm|underline)(?![a-z])"
UPRIGHT = r"\\(?:text(?:rm|normal)?|mathrm|mbox)\s*\{(?!\s*(?:[ei]\s*\}|is\b))"  # opens what can be a unit
CHOICE = re.compile(r"\(?([A-J])[).:] |(?i:(yes|no|true|false)[,.:;] )")  # with its wording or its reason after it
FUNCTIONS = r"(?:sqrt|pi|log|ln|exp|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?)"

_SIGNS = {
    **dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\ufe63", "-"),
    **dict.fromkeys("\u2044\u2215", "/"),
    **dict.fromkeys("°\u00ba\u02da", r"^{\circ}"),
    **dict.fromkeys("\u00b7\u22c5", r"\cdot "),
    **{"\u00d7": r"\times ", "÷": r"\div ", "≈": r"\approx ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne "},
    **{"π": r"\pi ", "√": r"\sqrt ", "∞": r"\infty ", "\u222a": r"\cup ", "\u2019": "'", "。": ". ", "\u200b": ""},
}
_SCRIPTS = re.compile(r"([⁰¹²³⁴-⁹⁺⁻]+)|[₀-₉]+")
_SEPARATOR = r"(?:\{,\}(?:\\!)?|, ?\\! ?|\{\\,\}|\\[,;: ] ?|\\thinspace ?|\\text\{,\}|[ ~'_])"
_GROUPED = re.compile(rf"(?<![\d.^_])[1-9]\d{{0,2}}(?:{_SEPARATOR}\d{{3}}(?!\d))++")
_REPEATING = re.compile(r"(?<![\d,])(\d{0,20})\.(\d{0,20})\\(?:overline|bar)\{(\d{1,20})\}")

_WRAPPED = re.compile(rf"{TEXT_COMMAND}\s*\{{((?:[^{{}}]|\{{[^{{}}]*+\}})*+)\}}")
_LAYOUT = re.compile(
    r"\\(?:left|right|displaystyle|[lL]arge|bf|rm)(?![a-z])|\\(?:text)?color\{\w++\}|\\[,;:! ()]|\*\*(?!\d)|[~\"`]"
)
_CURRENCY = re.compile(r"\\?[$¢-¥₠-₿]|\\(?:pounds|euro|textdollar)|\b(?:USD?|EUR|GBP|RMB|Rs\.?)(?![A-Za-z])")
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"万": 10**4, "亿": 10**8}
_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:(?:,\d\d)*,\d{3})++|\d++)(?:\.\d*+)?|\.\d++)"
_PART = rf"(?:\{{[ ]?[-+]?[ ]?{_DECIMAL}[ ]?\}}|\d)"
_NUMBER = re.compile(
    rf"""(?:\([A-E]\)|(?i:the|final|answer|total|is|about|approximately)\b|[:\ ])*+ (?:[(\[](?!.*,)|[{{\ ])*+
    (?P<sign>[-+]|\{{-\}}|(?i:negative|minus))?\ ?
    (?: (?:(?P<whole>\d++)\ ?(?:and\ )?)?
        (?: \\(?:[dtcs]|nice)?frac\ ?(?P<top>{_PART})\ ?(?P<bottom>{_PART})
          | \{{?(?P<left>{_DECIMAL})\ ?(?:/|\\over)\ ?(?P<right>-?{_DECIMAL}) )
      | (?:(?P<factor>{_DECIMAL})\ ?(?:\\times|\\cdot|[x*])\ ?)?10\ ?(?:\^|\*\*)\ ?[{{(]?(?P<power>[-+]?\d{{1,3}})
      | (?P<plain>{_DECIMAL}(?:[eE][-+]?\d{{1,3}})?) )
    [)\]}}\ ]*+ (?:(?P<percent>\\?%|per\ ?cent\b)|(?P<scale>{"|".join(_SCALES)})s?)? (?P<unit>.*)""",
    re.VERBOSE,
)
_UNIT = re.compile(
    r"(?::00)?(?:\^ ?\{? ?\\circ ?\}?|\^\{ ?(?:st|nd|rd|th) ?\}|\\(?:degree|circ|cdot|mu(?=.)|Omega)|"
    r"[^\W\d_]++(?: ?\^\{?-?\d\}?)?|[^\w\\^+*=<>!%|])*+"
)
# Words that change or doubt the number before them.
NO_UNIT = re.compile(
    rf"\b(?:{FUNCTIONS}(?<!sec)|n?or|maybe|perhaps|plus|minus|(?<![a-z] )(?:squared|cubed)|factorial|root|hal(?:f|ves)"
    rf"|thirds?|(?:four|fif|six|seven|eigh|nin|ten)ths|{'|'.join(_SCALES)})\b|或"
)
# Letters that are not set as text are variables, unless they are a word or a common unit.
_WORD_OR_UNIT = re.compile(
    r"(?i:[ck]m|mm|m/s|k[gw]h?|ml|ft|in|yd|mi|lbs?|oz|[mk]ph|hrs?|mins?|sec|sq|cc|tb?sp|pc[st]|[kmg]?hz|st|nd|rd|th"
    r"|[ap]\.?m|of)\b|(?<= )(?:(?:a |[A-Za-z]-)?(?!ab[cx]|xy)(?=\w*[aeiouy])[A-Za-z][a-zß-ÿ]{2}|[A-Z][A-Z&][A-Zs])"
    r"|[^\0-\u03ff]"
)
_UNIT_OR_VARIABLE = re.compile(r"(?:(?<= )|(?<=\d\d))(?:[mgshlLANJWVK]|mg|ms|[kMG][JNVBb]|eV|k?Pa)\b")


@dataclass(frozen=True)
class Number:
    """`value` is without any percent sign, so it is 50 for 50%."""

    value: Fraction
    is_percent: bool = False

    def matches(self, label: "Number") -> bool:
        """50% is both 50 and 0.5, since data sets label it in both ways."""
        pairs = [(self.value, label.value)]
        if self.is_percent != label.is_percent:
            pairs.append((self.value / 100, label.value) if self.is_percent else (self.value, label.value / 100))
        return any(_is_equal(*pair) for pair in pairs)

    def rounds_to(self, other: "Number", fewest_decimals: int = 0) -> bool:
        halves_up = self.value * (1 + Fraction(1, 10**30))
        return any(round(halves_up, decimals) == other.value for decimals in range(fewest_decimals, 16))

    @property
    def decimals(self) -> int:
        """How many to compare where digits cannot be exact: six, or for a small number enough to tell it apart."""
        return max(6, 4 + len(str(self.value.denominator)) - len(str(abs(self.value.numerator))))

    @property
    def latex(self) -> str:
        is_decimal = self.value.denominator > 1 and not self.is_endless
        text = f"{Decimal(self.value.numerator) / self.value.denominator:f}" if is_decimal else str(self.value)
        return text + r"\%" * self.is_percent

    @property
    def is_endless(self) -> bool:
        return pow(10, self.value.denominator.bit_length(), self.value.denominator) != 0


def _is_equal(answer: Fraction, label: Fraction) -> bool:
    """Exactly, unless decimals stand for a fraction such as 1/3, or the label has all the digits of a float."""
    decimals, endless = Number(label).decimals, (Number(answer).is_endless, Number(label).is_endless)
    is_long = (label * 10 ** (decimals + 6)).denominator > 1
    if all(endless) or label.denominator == 1 or not (any(endless) or is_long):
        return answer == label
    return round(answer, decimals) == round(label, decimals)


def tidy(text: str) -> str:
    """Write Unicode's digits and signs in ASCII and LaTeX, and drop the thousands separators but for plain commas."""
    text = _SCRIPTS.sub(lambda found: f"{'^' if found[1] else '_'}{{{''.join(map(_plain, found[0]))}}}", text)
    text = re.sub(r"[^\0-\x7f]", lambda found: _plain(found[0]), text)
    text = _REPEATING.sub(_as_fraction, text)
    text = _GROUPED.sub(lambda found: re.sub(r"\D", "", found[0]), text)
    return re.sub(r"(?<=\d)\{[,.]\}(?=\d)", ".", text)


def _as_fraction(repeating: re.Match[str]) -> str:
    whole, once, period = repeating.groups()
    value = (int(whole + once or 0) + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(once)
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


@cache
def _plain(character: str) -> str:
    plain = character if character in _SIGNS else unicodedata.normalize("NFKC", character)
    if fraction := re.fullmatch(r"(\d+)\u2044(\d+)", plain):
        return rf"\frac{{{fraction[1]}}}{{{fraction[2]}}}"
    return "".join(_SIGNS.get(each, each) for each in plain)


def unstyled(text: str) -> str:
    """Drop fonts, spacing and currency signs."""
    for _ in range(2):  # a unit within bold type
        text = _WRAPPED.sub(r" \1 ", text)
    return " ".join(_CURRENCY.sub("", _LAYOUT.sub(" ", text)).split())


def as_words(text: str) -> str:
    """Put a word before a unit that is set as text, so that it is not taken for a variable once `unstyled`."""
    others = rf"{_CURRENCY.pattern}|or|and|th|st|nd|rd|per ?c|[A-E]\)"
    return re.sub(rf"(?:{UPRIGHT}|\\circ\}}?)[\s~]*+(?=[A-Za-z]{{1,3}}\b)(?!{others})", r"\g<0> unit ", text)


def read_number(text: str, *, is_label: bool = False) -> Number | None:
    """Read a `tidy` text. A unit may follow the number, but in a label none that could be a variable, as in `2 m`."""
    found = _NUMBER.fullmatch(unstyled(as_words(text))) if len(text) <= 2 * MAX_DIGITS else None
    if not found or not _UNIT.fullmatch(found["unit"]) or NO_UNIT.search(found["unit"]):
        return None
    if letters := re.compile(r"(?<![\\a-zA-Z])[^\W\d_]+").search(found.string, found.start("unit")):
        units = [_WORD_OR_UNIT] if is_label else [_WORD_OR_UNIT, _UNIT_OR_VARIABLE]
        if not any(unit.match(found.string, letters.start()) for unit in units):
            return None
    if top := found["top"] or found["left"]:
        if not (bottom := _fraction(found["bottom"] or found["right"])):
            return None
        value = _fraction(top) / bottom
        if found["whole"] and not 0 < value < 1:
            return None
        value += int(found["whole"] or 0)
    elif found["power"]:
        value = _fraction(found["factor"] or "1") * Fraction(10) ** int(found["power"])
    else:
        value = _fraction(found["plain"])
    sign = 1 if found["sign"] in (None, "+") else -1
    return Number(sign * value * _SCALES.get(found["scale"], 1), is_percent=bool(found["percent"]))


def _fraction(text: str) -> Fraction:
    return Fraction(re.sub(r"[{}, ]", "", text))
