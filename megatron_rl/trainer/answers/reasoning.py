"""The marks with which model families set their reasoning apart from their reply."""

import re

_TAG = r"(?:\w{1,12}[:_])?(?:think|thinking|thought|reasoning)"
# The marks that open reasoning, and those that close it.
_MARKS = {
    rf"<{_TAG}>": rf"</{_TAG}>",
    r"\[THINK\]": r"\[/THINK\]",
    "◁think▷": "◁/think▷",
    r"<\|begin_of_thought\|>": r"<\|end_of_thought\|>",
    r"<\|START_THINKING\|>": r"<\|END_THINKING\|>",
    r"<\|inner_prefix\|>": r"<\|inner_suffix\|>",
    r"<\|content_thinking\|>": r"<\|content_text\|>",
    r"<\|channel>(?:thought)?": r"<channel\|>",
    r"<\|channel\|>(?:analysis<\|message\|>)?": r"<\|channel\|>\s*final[^<]{0,20}<\|message\|>",
    r"to=self\s*<\|message\|>": r"to=user\s*<\|message\|>",
}
OPENS = re.compile("|".join(_MARKS), re.IGNORECASE)
CLOSES = re.compile("|".join(_MARKS.values()), re.IGNORECASE)


def outside_reasoning(text: str) -> list[str]:
    """Return the text around the reasoning, which the prompt may have opened. Reasoning left open leaves nothing."""
    *closed, reply = CLOSES.split(text)
    before = [part[: opens.start()] for part in closed if (opens := OPENS.search(part))]
    return [""] if OPENS.search(reply) else [*before, reply]
