"""`megatron-rl doctor`: what is installed, and whether this machine's kernels give the right gradient."""
