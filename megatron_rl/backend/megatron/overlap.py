"""Reduce gradients during a step's last backward pass, and gather the new weights during the next forward pass.

Megatron's own hooks start a bucket once autograd has given each of its parameters a gradient. It gives none to a weight
that accumulates in place, or to the output layer in an empty micro-batch. Here a bucket waits for a layer instead.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor


class _Bucket(NamedTuple):
    """Attributes:
    layer: The earliest of the chunk's layers that has a parameter in it. The embedding counts as -1.
    group: Megatron's bucket group.
    """

    chunk: int
    layer: int
    group: Any


def _buckets(number: int, chunk: Any) -> Iterator[_Bucket]:
    model = chunk.module
    layer_of = {one: at for at, layer in enumerate(model.decoder.layers) for one in layer.parameters()}
    layer_of |= dict.fromkeys(model.embedding.parameters() if model.pre_process else (), -1)
    for group in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups):
        yield _Bucket(number, min(layer_of.get(one, len(model.decoder.layers)) for one in group.params), group)


class Overlap:
    """Takes over DDP chunks that were built with `overlap_grad_reduce`. Every method is a collective."""

    def __init__(self, wrapped: Sequence[Any]) -> None:
        self._wrapped, self._options = wrapped, wrapped[0].ddp_config
        self._options.overlap_grad_reduce = False
        buckets = (bucket for number, chunk in enumerate(wrapped) for bucket in _buckets(number, chunk))
        self._buckets = sorted(buckets, key=lambda bucket: bucket[:2])
        self._stale: deque[_Bucket] = deque()  # only the first is on its way
        self.reducing: list[_Bucket] = []

    @contextmanager
    def asynchronous(self) -> Iterator[None]:
        """Within this block Megatron starts a collective without waiting, and leaves gathering the weights to us."""
        self._options.overlap_grad_reduce = self._options.overlap_param_gather = True
        try:
            yield
        finally:
            self._options.overlap_grad_reduce = self._options.overlap_param_gather = False

    @contextmanager
    def passes(self, micro_batches: int, *, last: bool) -> Iterator[None]:
        """Wrap a call's forward and backward passes. With `last`, the optimizer's step must come next."""
        done: Counter[tuple[int, int]] = Counter()

        def after_backward(chunk: int, layer: int, parameter: Tensor) -> None:
            done[chunk, layer] += 1
            if done[chunk, layer] == micro_batches:
                self._reduce_after(chunk, layer)

        with ExitStack() as hooks:
            for number, chunk in enumerate(self._wrapped):
                layers = chunk.module.decoder.layers
                # The last layer also waits for the final norm and the output layer.
                places = [(chunk.module, -1), *zip(layers, [*range(len(layers) - 1), len(layers)], strict=True)]
                for module, at in places:
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._gather_through, (number, at))))
                for at, layer in enumerate(layers if last else ()):
                    for one in [one for one in layer.parameters() if one.requires_grad][:1]:
                        hooks.enter_context(one.register_post_accumulate_grad_hook(partial(after_backward, number, at)))
            for bucket in self._buckets if last else ():
                for one in bucket.group.params:
                    hooks.enter_context(one.register_hook(partial(self._refuse_late_gradient, bucket)))
            yield
        self.finish_gathering()

    def _reduce_after(self, chunk: int, layer: int) -> None:
        with self.asynchronous():
            for bucket in reversed(self._buckets):
                if bucket.chunk == chunk and bucket.layer > layer and bucket not in self.reducing:
                    self.reducing.append(bucket)
                    bucket.group.start_grad_sync()

    def _refuse_late_gradient(self, bucket: _Bucket, gradient: Tensor) -> None:
        if bucket in self.reducing:
            raise RuntimeError("A gradient came after its bucket's reduction began. Set optimizer.overlap=False.")

    def abandon_reductions(self) -> None:
        """Wait until nothing writes to the gradient buffers."""
        with self.asynchronous():
            for bucket in self.reducing:
                if bucket.group.grad_reduce_handle is not None:
                    bucket.group.finish_grad_sync()
        self.reducing.clear()

    def start_gathering(self) -> None:
        self._stale.extend(self._buckets)
        self._start_next_gather()

    def finish_gathering(self) -> None:
        self._gather_through((len(self._wrapped), 0))

    def _gather_through(self, place: tuple[int, int], *unused: Any) -> None:
        while self._stale and self._stale[0][:2] <= place:
            with self.asynchronous():
                self._stale.popleft().group.finish_param_sync(skip_next_bucket_dispatch=True)
            self._start_next_gather()

    def _start_next_gather(self) -> None:
        """One at a time: a GPU with one work queue would hold the layers back behind a second."""
        if self._stale:
            with self.asynchronous():
                self._stale[0].group.start_param_sync()
