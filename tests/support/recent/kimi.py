import json
from pathlib import Path

import transformers
from safetensors.torch import save_file

from tests.support.models import VOCAB
from tests.support.recent import Case, stored
from tests.support.recent.glm4_moe_lite import LATENT_MOE

_YARN = {"factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 1.0, "beta_slow": 1.0}
_CODE = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}


def _text():
    rope = {"rope_type": "yarn", "rope_theta": 100.0, "mscale": 1.0, "mscale_all_dim": 1.0, **_YARN}
    return transformers.DeepseekV3Config(**LATENT_MOE, rope_parameters=rope, first_k_dense_replace=1)


def _with_tower():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    vision = {**sizes, "patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2}
    ids = {"image_token_id": VOCAB, "video_token_id": VOCAB + 1}
    return transformers.Kimi_K25Config(
        text_config=_text(), vision_config=vision, projection_hidden_size=16, tie_word_embeddings=False, **ids
    )


def _publish_k2(folder):
    options = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(options | {"model_type": "kimi_k2", "auto_map": _CODE}))


def _read_k2(folder):
    options = json.loads((Path(folder) / "config.json").read_text())
    return transformers.DeepseekV3Config.from_dict(options | {"model_type": "deepseek_v3"})


def _publish_k25(folder):
    """transformers saves the language model's layers under the name that the tower has for its own."""
    options = json.loads((folder / "config.json").read_text())
    options["text_config"] |= {"model_type": "kimi_k2", "auto_map": _CODE}
    (folder / "config.json").write_text(json.dumps(options | {"architectures": ["KimiK25ForConditionalGeneration"]}))
    tensors = {name.replace(".model.blocks.", ".model.layers."): one for name, one in stored(folder).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


CASES = {
    "kimi-k2": Case(_text, publish=_publish_k2, read_config=_read_k2),
    "kimi-k25": Case(_with_tower, publish=_publish_k25),
}
