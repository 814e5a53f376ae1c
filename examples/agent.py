"""Train an agent that is written with Pydantic AI, and knows nothing of training. It needs a model that calls tools.

pip install 'pydantic-ai-slim[openai]'
megatron-rl train examples/demo.yaml rollout.function=examples.agent:rollout model.path=Qwen/Qwen3-0.6B \
    rollout.max_new_tokens=512 data.chat_template_kwargs.enable_thinking=false
"""

from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from pydantic_ai import Agent, UnexpectedModelBehavior, UsageLimitExceeded
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from megatron_rl import Sample
from megatron_rl.rollout import Episode
from megatron_rl.trainer import Task

agent = Agent(instructions="Work sums out with the tool, and then answer briefly.")


@agent.tool_plain
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def rollout(episode: Episode, task: Task) -> list[Sample]:
    http = DefaultAsyncHttpxClient(verify=False, trust_env=False)  # plain HTTP needs no certificates, and no proxy
    async with (
        episode.serve(task.tokenizer) as base_url,
        AsyncOpenAI(base_url=base_url, api_key="unused", timeout=None, http_client=http) as client,
    ):
        model = OpenAIChatModel("policy", provider=OpenAIProvider(openai_client=client))
        try:
            await agent.run(task.messages[-1]["content"], model=model)
        except (UnexpectedModelBehavior, UsageLimitExceeded):
            return episode.samples(reward=0.0, gave_up=True)  # the model's fault, which it should learn from
    return episode.samples(gave_up=False)  # the run's reward grades the model's turns
