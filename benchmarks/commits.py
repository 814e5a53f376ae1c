"""Run a benchmark's code on the package of another commit, or of the working tree, in a process of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
_SOURCES = ("megatron_rl", "losses", "bridges")


def run_in_tree(tree: Path, commit: str | None, *arguments: str | Path) -> None:
    """Lay out the package in the new folder `tree`, with today's benchmarks and test helpers, and run Python there."""
    if commit is not None:
        subprocess.run(["git", "archive", "-o", f"{tree}.tar", commit, *_SOURCES], cwd=ROOT, check=True)
        shutil.unpack_archive(f"{tree}.tar", tree)
    for folder in ("tests/support", "benchmarks", *(_SOURCES if commit is None else ())):
        shutil.copytree(ROOT / folder, tree / folder)
    for folder in ("losses", "bridges"):
        (tree / folder).rename(tree / "megatron_rl" / folder)
    environment = os.environ | {"PYTHONPATH": str(tree), "OMP_NUM_THREADS": "1", "RAY_ADDRESS": "local"}
    subprocess.run([sys.executable, *arguments], cwd=tree, env=environment, check=True)
