"""The text of the model's turns and of what it read, as a reward gets it."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from megatron_rl.trainer.answers.marks import TAGS
from megatron_rl.trainer.answers.reasoning import CLOSES, OPENS
from megatron_rl.trainer.attempts import Turn

_PROMPT_TAIL = 16  # tokens, enough for a mark that is spelled out and the space after it
_CACHED_PROMPTS = 64
Span = tuple[
    np.ndarray, np.ndarray, int, int
]  # a prompt, a response, and where a turn starts and ends in that response


class TurnDecoder:
    """Drops special tokens, except those that mark reasoning or an answer."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._keeps = cache(self._is_text_or_mark)
        self._prompt = lru_cache(_CACHED_PROMPTS)(self._verbatim)  # a group's attempts share theirs

    def decode(self, turns: Sequence[Sequence[int]], prompt: Sequence[int]) -> list[str]:
        """If the prompt opens reasoning that the first turn never closes, that turn starts with the prompt's mark.

        A reward does not see the prompt, and would otherwise take the reasoning for the reply.
        """
        texts, tail = [self._text(turn) for turn in turns], self._text(prompt[-_PROMPT_TAIL:]).rstrip()
        opened = next((mark[0] for mark in OPENS.finditer(tail) if mark.end() == len(tail)), None)
        if opened and texts and not CLOSES.search(texts[0]):
            texts[0] = opened + texts[0]
        return texts

    def conversation(self, spans: Sequence[Span], texts: Sequence[str]) -> tuple[Turn, ...]:
        """Put before each of the model's turns what it had read since the turn that it continues."""
        turns, threads = [], list[bytes]()  # each thread's tokens so far
        for (prompt, response, start, end), text in zip(spans, texts, strict=True):
            context = prompt.tobytes() + response[:start].tobytes()
            known = [(len(tokens), at) for at, tokens in enumerate(threads) if context.startswith(tokens)]
            length, thread = max(known, default=(0, len(threads)))
            if not known:
                turns.append(Turn("prompt", self._prompt(context), thread))
                threads.append(b"")
            elif length < len(context):
                turns.append(Turn("observation", self._verbatim(context[length:]), thread))
            turns.append(Turn("model", text, thread))
            threads[thread] = context + response[start:end].tobytes()
        return tuple(turns)

    def _verbatim(self, tokens: bytes) -> str:
        return self._tokenizer.decode(np.frombuffer(tokens, np.int64).tolist(), skip_special_tokens=False)

    def _text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(filter(self._keeps, map(int, tokens))), skip_special_tokens=False)

    def _is_text_or_mark(self, token: int) -> bool:
        text = self._tokenizer.decode([token], skip_special_tokens=False)
        is_mark = text == "<|message|>" or any(marks.search(text) for marks in (OPENS, CLOSES, TAGS))
        return is_mark or text == self._tokenizer.decode([token], skip_special_tokens=True)
