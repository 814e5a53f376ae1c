"""Torch stand-ins for the compiled kernels of SGLang 1.0.1 that a CPU server calls. Each module has an `install`.

They take the kernels' own arguments, and are written to be plain and not fast.
"""
