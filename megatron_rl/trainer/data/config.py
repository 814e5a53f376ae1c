"""The `data` section of a run's config."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from megatron_rl.config import Section
from megatron_rl.trainer.data.messages import NOT_FOR_TEMPLATES


class DataConfig(Section):
    path: Path | Annotated[list[Path], Field(min_length=1)]
    """A JSONL, JSON, CSV or parquet file, a glob, a data set's folder or its hub name, or a list of those."""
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
    """The column of a ready-made response, which for DPO is the chosen one. Found by name if not given."""
    rejected_key: str | None = None
    """The column of the rejected response, for DPO. Found by name if not given."""
    teacher_prompt_key: str | None = None
    """The column of a prompt that the teacher reads in place of the student's."""
    tools_key: str | None = "tools"
    """The column of the tools' schemas, where the rows have one. None keeps them from the chat template."""
    system_key: str | None = "system"
    """The column of a system message, where the rows have one. None leaves it out."""
    system_prompt: str | None = None
    """Put before each prompt that has no system message."""
    chat_template: bool = True
    """Whether to render prompts with the tokenizer's chat template. If not, the text is tokenized as it is."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`. A row's own take precedence."""
    train_on: Literal["response", "all_turns"] = "response"
    """Which of a conversation's assistant turns are imitated."""
    drop_bad_rows: bool = False
    """Count and leave out the rows that cannot be used, in place of stopping at the first."""
    max_prompt_tokens: PositiveInt | None = None
    """Count and pass over longer prompts, as they are drawn."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if refused := sorted(NOT_FOR_TEMPLATES.intersection(self.chat_template_kwargs)):
            raise ValueError(f"chat_template_kwargs has {refused[0]!r}, which the trainer sets itself. Remove it.")
        if self.chat_template_kwargs and not self.chat_template:
            raise ValueError("chat_template_kwargs has no effect with chat_template=false. Remove one of the two.")
        return self

    @property
    def paths(self) -> list[Path]:
        return self.path if isinstance(self.path, list) else [self.path]

    @property
    def name(self) -> str:
        """For messages."""
        first, *others = self.paths
        return f"{first} and {len(others)} more" if others else str(first)
