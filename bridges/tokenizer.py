"""Whether two models mean the same thing by each token id."""

import os

from megatron_rl.bridges.checkpoint import COMPANION_FILES, locate, read_json
from megatron_rl.errors import InputError


def check_tokenizers(
    student: str | os.PathLike[str], teacher: str | os.PathLike[str], *, may_add: bool = False
) -> int | None:
    """Refuse two models whose token-to-id maps differ, and return how many ids those maps span.

    Return None if either model has no tokenizer files. If only one has them, the vocabularies must be equally large.
    With `may_add`, the second model may have further tokens, as a reward model often has one for padding.
    """
    ours, theirs = _vocabulary(os.fspath(student)), _vocabulary(os.fspath(teacher))
    if (ours is None) != (theirs is None):
        sizes = [
            read_json(locate(path, ["config.json"]) / "config.json").get("vocab_size") for path in (student, teacher)
        ]
        if sizes[0] != sizes[1]:
            raise InputError(
                f"{student} has vocab_size={sizes[0]} and {teacher} has {sizes[1]}, so their token ids may differ. "
                f"{student if ours is None else teacher} has no tokenizer files to compare. Save its tokenizer there."
            )
    if ours is None or theirs is None:
        return None
    added = set() if may_add else theirs.items() - ours.items()
    if differing := sorted(ours.items() - theirs.items() | added, key=lambda item: item[::-1]):
        token = differing[0][0]
        raise InputError(
            f"The tokenizers of {student} and {teacher} differ: {token!r} is id {ours.get(token)} in the first and "
            f"{theirs.get(token)} in the second. Both read the same token ids, so they need one tokenizer."
        )
    return max(ours.values()) + 1


def _vocabulary(path: str) -> dict[str, int] | None:
    from transformers import AutoTokenizer

    folder = locate(path, ["config.json", *COMPANION_FILES])
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        return None
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).get_vocab()
    except Exception as error:  # the tokenizers library raises this very class
        raise InputError(f"The tokenizer of {path} cannot be loaded: {error}") from error
