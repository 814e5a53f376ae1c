"""The `data` section of a run's config."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from megatron_rl.config import Section
from megatron_rl.trainer.data.messages import NOT_FOR_TEMPLATES


class DataConfig(Section):
    path: Path | Annotated[list[Path], Field(min_length=1)]
    """A JSONL, JSON, CSV or parquet file, a glob, a data set's folder or hub name, or a list of those."""
    subset: str | None = None
    """Which subset to read from a data set's folder or hub name that has several, such as `main`."""
    split: str | None = None
    """The split to read. `null` is the only split, or else `train`. [Evaluation](trainer.md#evaluation) differs."""
    prompt_key: str | None = None
    """The column of the prompt, as text or chat messages."""
    label_key: str | None = None
    """The column of the reference answer, if there is one."""
    response_key: str | None = None
    """The column of a [ready-made response](data.md#the-chat-template). For DPO, that is the chosen response."""
    rejected_key: str | None = None
    """The column of DPO's rejected response."""
    teacher_prompt_key: str | None = None
    """The column of a prompt that the teacher reads in place of the student's prompt."""
    tools_key: str | None = "tools"
    """The column of the tools' schemas, where a row has it. `null` keeps the tools from the chat template."""
    system_key: str | None = "system"
    """The column of a system message, where a row has it. `null` leaves that message out."""
    system_prompt: str | None = None
    """A system message for each prompt that has none."""
    chat_template: bool = True
    """Render prompts with the tokenizer's chat template. Otherwise the text is tokenized as it is."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `{enable_thinking: false}`. A row's variables take precedence."""
    train_on: Literal["response", "all_turns"] = "response"
    """What supervised training imitates: only the response, or every assistant turn of the conversation."""
    drop_bad_rows: bool = False
    """Drop bad rows and count them by reason. Otherwise the first bad row stops the run, with its file and line."""
    max_prompt_tokens: PositiveInt | None = None
    """Skip and count longer prompts as they are drawn."""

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
