"""`megatron-rl report`: a run's folder as one HTML page. Nothing here imports torch."""
