"""From the user's file or data set to prompts, in an order that a run can resume."""

from megatron_rl.trainer.data.config import DataConfig
from megatron_rl.trainer.data.draws import Draws
from megatron_rl.trainer.data.prompts import PromptFile
from megatron_rl.trainer.data.rows import Row

__all__ = ["DataConfig", "Draws", "PromptFile", "Row"]
