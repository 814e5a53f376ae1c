"""OpenAI's chat API in front of an episode, so that an agent is trained on the very token ids that it was given."""
