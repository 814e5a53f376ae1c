"""A rollout with a tool: the model writes a sum, a calculator gives its value, and the model answers.

megatron-rl train examples/demo_sglang.yaml rollout.function=examples.calculator:rollout rollout.max_new_tokens=48
"""

import operator
import re

from megatron_rl import Sample
from megatron_rl.rollout import Episode
from megatron_rl.trainer import Task

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculate(text: str) -> str:
    found = re.search(r"(\d{1,9}) ?([-+*]) ?(\d{1,9})", text)
    return str(OPERATORS[found[2]](int(found[1]), int(found[3]))) if found else "error"


async def rollout(episode: Episode, task: Task) -> Sample:
    turn = await episode.generate(max_new_tokens=12)
    result = calculate(task.tokenizer.decode(turn.tokens))
    # Only the new text is encoded. The model's own tokens stay as it drew them, and the tool's are not trained on.
    episode.observe(task.tokenizer.encode(f"\nCalculator: {result}\nAnswer:", add_special_tokens=False))
    if episode.tokens_left:
        await episode.generate()
    return episode.sample(tool_error=result == "error")  # the run's reward grades it, unless reward=... is given here
