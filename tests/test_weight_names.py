"""Only bridges/ knows what a weight is called. Every other file asks for the weight's rule."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Parts of Megatron's, transformers' and peft's names, also as a regular expression would spell them.
_WEIGHT = re.compile(
    r"linear_(fc|qkv|proj|q_|kv_|\\w|\()|[a-z)]_proj\b|lm_head|embed_tokens|\bword_embeddings|output_layer|expert_bias"
    r"|lora\\?\.[ab]\b|\.lora_|lora_(A|B|embedding)|\bbase_layer|base_model\\?\.|self_attn|local_experts|shared_expert\b"
    r"|\b(decoder|mlp|experts|router|self_attention)\\?\.(\w|$)|model\\?\.layers\\?\.(\w|\(|$)"
    r"|(\w\\?\.|norm_|gate_)(weight|bias)\$?$"
)
# These replace a dependency's modules, methods and options, which it names as it does the weights. They load no weight.
_PATCHES = {
    f"megatron_rl/compat/{name}.py"
    for name in ("exact_transformers", "sglang/true_on_policy/plugin", "sglang/true_on_policy/options")
}


def weight_names(source):
    """Return the string literals that name a weight, except docstrings and what `raise` and `assert` say."""
    tree, prose = ast.parse(source), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Raise) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            prose.update(ast.walk(node))
        elif isinstance(node, ast.Assert) and node.msg:
            prose.update(ast.walk(node.msg))
    texts = [node for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    return [node.value for node in texts if node not in prose and _WEIGHT.search(node.value)]


def test_no_file_outside_bridges_holds_a_weights_name():
    files = [file for folder in ("megatron_rl", "losses") for file in (ROOT / folder).rglob("*.py")]
    found = {str(file.relative_to(ROOT)): weight_names(file.read_text(encoding="utf-8")) for file in files}
    assert len(found) > 100
    assert {file for file, names in found.items() if names} == _PATCHES


@pytest.mark.parametrize(
    "source",
    [
        '".linear_fc1." in name',
        'name == "lm_head.weight"',
        'needs = {"q_proj": None}',
        'name.removesuffix(".lora.a")',
        'name.startswith("decoder.")',
        'start = f"model.layers.{layer}."',
        r're.compile(r"\b(o|down)_proj")',
        r're.fullmatch(r"decoder\.layers\.(\d+)", name)',
        'key.split(".lora_")',
        'name.endswith("norm.weight")',
    ],
)
def test_a_name_or_a_pattern_is_found(source):
    assert len(weight_names(source)) == 1


def test_prose_and_options_are_not():
    assert weight_names('"""lm_head.weight"""\nif option == "model.layers=local": raise ValueError("q_proj")') == []
