"""Weights on their way out of the workers: as a stream of buckets, as a Hugging Face folder, and to SGLang servers."""
