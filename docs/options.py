"""Write config.md from the fields of `RunConfig`. Run it with `make docs`.

An option's default and allowed values come from its field, and its meaning from the docstring under that field. The
docstring is Markdown, and its links start from this folder.
"""

import inspect
import json
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from megatron_rl.config import Section, WorkerConfig
from megatron_rl.trainer.config import RunConfig

PAGE = Path(__file__).with_name("config.md")

# A TABLE lists the options under its keys, in that order. An option that fits several keys goes to the longest one,
# and an option that fits none goes to `*`.
TEMPLATE = """\
<!-- `make docs` writes this page. Edit the docstring under an option's field, or the text in docs/options.py. -->

# Options

`WorkerConfig` takes the [worker's options](#the-worker), with each section as a dict:
`WorkerConfig(model={"path": path}, parallel={"tp": 2})`. The YAML config of [a run](trainer.md) takes the worker's
options and [the run's options](#a-run). Defaults and values are written as YAML.

- An unknown key is an error, whose message suggests the nearest key. Options that contradict each other are an error.
- If you set one key of a section, the section's other keys keep their defaults.
- A config may have 256 KiB, 32 levels, and 10,000 keys and values, counted with its YAML aliases written out.
- An integer has at most 64 bits, and `true` is not a number.

## The worker

TABLE model packing moe lora temperature device

### Layout

A worker has `tp * pp * cp * dp` ranks, and at most 131,072.

TABLE parallel

### Optimizer

TABLE optimizer

## A run

A section whose default is `null` is off. An option that is required in such a section is needed only once you give
the section.

TABLE version steps output_dir * log

### Data and reward

[Data and rewards](data.md) describes the formats and the graders. It also lists the column names that the trainer
looks for when the key of the prompt, the label or a response is `null`. In any key, dots reach into nested objects.

TABLE data reward

### Rollout

TABLE rollout

### SGLang engine

`SGLangEngine` and `SGLangEngine.launch` also take these options as keywords. A run's config is saved, so it holds no
API keys. The keys come from [the environment](rollouts.md#servers).

TABLE rollout.sglang.timeout rollout.sglang.retries rollout.sglang.max_requests rollout.sglang.transport \
rollout.sglang.bucket_bytes rollout.sglang.folder rollout.sglang.verify rollout.sglang.delta

### Loss and advantage

TABLE loss advantage

Corrections and the terms of a sum also have a `name` and arguments:

```yaml
loss:
  name: sum
  terms:
    - {name: gspo, corrections: [{name: opsm, delta: 0.1}, {name: importance_sampling, high: 2}]}
    - {name: sft, weight: 0.1}
```

### Supervised phase, teacher and critic

`lora` and `moe` apply to the policy, and not to a teacher or a critic.

TABLE sft teacher critic

### Evaluation and checkpoints

TABLE eval checkpoint
"""
_TABLE = re.compile(r"^TABLE (.*)$", re.MULTILINE)
_TYPES = {"null": ["`null`"], "boolean": ["`true`", "`false`"], "object": ["mapping"], "array": ["list"]}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


class Option(NamedTuple):
    key: str
    field: FieldInfo
    description: str


def options(section: type[Section] = RunConfig, prefix: str = "") -> Iterator[Option]:
    """Yield a row for each option. A section has a row if it can be off, or if its options are listed elsewhere."""
    for name, field in sorted(section.model_fields.items(), key=lambda item: _is_inherited(section, item[0])):
        option = Option(prefix + name, field, _description(section, name))
        kinds = (field.annotation, *typing.get_args(field.annotation))
        inner = next((kind for kind in kinds if inspect.isclass(kind) and issubclass(kind, Section)), None)
        if inner is None or (prefix and name in WorkerConfig.model_fields):
            yield option
        elif typing.get_origin(field.annotation) is dict:  # its entries share their other options with this section
            yield option
            entries = options(inner, f"{option.key}.NAME.")
            yield from (one for one in entries if not _is_inherited(inner, one.key.rpartition(".")[2]))
        else:
            yield from [option] if field.default is None else []
            yield from options(inner, f"{option.key}.")


def _is_inherited(section: type[Section], name: str) -> bool:
    return any(name in base.model_fields for base in section.__bases__ if issubclass(base, Section))


def _description(section: type[Section], name: str) -> str:
    """A subclass that changes only a field's type or default need not describe the field again."""
    fields = [base.model_fields.get(name) for base in section.__mro__ if issubclass(base, Section)]
    return next((" ".join(field.description.split()) for field in fields if field and field.description), "")


def _yaml(value: Any) -> str:
    if isinstance(value, Section):
        value = value.model_dump(exclude_defaults=True)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_yaml(item)}" for key, item in value.items()) + "}"
    return value if isinstance(value, str) else json.dumps(value).replace("e-0", "e-")


def _limit(number: float) -> str:
    powers = {base**power: f"{base}^{power}" for base, least in ((2, 20), (10, 6)) for power in range(least, 65)}
    return "-" * (number < 0) + powers.get(abs(number), f"{abs(number):,g}")


def _values(schema: dict[str, Any]) -> list[str]:
    """Name each kind of value that a JSON schema allows."""
    if "anyOf" in schema:
        return [value for one in schema["anyOf"] for value in _values(one)]
    if "$ref" in schema or "properties" in schema:
        return ["section"]
    if choices := schema.get("enum", [schema["const"]] if "const" in schema else []):
        return [f"`{_yaml(choice)}`" for choice in choices]
    if schema["type"] in _TYPES:
        return _TYPES[schema["type"]]
    bounds = " and ".join(f"{sign} {_limit(schema[key])}" for key, sign in _BOUNDS.items() if key in schema)
    return [f"{schema.get('format', schema['type'])} {bounds}".strip()]


def row(option: Option) -> str:
    field = option.field
    if not option.description:
        raise ValueError(f"{option.key} has no description. Put a docstring under its field.")
    default = "required" if field.is_required() else f"`{_yaml(field.get_default(call_default_factory=True))}`"
    kind = Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
    values = ", ".join(_values(TypeAdapter(kind).json_schema()))
    return f"| `{option.key}` | {default} | {values} | {option.description} |"


def page() -> str:
    rows: dict[str, list[str]] = {key: [] for keys in _TABLE.findall(TEMPLATE) for key in keys.split()}
    for option in options():
        fitting = [key for key in rows if f"{option.key}.".startswith(f"{key}.")]
        rows[max(fitting, key=len, default="*")].append(row(option))
    if unused := [key for key, listed in rows.items() if not listed]:
        raise ValueError(f"The template lists {unused[0]}, which is not an option.")
    head = ["| Option | Default | Values | Meaning |", "|---|---|---|---|"]
    return _TABLE.sub(lambda table: "\n".join(head + [row for key in table[1].split() for row in rows[key]]), TEMPLATE)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
