"""What the tests of the launchers share."""

import os
import sys
from pathlib import Path

LAUNCHERS = Path(__file__).parents[2] / "examples" / "launchers"
BIN = Path(sys.executable).parent
# Stands for node.py, on the first of two nodes or the second.
NODE = """\
echo "${@:2}" >> calls
if [[ $2 == head ]]; then
    echo 127.0.0.1:1 > "$3/address"
    (while [[ -d $3 ]]; do rm joined 2> /dev/null && echo yes > "$3/ready" && break; sleep 0.05; done) &
else
    touch joined
fi
tr '\\0' '\\n' > "input-$2"
"""


def path_with(folder, **scripts):
    """Return a PATH on which these bash scripts come first, and then the programs of the tests' environment."""
    (folder / "bin").mkdir()
    for name, body in scripts.items():
        path = folder / "bin" / name.replace("_", "-")
        path.write_text(f"#!/usr/bin/env bash\n{body}\n")
        path.chmod(0o755)
    return f"{folder / 'bin'}:{BIN}:{os.environ['PATH']}"
