"""Images, videos and sounds are refused by name, however a data file holds them."""

import json

import pytest

from megatron_rl import InputError
from megatron_rl.trainer.data import DataConfig, PromptFile
from tests.support.runs import save_tokenizer

ASK = {"role": "user", "content": "say 1"}


def read(folder, *records):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    return PromptFile(DataConfig(path=folder / "rows.jsonl"))


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"prompt": [ASK | {"content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]}, "but an image"),
        ({"prompt": [ASK | {"content": [{"type": "input_audio", "input_audio": {}}]}]}, "but audio"),
        ({"prompt": [ASK, {"role": "tool", "content": [{"type": "video", "video": "a.mp4"}]}]}, "but a video"),
        ({"prompt": [ASK | {"content": "<image> What is this?"}], "images": ["a.png"]}, "the prompt has <image>"),
    ],
)
def test_a_row_with_media_is_a_bad_row(tmp_path, record, reason):
    with pytest.raises(InputError, match=f"line 2.*{reason}.*Only text is supported"):
        read(tmp_path, {"prompt": [ASK]}, record)


def test_text_may_speak_of_images(tmp_path):
    result = {"role": "tool", "content": [{"image": "ubuntu"}, {"type": "video", "title": "Cats", "url": "a.mp4"}]}
    assert len(read(tmp_path, {"prompt": "What is SVG's <image>?"}, {"prompt": [ASK, result]}).rows) == 2


def test_a_prompt_that_encodes_to_a_placeholder_is_dropped_and_counted(tmp_path):
    data, tokenizer = read(tmp_path, {"prompt": "say 1"}, {"prompt": "say 3"}), save_tokenizer(tmp_path / "model")
    data.placeholders = {tokenizer.convert_tokens_to_ids("3"): "an image"}
    assert [data.fits(row, tokenizer) for row in data.rows] == [True, False]
    assert data.dropped == {"the prompt has the token for an image, and only text is supported": 1}
