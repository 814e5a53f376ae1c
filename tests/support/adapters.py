"""LoRA adapters as peft makes, saves and trains them."""

import tempfile

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from tests.support import reference


def factors(worker):
    return {name: tensor for bucket in worker.export_weights(adapter_only=True) for name, tensor in bucket.items()}


def saved_by_peft(model, folder=None):
    """Return the factors. The folder also has the base's embeddings, if they are targets."""
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(folder or scratch)
        saved = load_file(f"{folder or scratch}/adapter_model.safetensors")
        return {name: value.clone() for name, value in saved.items() if ".lora_" in name}


def random_adapter(path, folder, options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        lora = LoraConfig(r=3, lora_alpha=2, init_lora_weights=False, **options)
        model = get_peft_model(reference.load(path), lora)
    return model, saved_by_peft(model, folder)


def peft_gradient(model, samples, token_loss=reference.clipped_surrogate):
    losses = [token_loss(reference.distribution(model, sample), sample) for sample in samples]
    reference.reduce(losses, samples, "token_mean").backward()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.grad
    return saved_by_peft(model)
