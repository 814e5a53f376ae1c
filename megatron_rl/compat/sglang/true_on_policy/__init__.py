"""True On-Policy mode in stock SGLang 1.0.1: the trainer's exact kernels take the place of SGLang's forward kernels.

The scheduler, the prefix cache, the KV pool, the weights and their loaders all stay SGLang's.
"""
