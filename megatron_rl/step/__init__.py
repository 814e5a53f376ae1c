"""One rank's part of a step: the loss, the metrics, the reference and the teacher."""

import megatron_rl.compat.megatron  # noqa: F401  (the first import of Megatron must be the quiet one)
