"""The backend that runs transformers' own models under torch's `fully_shard`. Nothing here names a model family."""
