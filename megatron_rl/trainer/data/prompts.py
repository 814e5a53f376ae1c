"""A prompt file. Every row is checked at the start, but is built and tokenized only when it is drawn.

A bad row is reported by its place, and none is dropped without being counted.
"""

import hashlib
from array import array
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from megatron_rl.errors import InputError
from megatron_rl.trainer.data.config import DataConfig
from megatron_rl.trainer.data.draws import Draws
from megatron_rl.trainer.data.formats import open_source
from megatron_rl.trainer.data.rows import Columns, Prompt, Row
from megatron_rl.trainer.data.source import BadRow, Source

_SAMPLED = 500


class PromptFile:
    """Args:
        with_responses: Whether the rows need ready-made responses.
        reward: The run's `reward.name`. The labels that a shipped reward needs are checked with the rest of a row.

    Attributes:
        fingerprint: Changes with the data's contents and the chosen columns, but not with its path.
        dropped: How many rows have been left out, by reason. Overlong prompts are added as they are drawn.
    """

    def __init__(self, config: DataConfig, *, with_responses: bool = False, reward: str = "none") -> None:
        self._config, self._source = config, open_source(config)
        self.dropped: dict[str, int] = {}
        self._first_dropped: dict[str, str] = {}
        self._too_long: set[str] = set()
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
        kept, self._hashes = self._check(columns, [key.lower() for key in keys if key])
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
                prompt = columns.read(record)[0]
            except BadRow as bad:
                if not self._config.drop_bad_rows:
                    raise _error(self._source.where(index), bad) from None
                self._drop(bad.reason, self._source.where(index))
                continue
            kept.append(index)
            hashes.append(hash(prompt if isinstance(prompt, str) else "".join([str(t["content"]) for t in prompt])))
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

    def shared_prompts(self, other: "PromptFile") -> int:
        """Count the prompts that are in both files, as held-out ones should not be."""
        return len(np.intersect1d(self._hashes, other._hashes, assume_unique=True))

    def draws(self, seed: int, position: int = 0, *, tokenizer: Any = None) -> Draws:
        """Start the order of `seed` at `position`. `data.max_prompt_tokens` needs the tokenizer."""
        if self._config.max_prompt_tokens and tokenizer is None:
            raise InputError("data.max_prompt_tokens cannot be applied to rows that are drawn with no tokenizer.")
        return Draws(self.rows, seed, position, partial(self.fits, tokenizer=tokenizer))

    def fits(self, row: Row, tokenizer: Any) -> bool:
        """Whether the row is within `data.max_prompt_tokens`. One that is not counts as dropped, once."""
        limit = self._config.max_prompt_tokens
        if limit is None or all(len(self.encode(p, tokenizer)) <= limit for p in (row.prompt, row.teacher_prompt) if p):
            return True
        if row.where not in self._too_long:
            self._too_long.add(row.where)
            self._drop(f"the prompt is over {limit} tokens", row.where)
        if len(self._too_long) == len(self.rows):
            raise InputError(f"Every prompt in {self._config.path} is over data.max_prompt_tokens={limit}.")
        return False

    def encode(self, prompt: Prompt, tokenizer: Any) -> list[int]:
        system = self._config.system_prompt
        if not self._config.chat_template:
            return tokenizer(f"{system}\n{prompt}" if system else prompt)["input_ids"]
        if tokenizer.chat_template is None:
            raise InputError("The model's tokenizer has no chat template. Set data.chat_template=false.")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        # Parquet gives each message the keys of all, with nulls, which a template would take as given.
        messages = [{k: v for k, v in turn.items() if v is not None or k == "content"} for turn in messages]
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]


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
        return Row(self._source.where(index), *self._columns.read(record), record)
