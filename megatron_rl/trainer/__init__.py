"""The reference trainer behind `megatron-rl train`. It uses only the public API, so it can be copied and changed."""

from megatron_rl.trainer.attempts import Turn
from megatron_rl.trainer.episodes import Task
from megatron_rl.trainer.rewards import Attempt

__all__ = ["Attempt", "Task", "Turn"]
