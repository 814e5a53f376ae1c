"""Check the gradients on one GPU, and time the `gpu-*` workloads there."""
