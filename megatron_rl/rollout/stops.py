"""Find the token that completes a stop string, in time linear in the response's length.

The text that is searched is the decoded response, with its special tokens. It is searched as UTF-8, since a token may
end inside a character.
"""

import re
import threading
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any

from megatron_rl.bridges.tokenizer import load_tokenizer
from megatron_rl.errors import InputError

Stop = str | Sequence[str] | None
_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")
_SURROGATE = re.compile("[\ud800-\udfff]")


def check_stop(stop: Stop) -> tuple[str, ...]:
    strings = (
        () if stop is None else tuple(stop) if isinstance(stop, Sequence) and not isinstance(stop, str) else (stop,)
    )
    if not all(isinstance(one, str) and one and not _SURROGATE.search(one) for one in strings):
        raise InputError(
            f"stop={stop!r:.80} must be a text or a list of texts, none of them empty. Give ids as stop_token_ids."
        )
    return strings


class StopMatcher:
    """Follows one response.

    Args:
        spell: Returns the bytes of a token, given whether it is the response's first.
    """

    def __init__(self, strings: Sequence[str], spell: Callable[[int, bool], bytes]) -> None:
        self._strings, self._spell = [one.encode() for one in strings], spell
        self._reach = max(map(len, self._strings), default=0)
        self._tail, self._is_new = b"", True

    def feed(self, tokens: Sequence[int]) -> int | None:
        """Take the next tokens. If one of them completes a stop string, return how many there are up to its end."""
        if not (self._strings and tokens):
            return None
        pieces = [self._spell(token, self._is_new and not at) for at, token in enumerate(tokens)]
        text = self._tail + b"".join(pieces)
        if ends := [at + len(one) for one in self._strings if (at := text.find(one)) >= 0]:
            return 1 + bisect_left(list(accumulate(map(len, pieces))), min(ends) - len(self._tail))
        self._tail, self._is_new = text[-self._reach :], False
        return None


class StopStrings:
    """Makes the matchers for a model, whose tokenizer it loads for the first stop string."""

    def __init__(self, path: str) -> None:
        self._path, self._loading = path, threading.Lock()
        self._tokenizer: Any = None
        self._spell = cache(self._bytes_of)

    def matchers(self, stop: Stop) -> Callable[[], StopMatcher]:
        if strings := check_stop(stop):
            with self._loading:
                if self._tokenizer is None:
                    self._tokenizer = self._load()
        return partial(StopMatcher, strings, self._spell)

    def _load(self) -> Any:
        tokenizer = load_tokenizer(self._path)
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)):  # transformers makes one up where it finds no files
            raise InputError(f"stop needs a tokenizer, but {self._path} has none. Save the model's tokenizer there.")
        return tokenizer

    def _bytes_of(self, token: int, is_first: bool) -> bytes:
        decode = partial(self._tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        alone = decode([token])
        if "\ufffd" in alone:  # it has part of a character
            from transformers.convert_slow_tokenizer import bytes_to_unicode

            piece = self._tokenizer.convert_ids_to_tokens(token)
            if byte := _FALLBACK_BYTE.fullmatch(piece):
                return bytes.fromhex(byte[1])
            alphabet = {letter: value for value, letter in bytes_to_unicode().items()}
            if set(piece) <= alphabet.keys():
                return bytes(map(alphabet.__getitem__, piece))
        # Some tokenizers drop the space before a text's first token.
        return (alone if is_first else decode([token, token])[len(alone) :]).encode()
