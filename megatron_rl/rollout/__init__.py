"""Engines that sample responses: token ids in, token ids and log-probs out. Provisional."""

from megatron_rl.rollout.base import Completion, RolloutEngine, Truncation
from megatron_rl.rollout.embedded import EmbeddedEngine
from megatron_rl.rollout.episode import Episode
from megatron_rl.rollout.sglang.engine import SGLangEngine
from megatron_rl.rollout.sglang.teacher import SGLangTeacher

__all__ = ["Completion", "EmbeddedEngine", "Episode", "RolloutEngine", "SGLangEngine", "SGLangTeacher", "Truncation"]
