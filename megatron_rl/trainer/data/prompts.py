"""A run's data. Every row is checked at the start, but is built and tokenized only when it is drawn.

A bad row is reported by its place, and none is dropped without being counted.
"""

import hashlib
from array import array
from bisect import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from itertools import accumulate
from typing import Any

import numpy as np

from megatron_rl.dialect import Message
from megatron_rl.errors import InputError
from megatron_rl.sample import MIN_SEGMENT, Sample
from megatron_rl.trainer.data.columns import Columns
from megatron_rl.trainer.data.config import DataConfig
from megatron_rl.trainer.data.draws import Draws
from megatron_rl.trainer.data.encoding import Encoder
from megatron_rl.trainer.data.formats import open_sources
from megatron_rl.trainer.data.messages import Chat, Prompt, as_messages, with_system
from megatron_rl.trainer.data.rows import NotImitated, Row, RowReader
from megatron_rl.trainer.data.source import BadRow, Record, Source
from megatron_rl.trainer.data.template import Template

_SAMPLED = 500
_ANY_USE = ("prompt", None)


class PromptFile:
    """Args:
        with_responses: Whether the rows need ready-made responses.
        with_pairs: Whether they need a chosen and a rejected response.
        reward: The run's `reward.name`. The labels that a shipped reward needs are checked with the rest of a row.
            With None the run reads no label, so none is checked.
        held_out: Whether the rows are for evaluation, which changes the split that is read if none is named.

    Attributes:
        fingerprint: Changes with the data's contents and the chosen columns, but not with its path.
        dropped: How many rows have been left out, by reason. Those that do not fit are added as they are drawn.
        placeholders: The model's tokens for images and the like. A prompt with one of them does not fit.
    """

    def __init__(
        self,
        config: DataConfig,
        *,
        with_responses: bool = False,
        with_pairs: bool = False,
        reward: str | None = "none",
        held_out: bool = False,
    ) -> None:
        self._config, self._readers = config, list[RowReader]()
        self.has_pairs, self.reads_labels = with_pairs, reward is not None
        self.dropped: dict[str, int] = {}
        self.placeholders: Mapping[int, str] = {}
        self._first_dropped: dict[str, str] = {}
        self._unfit: dict[tuple[str, int | None], set[str]] = {_ANY_USE: set()}  # rows' places, by use and limit
        self._encoder: Encoder | None = None
        self._fitted: tuple[Row, Encoder, list[Sample]] | None = None
        for source in open_sources(config, held_out=held_out):
            needs = {"with_responses": with_responses, "with_pairs": with_pairs}
            columns = Columns(config, source.name, self._sample(source), reward=reward, **needs)
            self._readers.append(RowReader(config, source, columns, reward))
        if not self._readers:
            raise InputError(f"{config.name} has no rows.")
        first = self._readers[0].columns
        self.prompt_key, self.label_key = first.prompt, first.label
        names = {reader.columns.label is not None: reader.source.name for reader in self._readers}
        if len(names) > 1 and self.reads_labels:
            raise InputError(f"{names[True]} has labels and {names[False]} has none. Give both a label column.")

        hashes = array("q")
        kept = [self._check(reader, hashes) for reader in self._readers]
        self._hashes = np.frombuffer(hashes, np.int64)
        self._hashes.sort()
        self.rows: Sequence[Row] = _Rows(self._readers, kept)
        if not self.rows:
            raise InputError(f"No row can be used. {self}")
        parts = "".join(map(_identity, self._readers, kept))
        self.fingerprint = hashlib.sha256(parts.encode()).hexdigest()[:16]

    def _sample(self, source: Source) -> list[Record]:
        count = len(source)
        sample = [source.read(at) for at in sorted({*range(count)[:_SAMPLED], *range(0, count, count // _SAMPLED + 1)})]
        records = [record for record in sample if isinstance(record, dict)]
        if isinstance(sample[0], BadRow) and not (self._config.drop_bad_rows and records):
            raise _error(source.where(0), sample[0])
        return records

    def _check(self, reader: RowReader, hashes: "array[int]") -> Sequence[int]:
        """Return the usable rows' indices, and add a hash of each one's prompt to `hashes`."""
        kept, source = array("q"), reader.source
        for index, record in enumerate(source.scan(reader.columns.used())):
            try:
                if isinstance(record, BadRow):
                    raise record
                hashes.append(_hash(reader.read(record)[0]))
                kept.append(index)
            except BadRow as bad:
                if not (self._config.drop_bad_rows or isinstance(bad, NotImitated)):
                    raise _error(source.where(index), bad) from None
                self._drop(bad.reason, source.where(index))
        return kept

    def _drop(self, reason: str, where: str) -> None:
        self.dropped[reason] = self.dropped.get(reason, 0) + 1
        self._first_dropped.setdefault(reason, where)

    def __str__(self) -> str:
        chosen = "; or ".join(dict.fromkeys(reader.columns.summary for reader in self._readers))
        files = f" ({len(self._readers)} files)" * (len(self._readers) > 1)
        lines = [f"{len(self.rows)} rows in {self._config.name}{files}: {chosen}."]
        if repeats := np.count_nonzero(self._hashes[1:] == self._hashes[:-1]):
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
        if with_response:
            return self._passes(row, ("response", limit), lambda: self._demonstration(row, tokenizer, limit))
        return self._passes(row, ("prompt", limit), lambda: self._check_prompts(row, tokenizer, limit))

    def pair_fits(self, row: Row, tokenizer: Any, limit: int, *, share: bool = True) -> bool:
        """Like `fits`, for a pair. Its samples must fit in one micro-batch, and may `share` a prefix."""

        def check() -> None:
            self._check_prompts(row, tokenizer, limit)
            pair = self._pair(row, tokenizer, limit)
            if _packed_tokens(pair, share) > limit:
                raise BadRow(f"the prompt and its two responses are over {limit} tokens")

        return self._passes(row, ("pair", limit), check)

    def _passes(self, row: Row, use: tuple[str, int | None], check: Callable[[], object]) -> bool:
        if use not in self._unfit:
            self._unfit[use] = self._unfit[_ANY_USE].copy()
        if row.where not in self._unfit[use]:
            try:
                check()
                return True
            except BadRow as bad:
                if not any(row.where in places for places in self._unfit.values()):
                    self._drop(bad.reason, row.where + bad.detail)
                for places in self._unfit.values() if use == _ANY_USE else [self._unfit[use]]:
                    places.add(row.where)
        if any(len(places) == len(self.rows) for places in self._unfit.values()):
            raise InputError(
                f"Every prompt in {self._config.name} is over its limit, or cannot be encoded. The limits follow from "
                f"packing.max_tokens and data.max_prompt_tokens.\n{self}"
            )
        return False

    def _check_prompts(self, row: Row, tokenizer: Any, limit: int | None) -> None:
        most = min((most for most in (limit, self._config.max_prompt_tokens) if most is not None), default=None)
        for prompt in filter(None, (row.prompt, row.teacher_prompt)):
            self._encoder_of(tokenizer).prompt(prompt, most)

    def encode(self, prompt: Prompt, tokenizer: Any) -> list[int]:
        with _reported(self._config.name):
            return self._encoder_of(tokenizer).prompt(prompt)

    def chat(self, prompt: Prompt) -> tuple[list[Message], list[dict[str, Any]], dict[str, Any]]:
        """Return new copies of the messages, the tools and the chat template's other variables, for an agent."""
        variables = {**self._config.chat_template_kwargs, **(prompt.variables if isinstance(prompt, Chat) else {})}
        messages = with_system(list(as_messages(prompt)), self._config.system_prompt)
        return deepcopy((messages, variables.pop("tools", None) or [], variables))

    def demonstration(self, row: Row, tokenizer: Any) -> list[Sample]:
        """Return the ready-made response. Several turns take several samples if the template rewrites earlier ones."""
        with _reported(row.where):
            return self._demonstration(row, tokenizer, None)

    def pair(self, row: Row, tokenizer: Any) -> list[Sample]:
        """Return the chosen sample and the rejected one, with `extra["chosen"]`. They have no `group` yet."""
        with _reported(row.where):
            return self._pair(row, tokenizer, None)

    def end_token_ids(self, tokenizer: Any) -> set[int]:
        """The tokens that end a ready-made response, and so must end a sampled one."""
        template = self._encoder_of(tokenizer).template
        return {tokenizer.eos_token_id, tokenizer.get_vocab().get(template.end_token)} - {None}

    def _demonstration(self, row: Row, tokenizer: Any, limit: int | None) -> list[Sample]:
        if row.demonstration is None:
            raise InputError(f"{row.where} was read without its response. Open the file with with_responses=True.")
        encoder = self._encoder_of(tokenizer)
        fitted = self._fitted  # a row is mostly used right after `fits`, and a long one takes a second to encode
        if limit is None and fitted and fitted[0] is row and fitted[1] is encoder:
            samples = fitted[2]
        else:
            self._fitted = row, encoder, (samples := encoder.reply(row.demonstration, limit))
        if row.teacher_prompt is None:
            return list(samples)
        taught = encoder.prompt(row.teacher_prompt, limit)
        if limit is not None and len(taught) + len(samples[0].response) > limit:
            raise BadRow(f"the prompt and the response are over {limit} tokens")
        return [samples[0].replace(teacher_prompt=taught)]

    def _pair(self, row: Row, tokenizer: Any, limit: int | None) -> list[Sample]:
        if row.pair is None:
            raise InputError(f"{row.where} was read without its pair. Open the file with with_pairs=True.")
        chosen, rejected = (self._encoder_of(tokenizer).reply(reply, limit) for reply in row.pair)
        if len(chosen + rejected) > 2 or not chosen[0].prompt.equal(rejected[0].prompt):
            raise BadRow("the chat template does not write each response of the pair as one text after the prompt")
        return [chosen[0].replace(extra={"chosen": True}), rejected[0].replace(extra={"chosen": False})]

    def _encoder_of(self, tokenizer: Any) -> Encoder:
        if self._encoder is None or self._encoder.template.tokenizer is not tokenizer:
            self._encoder = Encoder(Template(self._config, tokenizer), self.placeholders)
        return self._encoder


@contextmanager
def _reported(where: str) -> Iterator[None]:
    try:
        yield
    except BadRow as bad:
        raise InputError(f"{where}: {bad.reason}{bad.detail}") from None


def _packed_tokens(pair: Sequence[Sample], share: bool) -> int:
    """The size of a micro-batch of two samples that have one prompt. The model does not read a sample's last token."""
    first, second = (sample.prompt.tolist() + sample.response[:-1].tolist() for sample in pair)
    shorter = min(len(first), len(second))
    shared = next((at for at in range(shorter) if first[at] != second[at]), shorter)
    if shared < min(MIN_SEGMENT, shorter):
        shared = len(pair[0].prompt)
    return len(first) + len(second) - (shared if share else 0)


def _identity(reader: RowReader, kept: Sequence[int]) -> str:
    """Checkpoints hold a hash of this text."""
    columns = reader.columns
    keys = [columns.prompt, columns.label, columns.response, columns.teacher_prompt, *filter(None, [columns.rejected])]
    return repr((reader.source.digest, keys, len(kept)))


def _hash(prompt: Prompt) -> int:
    """A text and one user message with that text are the same prompt."""
    if isinstance(prompt, str):
        return hash(("user", prompt.strip()))
    return hash(tuple([part for turn in prompt for part in (turn["role"], str(turn["content"]).strip())]))


def _error(where: str, bad: BadRow) -> InputError:
    joint = " " if bad.reason.startswith(("is ", "has ")) else ": "
    return InputError(f"{where}{joint}{bad.reason}{bad.detail or '.'} data.drop_bad_rows=true leaves such rows out.")


class _Rows(Sequence[Row]):
    def __init__(self, readers: Sequence[RowReader], kept: Sequence[Sequence[int]]) -> None:
        self._readers, self._kept, self._starts = readers, kept, list(accumulate(map(len, kept), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at := range(len(self))[at], range):
            return [self[position] for position in at]
        file = bisect(self._starts, at) - 1
        return self._readers[file].row(self._kept[file][at - self._starts[file]])
