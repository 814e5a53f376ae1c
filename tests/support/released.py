"""The record of release 54e4c8a's docs in tests/released, and a way to run its programs as they were written."""

import re
from pathlib import Path
from types import SimpleNamespace

from ruamel.yaml import YAML

FOLDER = Path(__file__).parents[1] / "released" / "54e4c8a"
load_yaml = YAML(typ="safe", pure=True).load
RECORD = load_yaml(FOLDER / "record.yaml")
SNIPPETS = dict(re.findall(r"^## (\S+)\n\n```\w+\n(.*?)^```", (FOLDER / "snippets.md").read_text(), re.M | re.S))


def run(source, **given):
    """Run a program with the names that its page takes as given, and return all its names."""
    names = {"__name__": "__main__", **given}  # a script's classes reach other processes by value
    exec(source, names)
    return SimpleNamespace(**names)
