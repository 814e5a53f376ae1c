"""Find the formulas in a text, each of them whole: in a box, between LaTeX's delimiters, or bare among words."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from megatron_rl.trainer.answers.numbers import FUNCTIONS, TEXT_COMMAND

# Control characters stand for the brackets of a box and of LaTeX, so that nothing later has to match braces.
BOX, LATEX, END = "\x01", "\x02", "\x03"
NAMING = r"[a-zA-Z](?:_\{?\w\}?)? ?="
BOX_COMMAND = re.compile(r"\\(?:boxed|fbox|framebox|[bB]box(?:\[[^][]{0,80}\])?)(?![a-z])\s*+")
DELIMITER = re.compile(r"(?<!\\)(?:\$|\\[][()])")
_BOX = re.compile(BOX_COMMAND.pattern + r"(?:\{|(?P<bare>[-\d\\](?:[^\s$.\\]|\.\d|\\[a-z])*+))")
_CONJUNCTION = re.compile(rf"\\q?quad|{TEXT_COMMAND}\{{[ ,]*+(and|or) *+\}}")
_BRACE = re.compile(r"\\.|[{}]")
_DELIMITED = re.compile(
    r"(?<!\\)(?:\$\$((?:[^$]|\$(?!\$))++)\$\$|\\\[((?:[^\\]|\\[^][])*+)\\\]|\\\(((?:[^\\]|\\[^()])*+)\\\)"
    r"|\$(?P<inline>(?:\\.|[^$\n\\])++)\$(?!\d))",
    re.DOTALL,
)
_COMMAND = rf"(?:{TEXT_COMMAND}|\\(?:begin|end|operatorname))\s*+\{{[^{{}}\x01-\x03]*+\}}|\\[a-zA-Z]++"
_SHORT_WORD = r"(?i:is|or|to|in|of|so|if|on|no|it|we)\b"
_WORD = re.compile(rf"{_COMMAND}|{FUNCTIONS}\b|(?P<word>(?<![\w^{{])(?:[A-Za-z]{{3,}}|{_SHORT_WORD})|[\u3400-\u9fff])")
# What comes before the last step of a derivation.
_STEP = re.compile(rf"\\(?:implies|Rightarrow|therefore|iff)|[-=]>|{TEXT_COMMAND}\{{[^{{}}]*: *\}}")
_ROWS = re.compile(r"\\(?:begin|end)\{(?:align|gather|split|eq)[a-z]*+\*?\}")
_TOKEN = re.compile(
    rf"""(?P<closed>[\x01\x02][^\x03]*+\x03)
    | (?P<math> \d++(?:\ (?:and\ )?\d++/\d|[.,:]\d|\d)*+[A-Za-z]*+ | (?<![\w.)])\.\d++ | {_COMMAND} | \\[^\n\x01-\x03]
      | {FUNCTIONS}(?=[ (\d]*+[(\d]) | (?<![a-z])pi\b | (?:(?<=[-+^=(])|(?<=[-+]\ ))(?!{_SHORT_WORD})[a-z]{{2}}\b
      | (?:negative|(?<=is\ )minus)(?=\ \d) | (?![aAI]\ [a-zA-Z]{{2}}|[aAI]\ \$?\d)[A-Za-z](?![A-Za-z']|-[a-z]{{4}})
      | (?<=\ )(?:hundred|thousand|[mb]illion|trillion|percent|squared|cubed|factorial)\b | [万亿]
      | (?!</?[a-z]\w++>)[-+*/^_=<>&] | (?<!\ )\| | \|(?!\ ) | [][(){{}}%!$£€¥] )
    | (?P<comma>,) | (?<!\#)\#\d++ | </?[a-z]\w++> | [A-Za-z][A-Za-z\d']*+(?:/[a-z]++)?(?:\^\{{?-?\d\}}?)? | [^ ]""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Formula:
    start: int
    end: int
    text: str
    is_boxed: bool = False


def has_words(text: str) -> bool:
    return any(found["word"] for found in _WORD.finditer(text))


def without_brackets(text: str) -> str:
    return re.sub("[\x01-\x03]", "", text)


def bracket(text: str) -> str:
    """Put boxes and delimited LaTeX between the control characters."""
    text, parts, at, done = _bracket_boxes(text), [], 0, 0
    while found := _DELIMITED.search(text, at):
        content, at = " ".join(found[found.lastindex or 0].split()), found.end()
        is_price = found["inline"] and not re.match(r"[\\(a-z]", found["inline"]) and has_words(content)
        if is_price and BOX not in content:  # with the prose up to the next price
            at -= 1
            continue
        parts += [text[done : found.start()], content if BOX in content or END in content else LATEX + content + END]
        done = at
    return "".join([*parts, text[done:]])


def _bracket_boxes(text: str) -> str:
    """A box that is never closed is empty."""
    opened, ends = [], {}
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            opened.append(brace.end())
        elif brace[0] == "}" and opened:
            ends[opened.pop()] = brace.end()
    parts, done = [], 0
    while box := _BOX.search(text, done):
        end = box.end() if box["bare"] else ends.get(box.end(), box.end())
        content = DELIMITER.sub("", box["bare"] or text[box.end() : end - 1])
        parts += [text[done : box.start()], BOX + without_brackets(BOX_COMMAND.sub("", content)) + END]
        done = end
    parts.append(text[done:])
    parts[::2] = [_CONJUNCTION.sub(r" \1 ", between) for between in parts[::2]]
    return "".join(parts)


def find_formulas(text: str) -> list[Formula]:
    """`text` has been through `bracket`."""
    return [formula for start, end in _runs(text) if (formula := _trimmed(text, start, end))]


def _runs(text: str) -> Iterator[tuple[int, int]]:
    """A word ends a run of symbols, as does a space between two numbers or before a parenthesis."""
    start = end = depth = 0
    last = ""
    for token in _TOKEN.finditer(text):
        is_symbol = token["math"] or (token["comma"] and depth > 0) or token[0].startswith(LATEX)
        is_apart = token.start() > end and re.fullmatch(r"[\d)%!\x03][\d($\x02]", last[-1:] + token[0][0])
        if last and (not is_symbol or is_apart):
            yield start, end
            last, depth = "", 0
        if is_symbol:
            start, end, last = start if last else token.start(), token.end(), token[0]
            depth += (last in ("(", "[", "{", r"\{")) - (last in (")", "]", "}", r"\}"))
        elif token["closed"]:
            yield token.span()
    if last:
        yield start, end


def _trimmed(text: str, start: int, end: int) -> Formula | None:
    """Leave out what belongs to the prose around a run: a bullet, a dash, emphasis, half a parenthesis."""
    run = text[start:end]
    if run.startswith(BOX):
        percent = r"\%" * (text.startswith(("%", r"\%"), end) and "%" not in run)
        return Formula(start, end, run[1:-1].strip() + percent, is_boxed=True)
    is_dash = run.startswith("- ") and not text.endswith((": ", "is "), 0, start)
    is_hyphen = run.startswith("-") and text[start - 1 : start].isalpha() and text[start - 1].isascii()
    opens = sum(map(run.count, "([{")) - sum(map(run.count, ")]}"))
    left = run[is_dash or is_hyphen :].lstrip(" *_|!" + "([{" * (opens > 0))
    kept = left.rstrip(" -+*/_=<>&,!|$([" + ")]}" * (opens < 0))
    if not re.search(r"[\w\\]", kept) or re.fullmatch(NAMING, left):
        return None
    start = end - len(left)
    formula = without_brackets(kept)
    if _ROWS.search(formula):
        formula = _ROWS.sub("", formula).replace("&", "").rstrip(" \\").rpartition("\\\\")[2]
    return Formula(start, start + len(kept), _STEP.split(formula)[-1].strip())
