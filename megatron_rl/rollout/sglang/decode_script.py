"""Decode the samples in a reply or an event of /generate. As a script, it does so for the other end of its pipes.

It imports nothing of this package, and so starts without torch. It ends when its input closes.

Each way, a message is a series of frames and then an empty one. A frame is its length and then its bytes. The frames of
a request are the parts of one JSON text. Each frame of an answer is a pickled completion, or a pickled error message.
"""

import base64
import json
import pickle
import signal
import struct
import sys
from typing import Any, BinaryIO

import numpy as np

LENGTH = struct.Struct("<Q")
_NO_ROUTES = np.empty(0, np.uint8)


def decode(text: bytes) -> list[dict[str, Any]]:
    """Return the completions in a compact form.

    In each one's `meta_info`, `routed_experts` is a flat array of the smallest type that holds them, and
    `output_token_logprobs` is a list of the log-probs and a list of their token ids.

    Raises:
        ValueError: If the text is not such a reply.
    """
    found = json.loads(text)
    completions = found if isinstance(found, list) else [found]
    for completion in completions:
        if isinstance(completion, dict) and isinstance(completion.get("error"), dict):  # an event of a stream
            continue
        if not (isinstance(completion, dict) and isinstance(meta := completion.get("meta_info"), dict)):
            raise ValueError(f"{completion!r} has no meta_info")  # whole, so that a key in it can be found
        meta["routed_experts"] = _narrowed(encoded) if (encoded := meta.get("routed_experts")) else _NO_ROUTES
        # A list for each token would set off the cycle collector, which takes long in a process that has torch.
        entries = meta.get("output_token_logprobs") or ()
        meta["output_token_logprobs"] = [[entry[at] for entry in entries] for at in (0, 1)]
    return completions


def _narrowed(encoded: str) -> np.ndarray:
    routes = np.frombuffer(base64.b64decode(encoded), dtype="<i4")
    low, high = routes.min(initial=0), routes.max(initial=0)
    fitting = (kind for kind in (np.uint8, np.int16) if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max)
    return routes.astype(next(fitting, np.int32))


def _answer(requests: BinaryIO, answers: BinaryIO) -> None:
    text = b"".join(iter(lambda: requests.read(*LENGTH.unpack(requests.read(LENGTH.size))), b""))
    try:
        frames = [pickle.dumps(completion, protocol=5) for completion in decode(text)]
    except ValueError as error:
        frames = [pickle.dumps(str(error))]
    for frame in (*frames, b""):
        answers.writelines((LENGTH.pack(len(frame)), frame))
    answers.flush()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to every process, and the step must finish
    try:
        while True:
            _answer(sys.stdin.buffer, sys.stdout.buffer)
    except (struct.error, BrokenPipeError):  # the other end has gone
        pass
