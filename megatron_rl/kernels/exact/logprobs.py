"""From fp32 logits to log-probs, in the one order of operations that every engine follows."""

from torch import Tensor

from megatron_rl.kernels.exact.interface import ExactKernels


def apply_temperature(logits: Tensor, temperature: float | Tensor) -> Tensor:
    """Divide the logits in place, by one temperature or by an fp32 `[rows, 1]`."""
    # Given a number, CUDA would multiply by its reciprocal, which rounds in another way.
    return logits.div_(temperature if isinstance(temperature, Tensor) else logits.new_full((1, 1), temperature))


def normalized(logits: Tensor, top: Tensor, log_mass: Tensor) -> Tensor:
    """Return the log-probs of some or all columns, given the two results of `log_norm` for the whole rows."""
    return (logits - top[:, None]).sub_(log_mass[:, None])


def log_softmax(kernels: ExactKernels, logits: Tensor) -> Tensor:
    """For a caller that holds the whole vocabulary, without any padding."""
    return normalized(logits, *kernels.log_norm(logits, None))
