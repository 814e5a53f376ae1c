"""`megatron-rl plan`: check and size a run from its config and the models' config.json, with no device or weights."""
