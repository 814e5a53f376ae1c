"""Weights on their way out of the workers: as buckets, as a Hugging Face folder, and through a transport."""
