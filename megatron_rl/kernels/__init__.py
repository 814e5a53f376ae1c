"""Tensor code for the hot path, in plain torch. `sets.py` chooses among the variants."""
