"""The files that travel with a model's weights: its tokenizer, chat templates and generation config.

They are found by their usual names, and by the names that their configs and code give. No code is run.
"""

import glob
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from megatron_rl.bridges.checkpoint import read_json
from megatron_rl.errors import InputError

GENERATION_FILE, TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
PROCESSOR_FILES = "*processor_config.json"  # a server refuses a multimodal model without them
TOKENIZER_FILES = (
    *("tokenizer.*", "tokenizer*.json", "added_tokens.json", "special_tokens_map.json", "chat_template.*"),
    *("vocab.*", "merges.txt", "tekken*.json", "*.tiktoken", "*.model", "*.spm"),
)
_NEVER = re.compile(r"config\.json|adapter_.*|pytorch_model.*|training_args\.bin|.*\.(safetensors|pth?|index\.json)")
_FILE_IN_CODE, _IMPORT = re.compile(r"""["'](?:\./)?([\w.-]+\.\w+)["']"""), re.compile(r"\bfrom\s+\.(\w+)\s+import\b")
_AUTO_CLASS = re.compile(r'"Auto\w+"\s*:\s*"(\w+)\.\w+"')


def companions(folder: Path, fetch: Callable[[Sequence[str]], object] = lambda patterns: None) -> list[Path]:
    """Return the folder's companions. `fetch` is given the patterns of each search before it is made."""
    found = set(folder.glob(NAMED_TEMPLATES))
    patterns = [GENERATION_FILE, PROCESSOR_FILES, *TOKENIZER_FILES]
    while patterns:
        fetch(patterns)
        new = {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()} - found
        found |= new
        patterns = [glob.escape(name) for file in new for name in _names_in(file) if not _NEVER.fullmatch(name)]
    return sorted(file for file in found if not _NEVER.fullmatch(file.name))


def download_companions(name: str, folder: Path) -> None:
    """For a hub name, add the companions to `folder`, its snapshot in the cache."""
    from huggingface_hub import snapshot_download

    if os.path.isdir(name):
        return
    download = partial(snapshot_download, name, revision=folder.name)
    try:  # config.json is there so that something matches, and the hub's `*` would also match in subfolders
        download(allow_patterns=["config.json", NAMED_TEMPLATES])
        companions(folder, lambda patterns: download(allow_patterns=["config.json", *patterns], ignore_patterns="*/*"))
    except Exception as error:
        raise InputError(f"The hub did not supply the tokenizer files of {name!r}: {error}") from error


def tokenizer_code(config: dict[str, Any]) -> list[str]:
    """Return the Python files that a tokenizer's config names for its classes."""
    auto_map = config.get("auto_map") or {}
    classes = auto_map.get("AutoTokenizer", []) if isinstance(auto_map, dict) else auto_map  # "module.Class", or None
    return [f"{Path(name).stem}.py" for name in classes if name]


def _names_in(file: Path) -> list[str]:
    if file.suffix == ".py":
        code = file.read_text(encoding="utf-8", errors="replace")
        return [*_FILE_IN_CODE.findall(code), *(f"{module}.py" for module in _IMPORT.findall(code))]
    if file.match(PROCESSOR_FILES):
        return [f"{module}.py" for module in _AUTO_CLASS.findall(file.read_text(encoding="utf-8", errors="replace"))]
    if file.name != TOKENIZER_CONFIG:
        return []
    config = read_json(file)
    files = [Path(value).name for key, value in config.items() if key.endswith("_file") and isinstance(value, str)]
    return [*filter(None, files), *tokenizer_code(config)]
