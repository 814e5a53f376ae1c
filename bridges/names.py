"""The names of the weights outside the layers, in Megatron and in a checkpoint. Importing this loads no Megatron."""

EMBEDDING, OUTPUT_LAYER = "embedding.word_embeddings.weight", "output_layer.weight"
HF_EMBEDDING, HF_OUTPUT_LAYER = "model.embed_tokens.weight", "lm_head.weight"
VALUE_HEAD = ("score.weight", "score.bias")
