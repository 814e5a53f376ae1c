"""How model families mark reasoning and tool calls, as response templates for transformers' parser.

A model's type does not tell its syntax: Qwen3 and Qwen3-Coder share one type. So `ChatFormat` has the chat template
write a call, and takes the first syntax here that reads the call back.
"""

import re
from typing import Any, NamedTuple


class Syntax(NamedTuple):
    """Attributes:
    field: Of a response template.
    skipped: A pattern for the marks around that field, which belong to no part of the message.
    """

    field: dict[str, Any]
    skipped: str = ""


def _reasoning(opening: str, closing: str, skipped: str = "") -> Syntax:
    return Syntax({"open": opening, "close": closing, "repeats": True, "join": "\n"}, skipped)


def _calls(opening: str, closing: str, skipped: str = "", **field: Any) -> Syntax:
    """Unless `field` says otherwise, `opening` captures the tool's name, and the arguments follow as JSON."""
    call = {"function": {"name": "{name}", "arguments": "{content}"}} | ({"id": "{id}"} if "P<id>" in opening else {})
    defaults = {
        "open_pattern": opening,
        "close_pattern": closing,
        "repeats": True,
        "content": "json",
        "transform": call,
    }
    return Syntax(defaults | field, skipped)


def _tagged(argument: str) -> dict[str, Any]:
    """An argument that is never closed matches with no key, which the parser refuses. It would otherwise skip it."""
    opening = argument.partition("(?P<key>")[0]
    return {"content": "xml-inline", "content_args": {"tag_pattern": f"{argument}|{opening}"}}


def _deepseek(*words: str) -> str:
    return "<\uff5c" + "\u2581".join(words) + "\uff5c>"


_HARMONY_HEADERS = (
    r"<\|start\|>assistant|<\|end\|>|<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+)?<\|message\|>"
)
REASONING = (
    _reasoning("<|channel|>analysis<|message|>", "<|end|>", _HARMONY_HEADERS),  # gpt-oss
    _reasoning("<|channel>thought", "<channel|>"),  # Gemma 4
    _reasoning("[THINK]", "[/THINK]"),  # Mistral
    _reasoning("<think>", "</think>"),
)

_NAME = r"(?P<name>[\w.:/-]+)"
_DSML = "\uff5cDSML\uff5c ?"
_DEEPSEEK_CALL, _DEEPSEEK_SEPARATOR = _deepseek("tool", "call", "begin"), _deepseek("tool", "sep")
_DEEPSEEK_END, _DEEPSEEK_SECTION = _deepseek("tool", "call", "end"), _deepseek("tool", "calls", "(?:begin|end)")
CALLS = {
    "Qwen2.5 and Qwen3": _calls("<tool_call>", "</tool_call>", transform={"function": "{content}"}),
    "Qwen3.5, Qwen3-Coder and Nemotron 3": _calls(
        rf"<tool_call>\s*<function={_NAME}>",
        "</tool_call>",
        **_tagged(r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"),
    ),
    "GLM": _calls(
        rf"<tool_call>{_NAME}(?=\s*(?:<arg_key>|</tool_call>))",
        "</tool_call>",
        **_tagged(r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
    ),
    "gpt-oss": _calls(
        rf"(?:<\|channel\|>\w+)? to=functions\.{_NAME}(?:[ \w]|<\|channel\|>|<\|constrain\|>)*<\|message\|>",
        r"<\|call\|>|<\|end\|>",
    ),
    "DeepSeek-V3": _calls(
        rf"{_DEEPSEEK_CALL}function{_DEEPSEEK_SEPARATOR}{_NAME}\n```json", f"```{_DEEPSEEK_END}", _DEEPSEEK_SECTION
    ),
    "DeepSeek-V3.1": _calls(f"{_DEEPSEEK_CALL}{_NAME}{_DEEPSEEK_SEPARATOR}", _DEEPSEEK_END, _DEEPSEEK_SECTION),
    "DeepSeek's DSML": _calls(
        f'<{_DSML}invoke name="{_NAME}">',
        f"</{_DSML}invoke>",
        rf"</?{_DSML}\w*calls>",
        **_tagged(f'<{_DSML}parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</{_DSML}parameter>'),
    ),
    "Kimi": _calls(
        rf"<\|tool_call_begin\|>\s*(?P<id>(?:functions\.)?{_NAME}:\d+)\s*<\|tool_call_argument_begin\|>",
        r"<\|tool_call_end\|>",
        r"<\|tool_calls_section_(?:begin|end)\|>",
    ),
    "MiniMax-M2": _calls(
        f'<invoke name="{_NAME}">',
        "</invoke>",
        "</?minimax:tool_call>",
        **_tagged(r'<parameter name="(?P<key>[^"]+)">(?P<value>.*?)</parameter>'),
    ),
    "Mistral": _calls(rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])|</s>"),
    "Gemma 4": _calls(
        rf"<\|tool_call>call:{_NAME}",
        r"<tool_call\|>",
        content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    ),
    "Llama 3": _calls(
        rf'(?:<\|python_tag\|>)?\{{(?:"type": ?"function", ?)?"name": ?"{_NAME}", ?"parameters":',
        r"\}\s*(?:<\|eo[tm]_id\|>|\Z)",
    ),
}


def response_template(reasoning: Syntax | None, calls: Syntax | None) -> dict[str, Any]:
    parts = {name: part for name, part in (("thinking", reasoning), ("tool_calls", calls)) if part}
    content: dict[str, Any] = {"repeats": True, "join": "", "content_args": {"strip": False}}
    if skipped := "|".join(part.skipped for part in parts.values() if part.skipped):
        content["close_pattern"] = skipped
    # Of the prompt, the parser reads only a reasoning block that the chat template has left open.
    opened = rf"(?:{re.escape(reasoning.field['open'])}\s*)?" if reasoning else ""
    fields = {name: part.field for name, part in parts.items()} | {"content": content}
    return {"start_anchor_pattern": rf"\A.*?(?={opened}\Z)", "fields": fields}
