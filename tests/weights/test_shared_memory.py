import subprocess
import sys

SCRIPT = """
import os, select, torch
from megatron_rl.weights.transports import SharedMemory

ours, theirs = os.pipe()
os.set_inheritable(theirs, True)
buffer = SharedMemory(torch.device("cpu")).allocate(8)
assert buffer.is_shared() and os.get_inheritable(theirs)
os.close(theirs)
assert select.select([ours], [], [], 10)[0], "the pipe is still open"
"""


def test_the_helper_that_torch_starts_keeps_no_pipe_of_ours_open():
    """In a new process, since torch starts it only once."""
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
