"""The tokens that stand for an image, a video or a sound in a multimodal model's prompt."""

from typing import Any

# Gemma 3's chat template writes only the token that begins an image, and leaves the rest to the processor.
_OPTIONS = {
    "image_token_id": "an image",
    "boi_token_id": "an image",
    "media_placeholder_token_id": "an image",
    "video_token_id": "a video",
    "audio_token_id": "audio",
}


def placeholders(config: Any) -> dict[int, str]:
    """Return what each such token id stands for, given a model's whole config."""
    return dict(_stated(config).values())


def read_placeholders_as_text(config: Any) -> None:
    """Make transformers' model embed these tokens like any other, as the trainer does when a policy samples one."""
    for option in _stated(config):
        setattr(config, option, -1)


def _stated(config: Any) -> dict[str, tuple[int, str]]:
    if "text_config" not in config.sub_configs:
        return {}
    given = ((option, getattr(config, option, None), kind) for option, kind in _OPTIONS.items())
    return {option: (token, kind) for option, token, kind in given if isinstance(token, int)}
