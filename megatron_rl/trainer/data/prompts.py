"""A prompt file. Every row is checked at the start, but is built and tokenized only when it is drawn.

A bad row is reported by its place, and none is dropped without being counted.
"""

import hashlib
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from megatron_rl.errors import InputError
from megatron_rl.trainer.data.config import DataConfig
from megatron_rl.trainer.data.draws import Draws
from megatron_rl.trainer.data.formats import open_source
from megatron_rl.trainer.data.messages import Message
from megatron_rl.trainer.data.rows import Columns, Prompt, Row
from megatron_rl.trainer.data.source import BadRow, Source
from megatron_rl.trainer.data.template import Template

_SAMPLED = 500
_ANY_USE = (None, False)


class PromptFile:
    """Args:
        with_responses: Whether the rows need ready-made responses.
        reward: The run's `reward.name`. The labels that a shipped reward needs are checked with the rest of a row.
        held_out: Whether the rows are for evaluation, which changes the split that is read if none is named.

    Attributes:
        fingerprint: Changes with the data's contents and the chosen columns, but not with its path.
        dropped: How many rows have been left out, by reason. Those that do not fit are added as they are drawn.
    """

    def __init__(
        self, config: DataConfig, *, with_responses: bool = False, reward: str = "none", held_out: bool = False
    ) -> None:
        self._config, self._source = config, open_source(config, held_out=held_out)
        self.dropped: dict[str, int] = {}
        self._first_dropped: dict[str, str] = {}
        # The places of the rows that do not fit, for each `limit` and `with_response` that `fits` has been asked about.
        self._unfit: dict[tuple[int | None, bool], set[str]] = {_ANY_USE: set()}
        source, count = self._source, len(self._source)
        if not count:
            raise InputError(f"{config.path} has no rows.")
        sample = [source.read(at) for at in sorted({*range(count)[:_SAMPLED], *range(0, count, count // _SAMPLED + 1)})]
        if isinstance(sample[0], BadRow) and (
            not config.drop_bad_rows or all(isinstance(record, BadRow) for record in sample)
        ):
            raise _error(source.where(0), sample[0])
        records = [record for record in sample if isinstance(record, dict)]
        columns = Columns(
            config, records, with_responses=with_responses, reward=reward, decimal_comma=source.decimal_comma
        )
        self.prompt_key, self.label_key, self.response_key = columns.prompt, columns.label, columns.response
        keys = [columns.prompt, columns.label, columns.response, columns.teacher_prompt]
        kept, self._hashes = self._check(columns, [key.lower() for key in (*keys, columns.response and "label") if key])
        self.rows: Sequence[Row] = _Rows(source, columns, kept)
        if not kept:
            raise InputError(f"No row can be used. {self}")
        self.fingerprint = hashlib.sha256(repr((source.digest, keys, len(kept))).encode()).hexdigest()[:16]

    def _check(self, columns: Columns, keys: list[str]) -> tuple[Sequence[int], np.ndarray]:
        """Return the usable rows' indices, and a hash of each distinct prompt."""
        kept, hashes = array("q"), array("q")
        for index, record in enumerate(self._source.scan({*keys, *(key.partition(".")[0] for key in keys)})):
            try:
                if isinstance(record, BadRow):
                    raise record
                if columns.is_rejected(record):
                    self._drop("the response is voted down by 'label'", self._source.where(index))
                    continue
                prompt = columns.read(record)[0]
            except BadRow as bad:
                if not self._config.drop_bad_rows:
                    raise _error(self._source.where(index), bad) from None
                self._drop(bad.reason, self._source.where(index))
                continue
            kept.append(index)
            hashes.append(_hash(prompt))
        ordered = np.sort(hashes)  # np.unique is many times slower on millions of values
        return kept, np.delete(ordered, np.flatnonzero(ordered[1:] == ordered[:-1]))

    def _drop(self, reason: str, where: str) -> None:
        self.dropped[reason] = self.dropped.get(reason, 0) + 1
        self._first_dropped.setdefault(reason, where)

    def __str__(self) -> str:
        keys = {"prompts": self.prompt_key, "labels": self.label_key, "responses": self.response_key}
        chosen = ", ".join(f"{what} in {key!r}" for what, key in keys.items() if key)
        lines = [f"{len(self.rows)} rows in {self._config.path}: {chosen}."]
        if repeats := len(self.rows) - len(self._hashes):
            lines.append(f"Kept {repeats} that repeat an earlier prompt.")
        lines += [f"Dropped {n}: {why} (first: {self._first_dropped[why]})." for why, n in self.dropped.items()]
        return "\n".join(lines)

    def has_prompt(self, row: Row) -> bool:
        """Whether a row of another file has one of this file's prompts, as a held-out row should not."""
        at = np.searchsorted(self._hashes, wanted := _hash(row.prompt))
        return bool(at < len(self._hashes) and self._hashes[at] == wanted)

    def draws(self, seed: int, position: int = 0, *, tokenizer: Any = None) -> Draws:
        """Start the order of `seed` at `position`. `data.max_prompt_tokens` needs the tokenizer."""
        if not self._config.max_prompt_tokens:
            return Draws(self.rows, seed, position, lambda row: True)
        if tokenizer is None:
            raise InputError("data.max_prompt_tokens cannot be applied to rows that are drawn with no tokenizer.")
        return Draws(self.rows, seed, position, lambda row: self.fits(row, tokenizer))

    def fits(self, row: Row, tokenizer: Any, limit: int | None = None, *, with_response: bool = False) -> bool:
        """Whether the row can be encoded, within `data.max_prompt_tokens` and `limit`. If not, it is dropped, once.

        Args:
            limit: For the longer of the prompt and the teacher's prompt, and `with_response` the response too.

        Raises:
            InputError: If this was the last row that might have fitted.
        """
        template, use = Template(self._config, tokenizer), (limit, with_response)
        if use not in self._unfit:
            self._unfit[use] = self._unfit[_ANY_USE].copy()
        if row.where not in self._unfit[use]:
            try:
                self._check_size(row, template, limit, with_response)
                return True
            except BadRow as bad:
                if not any(row.where in places for places in self._unfit.values()):
                    self._drop(bad.reason, row.where + bad.detail)
                for places in self._unfit.values() if use == _ANY_USE else [self._unfit[use]]:
                    places.add(row.where)
        if any(len(places) == len(self.rows) for places in self._unfit.values()):
            raise InputError(
                f"Every prompt in {self._config.path} is over its limit, or cannot be encoded. The limits follow from "
                f"packing.max_tokens and data.max_prompt_tokens.\n{self}"
            )
        return False

    def _check_size(self, row: Row, template: Template, limit: int | None, with_response: bool) -> None:
        limits = [most for most in (limit, self._config.max_prompt_tokens) if most is not None]
        most, longest = min(limits, default=None), 0
        for prompt in filter(None, (row.prompt, row.teacher_prompt)):
            text = template.prompt_text(prompt)
            if most is None:
                count = len(template.encode_start(text))
            elif template.is_plainly_over(text, most) or (count := len(template.encode(text))) > most:
                raise BadRow(f"the prompt is over {most} tokens")
            if not count:
                raise BadRow("the prompt encodes to no token")
            longest = max(longest, count)
        if with_response:
            text = template.response_text(row.prompt, _message(row))
            if limit is not None and (
                template.is_plainly_over(text, limit - longest)
                or len(template.encode_response(template.prompt_text(row.prompt), text)) > limit - longest
            ):
                raise BadRow(f"the prompt and the response are over {limit} tokens")

    def encode(self, prompt: Prompt, tokenizer: Any) -> list[int]:
        template = Template(self._config, tokenizer)
        try:
            return template.encode(template.prompt_text(prompt))
        except BadRow as bad:
            raise InputError(f"{self._config.path}: {bad.reason}{bad.detail}") from None

    def encode_response(self, row: Row, tokenizer: Any) -> list[int]:
        """Return the ready-made response as the chat template writes it after the prompt, with one end token."""
        template = Template(self._config, tokenizer)
        try:
            text = template.response_text(row.prompt, _message(row))
            return template.encode_response(template.prompt_text(row.prompt), text)
        except BadRow as bad:
            raise InputError(f"{row.where}: {bad.reason}{bad.detail}") from None


def _message(row: Row) -> Message:
    if row.response_message is None:
        raise InputError(f"{row.where} was read without its response. Open the file with with_responses=True.")
    return row.response_message


def _hash(prompt: Prompt) -> int:
    """A text and one user message with that text are the same prompt."""
    if isinstance(prompt, str):
        return hash(("user", prompt.strip()))
    return hash(tuple([part for turn in prompt for part in (turn["role"], str(turn.get("content")).strip())]))


def _error(where: str, bad: BadRow) -> InputError:
    joint = " " if bad.reason.startswith(("is ", "has ")) else ": "
    return InputError(f"{where}{joint}{bad.reason}{bad.detail or '.'} data.drop_bad_rows=true leaves such rows out.")


class _Rows(Sequence[Row]):
    def __init__(self, source: Source, columns: Columns, indices: Sequence[int]) -> None:
        self._source, self._columns, self._indices = source, columns, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [self[position] for position in range(len(self))[at]]
        record = self._source.read(index := self._indices[at])
        assert isinstance(record, dict)
        prompt, teacher_prompt, label, message = self._columns.read(record)
        response = None if message is None else message.get("content") or ""
        return Row(self._source.where(index), prompt, teacher_prompt, label, response, record, message)
