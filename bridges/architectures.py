"""Which of a family's classes saved a checkpoint: its language model, its base model, or a classifier."""

from megatron_rl.bridges.family import Family
from megatron_rl.errors import InputError


def is_classifier(family: Family) -> bool:
    """Reward models and critics are."""
    return _scores_sequences(family) or _saved_as(family, "ForTokenClassification")


def reads_score_bias(family: Family) -> bool:
    """Whether transformers gives the checkpoint's value head a bias."""
    return family.options.get("token_classification_bias", True) and not _scores_sequences(family)


def check_head(family: Family, path: str, head: str) -> None:
    saved = family.hf.architectures
    if is_classifier(family) and head != "value":
        raise InputError(
            f"{path} is a {saved[0]}, which gives scores and no tokens. It can only start a critic: "
            "set model.head='value', or give it to the trainer as critic.path."
        )


def check_architecture(family: Family, path: str, head: str) -> None:
    check_head(family, path, head)
    saved = family.hf.architectures
    if saved and not (is_classifier(family) or _saved_as(family, "ForCausalLM") or _saved_as(family, "Model")):
        raise InputError(
            f"In the config.json of {path}: architectures={saved!r} is not supported (supported: "
            f"{family.architecture}, its base model, and for a critic its sequence and token classifiers)."
        )


def _scores_sequences(family: Family) -> bool:
    """transformers loads a reward model of any class name as a sequence classifier."""
    is_named_so = any("reward" in name.lower() for name in family.hf.architectures or ())
    return is_named_so or _saved_as(family, "ForSequenceClassification")


def _saved_as(family: Family, kind: str) -> bool:
    name = family.architecture if kind == "ForCausalLM" else family.class_stem + kind
    return list(map(_plain, family.hf.architectures or ())) == [_plain(name)]


def _plain(name: str) -> str:
    """FSDP renames the classes that it wraps, the first Llama checkpoints say LLaMA, and Kimi's omit an underscore.

    Where a family is also multimodal, some of its language model's classes have `Text` in their names.
    """
    return name.removeprefix("FSDP").replace("Text", "").replace("_", "").lower()
