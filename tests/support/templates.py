"""Published models' chat templates, from the installed TRL, on a tokenizer of single bytes that loses nothing."""

import re
from importlib.resources import files

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors


def byte_tokenizer(template, eos="</s>", frame="<s> $A"):
    """`template` is a name in TRL, or Jinja. `frame` is what the tokenizer puts around a plain text."""
    if "{" not in template:
        template = (files("trl") / "chat_templates" / f"{template}.jinja").read_text()
    alphabet = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: at for at, token in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single=frame, special_tokens=[("<s>", 0), ("</s>", 1)])
    marks = re.findall(r"<[|\uff5c][^<>\s]+>|<[^<>\s]+\|>|<(?:start|end)_of_turn>|\[/?[A-Z_]+\]", template)
    core.add_special_tokens(sorted(set(marks)))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token=eos)
    tokenizer.chat_template = template
    return tokenizer
