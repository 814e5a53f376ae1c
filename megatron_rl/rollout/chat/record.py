"""What an episode keeps of its served turns, over all its `serve` blocks."""

import threading
from dataclasses import dataclass, field

from megatron_rl.rollout.base import Completion
from megatron_rl.rollout.chat.history import History
from megatron_rl.rollout.chat.tree import TurnTree


@dataclass
class Record:
    """Attributes:
    turns: The episode's own list, in which served turns take their place among the others.
    sampled: How many tokens the served turns have.
    is_out_of_tokens: Whether a request has been refused for its length, and none answered since.
    refusal: The last error that the client was sent.
    dropped_error: The last exception, other than a refusal's, that ended a block after the episode was cut off.
    """

    turns: list[Completion]
    tree: TurnTree = field(default_factory=TurnTree)
    history: History = field(default_factory=History)
    lock: threading.Lock = field(default_factory=threading.Lock)
    sampled: int = 0
    is_out_of_tokens: bool = False
    refusal: str | None = None
    dropped_error: str | None = None
