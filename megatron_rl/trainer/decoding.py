"""The text of the model's turns, as a reward gets it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from megatron_rl.trainer.answers.marks import TAGS
from megatron_rl.trainer.answers.reasoning import CLOSES, OPENS

_PROMPT_TAIL = 16  # tokens, enough for a mark that is spelled out and the space after it


class TurnDecoder:
    """Drops special tokens, except those that mark reasoning or an answer."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._keeps = cache(self._is_text_or_mark)

    def decode(self, turns: Sequence[Sequence[int]], prompt: Sequence[int]) -> list[str]:
        """If the prompt opens reasoning that the first turn never closes, that turn starts with the prompt's mark.

        A reward does not see the prompt, and would otherwise take the reasoning for the reply.
        """
        texts, tail = [self._text(turn) for turn in turns], self._text(prompt[-_PROMPT_TAIL:]).rstrip()
        opened = next((mark[0] for mark in OPENS.finditer(tail) if mark.end() == len(tail)), None)
        if opened and texts and not CLOSES.search(texts[0]):
            texts[0] = opened + texts[0]
        return texts

    def _text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(filter(self._keeps, map(int, tokens))), skip_special_tokens=False)

    def _is_text_or_mark(self, token: int) -> bool:
        text = self._tokenizer.decode([token], skip_special_tokens=False)
        is_mark = text == "<|message|>" or any(marks.search(text) for marks in (OPENS, CLOSES, TAGS))
        return is_mark or text == self._tokenizer.decode([token], skip_special_tokens=True)
