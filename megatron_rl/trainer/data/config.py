"""The `data` section of a run's config."""

from pathlib import Path

from pydantic import PositiveInt

from megatron_rl.config import Section


class DataConfig(Section):
    path: Path
    """A JSONL, JSON, CSV or parquet file, which may be compressed, a data set's folder, or its hub name."""
    subset: str | None = None
    """Which of a data set's configurations to read, such as `main`."""
    split: str | None = None
    """Which of a data set's splits to read. If not given, its only one, or else `train`; for held-out
    data, `test` or else `validation`."""
    prompt_key: str | None = None
    """The column of the prompt, as text or chat messages; dots reach into objects. Found by name if not given."""
    label_key: str | None = None
    """The column of the right answer. Found by name if not given."""
    response_key: str | None = None
    """The column of a ready-made response, for `sft` and `rollout.on_policy_fraction`. Found by name if not given."""
    teacher_prompt_key: str | None = None
    """The column of a prompt that the teacher reads in place of the student's."""
    system_prompt: str | None = None
    """Put before each prompt that has no system message."""
    chat_template: bool = True
    """Whether to render prompts with the tokenizer's chat template. If not, the text is tokenized as it is."""
    drop_bad_rows: bool = False
    """Count and leave out the rows that cannot be used, in place of stopping at the first."""
    max_prompt_tokens: PositiveInt | None = None
    """Count and pass over longer prompts, as they are drawn."""
