"""A delta restores every bit, wherever a loader has put the tensor, and the checksum tells when it has not."""

import pytest
import torch
from torch import nn

from megatron_rl.compat.sglang.delta import encoding
from megatron_rl.compat.sglang.delta.encoding import SUFFIX, Difference, apply_delta, checksum
from megatron_rl.compat.sglang.delta.receiver import Receiver, whole_checksums


def raw(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)


def noise(shape, dtype):
    """Random bytes, which include NaNs with many payloads."""
    return torch.randint(256, (torch.Size(shape).numel() * dtype.itemsize,), dtype=torch.uint8).view(dtype).view(shape)


def encoded(old, new):
    difference = Difference(old, new)
    counts = difference.counts.tolist()
    delta = torch.empty(1 + difference.nbytes(counts), dtype=torch.uint8)[1:]  # a bucket does not align it
    difference.encode(counts, delta)
    return delta


def whole(tensor):
    return int(checksum(tensor, 0, tensor.stride()))


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize("shape", [(), (1,), (255,), (256,), (37, 101), (3, 17, 40)])
@pytest.mark.parametrize("share", [0, 0.03, 1])
def test_a_delta_holds_the_changed_elements_and_restores_every_bit(monkeypatch, dtype, shape, share):
    monkeypatch.setattr(encoding, "_CHUNK_BLOCKS", 2)
    old = noise(shape, dtype)
    new, changed = old.clone(), torch.rand(old.numel()) < share
    raw(new).view(-1, dtype.itemsize)[changed, 0] ^= 1
    delta = encoded(old, new)
    assert len(delta) == -(-old.numel() // 255) + int(changed.sum()) * (1 + dtype.itemsize)
    apply_delta(delta, old)
    assert torch.equal(raw(old), raw(new))


def test_the_sign_of_a_zero_is_a_change_and_a_nan_that_stays_is_none():
    old, new = torch.tensor([0.0, torch.nan, 1.0]).bfloat16(), torch.tensor([-0.0, torch.nan, torch.nan]).bfloat16()
    assert Difference(old, new).counts.tolist() == [2]
    apply_delta(encoded(old, new), old)
    assert torch.equal(raw(old), raw(new))


def test_a_damaged_delta_stays_inside_its_tensor():
    memory = torch.zeros(600, dtype=torch.bfloat16)
    apply_delta(torch.tensor([0, 1, *[255] * 9], dtype=torch.uint8), memory[:300])
    assert memory[:300].any()
    assert not memory[300:].any()


@pytest.mark.slow
@pytest.mark.large
def test_elements_beyond_two_to_the_31_change_and_count():
    old = torch.zeros((2**15 + 1, 2**16), dtype=torch.uint8)
    new = old.clone()
    new[-1, -3], new[0, 5] = 7, 9
    apply_delta(encoded(old, new), old)
    assert torch.equal(old, new)
    wanted = 7 * pow(encoding._BASE, new.numel() - 3, 2**64) + 9 * pow(encoding._BASE, 5, 2**64)
    assert whole(old) % 2**64 == wanted % 2**64


def test_the_checksum_is_its_polynomial_and_the_sum_of_its_parts(monkeypatch):
    monkeypatch.setattr(encoding, "_CHUNK_BLOCKS", 1)
    tensor = noise((3, 20, 14), torch.bfloat16)
    wanted = sum(bits * encoding._BASE**at for at, bits in enumerate(tensor.view(torch.int16).flatten().tolist()))
    parts = [tensor[0].T, tensor[1:, :, ::2], tensor[1:, :, 1::2]]
    in_parts = sum(int(checksum(part.contiguous(), part.storage_offset(), part.stride())) for part in parts)
    assert whole(tensor) % 2**64 == in_parts % 2**64 == wanted % 2**64


class Shard(nn.Module):
    """One of two ranks, with a loader that does each kind of thing to a tensor."""

    def __init__(self, rank):
        super().__init__()
        self.rank, self.kept = rank, None
        for name in ("fused", "columns", "wide", "negated", "both", "derived", "expert", "narrow", "repacked", "late"):
            dtype = {"wide": torch.float32, "narrow": torch.float8_e4m3fn}.get(name, torch.bfloat16)
            setattr(self, name, nn.Parameter(torch.zeros((4, 4), dtype=dtype), requires_grad=False))

    def load_weights(self, weights):
        for name, tensor in weights:
            if name in ("gate", "up"):
                self.fused.data.chunk(2)[name == "up"].copy_(tensor.chunk(2)[self.rank])
            elif name == "columns":
                self.columns[:2] = tensor.narrow(1, 2 * self.rank, 2).T
            elif name == "negated":
                self.negated.copy_(-tensor)
            elif name == "both":
                self.both[:2] = tensor.chunk(2)[self.rank]
                self.both[2:] = tensor.max()
            elif name == "late":
                self.late[:2], self.kept = tensor.chunk(2)[self.rank], tensor
            elif name != "dropped" and (name != "expert" or self.rank == 1):
                getattr(self, name).copy_(tensor)
        self.derived.copy_(self.fused + 1)
        self.repacked.data = self.repacked.data.T.contiguous()


READABLE = {"gate", "up", "columns", "wide", "expert"}
NAMES = sorted(READABLE | {"negated", "both", "narrow", "repacked", "late", "dropped"})


def proven(receivers, tensors):
    found = whole_checksums(receiver.held() for receiver in receivers)
    return {name for name, tensor in tensors.items() if found.get(name) == whole(tensor)}


def watched(tensors):
    models = [Shard(0), Shard(1)]
    receivers = [Receiver(model) for model in models]
    for receiver in receivers:
        receiver.is_watching = True
        receiver(tensors.items())
        receiver.is_watching = False
    return models, receivers


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_only_tensors_that_can_be_read_back_are_proven_and_their_deltas_load_as_the_whole_would(mode):
    old = {name: torch.randn(4, 4).bfloat16() for name in NAMES}
    new = {name: torch.where(torch.rand(4, 4) < 0.3, tensor + 1, tensor) for name, tensor in old.items()}
    update = [(name + SUFFIX, encoded(old[name], new[name])) if name in READABLE else (name, new[name]) for name in new]
    with mode():
        models, receivers = watched(old)
        assert (proven(receivers, old), proven(receivers, new)) == (READABLE, set())
        for model, receiver in zip(models, receivers, strict=True):
            receiver(update)
            (reference := Shard(model.rank)).load_weights(new.items())
            for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
                assert torch.equal(raw(ours), raw(theirs))
        assert proven(receivers, new) == READABLE


@pytest.mark.parametrize(("take", "calls"), [(list, [4, 4, 2]), (iter, [10])])
def test_a_loader_that_holds_all_it_is_given_gets_a_whole_model_in_bounded_parts(monkeypatch, take, calls):
    monkeypatch.setattr("megatron_rl.compat.sglang.delta.receiver._MOST_HELD_BYTES", 2 * 32)
    old = {f"w{at}": torch.randn(4, 4).bfloat16() for at in range(10)}
    new = {name: tensor.triu() for name, tensor in old.items()}
    model, counts = nn.ParameterDict({name: torch.zeros_like(tensor) for name, tensor in old.items()}), []

    def load_weights(weights):
        counts.append(len([model[name].data.copy_(tensor) for name, tensor in take(weights)]))

    model.load_weights = load_weights
    receiver = Receiver(model)
    receiver.is_watching = True
    receiver(old.items())
    receiver.is_watching = False
    receiver([(name + SUFFIX, encoded(old[name], new[name])) for name in new])
    assert counts == calls * 2
    assert all(torch.equal(model[name], tensor) for name, tensor in new.items())
    assert proven([receiver], new) == set(new)


def test_one_wrong_bit_on_one_rank_or_a_replaced_parameter_fails_the_proof():
    tensors = {name: torch.randn(4, 4).bfloat16() for name in NAMES}
    models, receivers = watched(tensors)
    raw(models[1].fused.data)[-1] ^= 1
    models[0].wide.data[0, 0] *= -1  # both ranks hold it
    models[1].expert.data = torch.zeros(2, dtype=torch.bfloat16)
    assert proven(receivers, tensors) == {"gate", "columns"}
