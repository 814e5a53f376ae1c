"""Samples, and the same samples as verl pads them."""

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from tests.support.models import make_samples
from tests.support.reference import mask_of
from tests.support.routes import with_random_routes


def verl_batch():
    """Past a sample's last trained token, the padded routes are zeros."""
    samples = [sample.replace(old_logprobs=None) for sample in with_random_routes(make_samples())]

    def padded(read, side="right"):
        return pad_sequence([read(sample) for sample in samples], batch_first=True, padding_side=side)

    def whole(read):
        return torch.cat([padded(lambda s: read(s.prompt), "left"), padded(lambda s: read(s.response))], 1)

    batch = {
        "input_ids": whole(torch.clone),
        "attention_mask": whole(torch.ones_like),
        "response_mask": padded(mask_of).long(),
        "advantages": padded(lambda sample: sample.advantages * mask_of(sample)),
        "uid": np.array([f"prompt {sample.group}" for sample in samples], dtype=object),
    }
    batch["routed_experts"] = torch.zeros(*batch["input_ids"].shape, 4, 2, dtype=torch.int32)
    for routes, attended, sample in zip(batch["routed_experts"], batch["attention_mask"], samples, strict=True):
        first, read = int(attended.argmax()), len(sample.prompt) + max([0, *sample.trained.nonzero().flatten()])
        routes[first : first + read] = sample.routed_experts[:read]
    return samples, batch
