"""From a template's text to tokens, within a limit. A text that is far over the limit is never tokenized whole."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import takewhile

from megatron_rl.sample import Sample
from megatron_rl.trainer.data.messages import Prompt
from megatron_rl.trainer.data.rows import Reply
from megatron_rl.trainer.data.source import BadRow
from megatron_rl.trainer.data.template import Template

_PIECE = 2**16  # characters. A tokenizer needs over a hundred bytes for each.
_MOST_CHARACTERS_PER_TOKEN = 100  # on average, where real text has about four
_TOKENS_PER_CUT = 32  # more than cutting a word in two can add


class Encoder:
    """Its methods raise `BadRow` for a row that cannot be encoded, or is over the `limit` of tokens."""

    def __init__(self, template: Template, placeholders: Mapping[int, str]) -> None:
        self.template, self._tokens, self._placeholders = template, template.tokens, placeholders

    def prompt(self, prompt: Prompt, limit: int | None = None) -> list[int]:
        fault = BadRow(f"the prompt is over {limit} tokens")
        if self._is_plainly_over(text := self.template.prompt_text(prompt), limit):
            raise fault
        tokens = self._start(text, prompt)
        if limit is not None and len(tokens) > limit:
            raise fault
        return tokens

    def reply(self, reply: Reply, limit: int | None) -> list[Sample]:
        """Each turn is trained after the very text that the model reads when it writes that turn.

        That takes one sample, unless the template rewrites earlier turns, as when it drops their reasoning.
        """
        fault, samples = BadRow(f"the prompt and the response are over {limit} tokens"), []
        for prompt, *pieces in self._sequences(reply, limit, fault):
            if self._is_plainly_over("".join([prompt, *pieces]), limit):
                raise fault
            start, before = self._start(prompt, reply.prompt), prompt
            response: list[int] = []
            mask: list[bool] = []
            for at, piece in enumerate(pieces):
                response += (tokens := self._following(before, piece))
                mask += [at % 2 == 0] * len(tokens)
                before = piece
            if limit is not None and len(start) + len(response) > limit:
                raise fault
            samples.append(Sample(prompt=start, response=response, loss_mask=None if all(mask) else mask))
        return samples

    def _sequences(self, reply: Reply, limit: int | None, fault: BadRow) -> Iterator[list[str]]:
        """Yield the pieces of each sequence. The model reads the first, writes the second, and so on."""
        pieces: list[str] = []
        so_far = ""
        for asked, written in self.template.turns(reply):
            if pieces and not asked.startswith(so_far):
                yield pieces
                pieces, so_far = [], ""
            pieces += [asked[len(so_far) :], written]
            so_far = asked + written
            if limit is not None and len(so_far) > max(_PIECE, _MOST_CHARACTERS_PER_TOKEN * limit):
                raise fault
        yield pieces

    def _start(self, text: str, prompt: Prompt) -> list[int]:
        if not (tokens := self._tokens(text)):
            raise BadRow("the prompt encodes to no token")
        for token, kind in self._placeholders.items():
            if token in tokens:
                raise BadRow(f"the prompt has the token for {kind}, and only text is supported")
        if self.template.is_plain(prompt) and tokens[: len(self._opening)] != self._opening:
            return self._opening + tokens
        return tokens

    @cached_property
    def _opening(self) -> list[int]:
        """What the tokenizer puts before a text. What it puts after one would end the prompt."""
        encoded = self.template.tokenizer("a", return_special_tokens_mask=True)
        return encoded["input_ids"][: len(list(takewhile(bool, encoded["special_tokens_mask"])))]

    def _following(self, before: str, text: str) -> list[int]:
        """Tokenize the two together where the first's tokens stay the same, as some tokenizers mark a text's start."""
        start, whole = self._tokens(before := before[-200:]), self._tokens(before + text)
        return whole[len(start) :] if whole[: len(start)] == start else self._tokens(text)

    def _is_plainly_over(self, text: str, limit: int | None) -> bool:
        if limit is None or len(text) <= _PIECE:
            return False
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * limit:
            return True
        count = 0
        for start in range(0, len(text), _PIECE):
            if (count := count + len(self._tokens(text[start : start + _PIECE])) - _TOKENS_PER_CUT) > limit:
                return True
        return False
