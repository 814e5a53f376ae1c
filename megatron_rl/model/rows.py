"""The hidden states that predict trained tokens: the only ones that a head ever sees."""

from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel
from torch import Tensor

from megatron_rl.model.model import Model
from megatron_rl.packing.pack import Pack


class TrainedRows:
    """Every TP and CP rank evaluates the whole loss, and passes back only the gradient of its own share.

    Attributes:
        hidden: This CP rank's rows, the same on each of its TP ranks.
        tokens: The number of trained tokens in the whole micro-batch.
    """

    def __init__(self, model: Model, pack: Pack, hidden: Tensor) -> None:
        self.model, self.pack, self.tokens = model, pack, sum(pack.lengths)
        self._slots, group = model.on_device(pack.slots), mpu.get_tensor_model_parallel_group()
        # Each shard of a vocabulary gives a part of the gradient, to be added up. Each copy of a value head gives all.
        add_up = not model.is_critic
        if model.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, add_up, group)
        self.hidden = hidden.squeeze(1)[model.on_device(pack.sources)]
        if add_up and not model.sequence_parallel:
            self.hidden = tensor_parallel.copy_to_tensor_model_parallel_region(self.hidden, group)

    def own(self, values: Tensor) -> Tensor:
        """From one entry per trained token, in sample order, take those of this rank's rows."""
        return self.model.on_device(values)[self._slots]

    def join(self, values: Tensor) -> Tensor:
        """The reverse of `own`: put every CP rank's entries together."""
        group = mpu.get_context_parallel_group()
        if group.size() == 1:
            return values
        spread = values.new_zeros((self.tokens, *values.shape[1:])).index_copy(0, self._slots, values)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(spread, group)
