"""Write prompts and ready-made responses as the model's chat template does, and count their tokens."""

import re
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.trainer.data.config import DataConfig
from megatron_rl.trainer.data.messages import Message
from megatron_rl.trainer.data.rows import Prompt
from megatron_rl.trainer.data.source import BadRow

_PLACEHOLDER = "TheResponseGoesHere"
_OPEN, _CLOSE = "<think>", "</think>"
_THINKING_MARKS = re.compile(rf"(?:{_OPEN}\s*)?(?:{_CLOSE}\s*)?\Z")
_EMPTY_BLOCK = re.compile(rf"\A\s*(?:{_OPEN}\s*)?{_CLOSE}\s*")
_PIECE = 2**16  # characters. A tokenizer needs over a hundred bytes for each.
_MOST_CHARACTERS_PER_TOKEN = 100  # on average, where real text has about four
_TOKENS_PER_CUT = 32  # more than cutting a word in two can add


class Template:
    """Its methods raise `BadRow` for a row that the chat template refuses."""

    def __init__(self, config: DataConfig, tokenizer: Any) -> None:
        if config.chat_template and tokenizer.chat_template is None:
            raise InputError("The model's tokenizer has no chat template. Set data.chat_template=false.")
        self._config, self._tokenizer = config, tokenizer

    def prompt_text(self, prompt: Prompt) -> str:
        system = self._config.system_prompt
        if self._config.chat_template:
            return self._render(prompt)
        return f"{system}\n{prompt}" if system else str(prompt)

    def encode(self, text: str) -> list[int]:
        """Encode a prompt's text, with the special tokens at its start unless the chat template has written them."""
        return self._tokens(text, special=not self._config.chat_template)

    def is_plainly_over(self, text: str, limit: int) -> bool:
        """Whether a long text is over `limit` tokens, as far as that can be told without tokenizing it whole."""
        if len(text) <= _PIECE:
            return False
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * limit:
            return True
        count = 0
        for start in range(0, len(text), _PIECE):
            if (count := count + len(self._tokens(text[start : start + _PIECE])) - _TOKENS_PER_CUT) > limit:
                return True
        return False

    def encode_start(self, text: str) -> list[int]:
        return self.encode(text[:_PIECE])

    def response_text(self, prompt: Prompt, message: Message) -> str:
        """Return what follows the prompt's text, up to the token that ends the turn."""
        if self._config.chat_template:
            body, ending, end_token = self._turn(prompt, message)
        else:
            body, ending = message["content"], self._tokenizer.eos_token or ""
            end_token = ending
        if end_token and body.rstrip().endswith(end_token):  # the file has it already
            body, ending = body.rstrip().removesuffix(end_token), end_token
        if not self._tokens(body.strip()[:_PIECE]):
            raise BadRow("the response encodes to no token")
        return body + ending

    def encode_response(self, prompt_text: str, response_text: str) -> list[int]:
        """Tokenize the two together where the prompt's tokens stay the same, as some tokenizers mark a text's start."""
        start, whole = self._tokens(prompt_text), self._tokens(prompt_text + response_text)
        if self._config.chat_template and whole[: len(start)] == start:
            return whole[len(start) :]
        return self._tokens(response_text)

    def _turn(self, prompt: Prompt, message: Message) -> tuple[str, str, str]:
        """Return the assistant's turn as its body and its ending, and the token with which the ending closes."""
        asked, whole = self._render(prompt), self._render(prompt, message)
        if message.get("tool_calls") and not self._writes_calls(prompt, message):
            raise BadRow("the chat template leaves out the response's tool_calls")
        plain = self._render(prompt, {"role": "assistant", "content": _PLACEHOLDER})
        before, found, after = plain.rpartition(_PLACEHOLDER)
        # A generation prompt may open or close a thinking block, which a finished turn does not do in the same way.
        starts = (asked, _THINKING_MARKS.sub("", asked, count=1), *([before] if found else []))
        if (start := next(filter(whole.startswith, starts), None)) is None:
            raise BadRow("the chat template does not write the response after the prompt")
        body = whole[len(start) :]
        after = after if body.endswith(after) else after.lstrip()
        if found and body.endswith(after):
            body = body.removesuffix(after)
            ending, end_token = self._ending(after)
        else:  # a call of a tool may have an ending of its own
            last = self._tokenizer.added_tokens_decoder.get(next(reversed(self._tokens(body.rstrip()[-200:])), None))
            ending = end_token = last.content if last and last.special else self._tokenizer.eos_token or ""
        return _continue_thinking(asked, body, message), ending, end_token

    def _writes_calls(self, prompt: Prompt, message: Message) -> bool:
        try:
            return self._render(prompt, message) != self._render(prompt, message | {"tool_calls": None})
        except BadRow:  # it takes a null content only beside calls, and so it reads them
            return True

    def _ending(self, after: str) -> tuple[str, str]:
        """Cut what a template writes after a response at its end token. If it has none, the tokenizer's is used."""
        eos = self._tokenizer.eos_token or ""
        if eos and eos in after:
            return after.partition(eos)[0] + eos, eos
        tokens, added = self._tokens(after), self._tokenizer.added_tokens_decoder
        names = [added[token].content if token in added else self._tokenizer.decode(token) for token in tokens]
        ends = [name for name in names if name in after and re.fullmatch(r"<\S+>|\[\S+\]", name)]
        return (after.rpartition(ends[-1])[0] + ends[-1], ends[-1]) if ends else (eos, eos)

    def _render(self, prompt: Prompt, response: Message | None = None) -> str:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._config.system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._config.system_prompt}, *messages]
        # Parquet gives each message the keys of all, with nulls, which a template would take as given.
        messages = [
            {key: value for key, value in turn.items() if value is not None or key == "content"}
            for turn in ([*messages, response] if response else messages)
        ]
        try:
            return self._tokenizer.apply_chat_template(messages, add_generation_prompt=not response, tokenize=False)
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow("the chat template refuses the row", f": {error!s:.200}") from error

    def _tokens(self, text: str, *, special: bool = False) -> list[int]:
        return self._tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]


def _continue_thinking(asked: str, body: str, message: Message) -> str:
    """Make `body` go on from the prompt `asked`, with the response's reasoning, and each thinking mark only once."""
    opened, closed = asked.rstrip().endswith(_OPEN), asked.rstrip().endswith(_CLOSE)
    content = message.get("content")
    thought, mark, answer = content.rpartition(_CLOSE) if isinstance(content, str) else ("", "", "")
    if mark and thought.replace(_OPEN, "").strip() not in body:  # the template leaves it out of a finished turn
        body = thought + mark + answer[: len(answer) - len(answer.lstrip())] + body.rpartition(_CLOSE)[2].lstrip()
    elif opened and _CLOSE not in body:
        body = f"{message.get('reasoning_content') or ''}\n{_CLOSE}\n\n{body.lstrip()}"
    if mark and body.count(_CLOSE) > str(content).count(_CLOSE):  # the template adds an empty block of its own
        body = _EMPTY_BLOCK.sub("", body, count=1)
    if opened and body.lstrip().startswith(_OPEN):
        body = body.lstrip().removeprefix(_OPEN)
        return body.removeprefix(asked[len(asked.rstrip()) :])
    if closed and _CLOSE in body:
        thought, _, answer = body.partition(_CLOSE)
        if thought.replace(_OPEN, "").strip():
            raise BadRow("the response has reasoning, which the chat template's prompt has turned off")
        return answer.lstrip()
    return body
