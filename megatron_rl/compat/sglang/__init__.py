"""What runs in SGLang's own environment. Nothing here imports megatron_rl."""
