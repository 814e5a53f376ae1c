"""The forward kernels of True On-Policy mode, which the trainer and every rollout engine share.

SGLang's interpreter loads this folder too, so its files import only torch, Triton and each other.
"""
