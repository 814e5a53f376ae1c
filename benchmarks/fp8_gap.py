"""How far an FP8 sampler's log-probs are from the trainer's, and how far those of wrongly updated weights are.

The sampler is transformers' model with the update's own FP8 weights, dequantized, and activations that are rounded to
FP8 in groups of 128. Each gap is a share of the log-probs' deviation, as the limits are.
"""

import copy
import random
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.sampler_gap import MODEL, QUESTIONS
from megatron_rl.rollout import RolloutEngine
from megatron_rl.weights.bucket import Bucket, Layout
from megatron_rl.weights.fp8 import FP8Weights

PROBES = 16
Fault = Callable[[int, Tensor], Tensor]  # from a layer and a matrix's scales to those that the server has
FAULTS: dict[str, Fault] = {
    "the right weights": lambda layer, scales: scales,
    "no scales": lambda layer, scales: torch.ones_like(scales),
    "the scales in the wrong blocks": lambda layer, scales: scales.flip(0, 1),
    "no scales in one layer": lambda layer, scales: torch.ones_like(scales) if layer == 7 else scales,
}


def quantized(weight: Tensor) -> tuple[Tensor, ...]:
    def new(layout: Layout) -> Bucket:
        return Bucket(layout, torch.empty(layout.nbytes, dtype=torch.uint8))

    given = Bucket(Layout({"w": (weight.shape, weight.dtype)}), weight.flatten().view(torch.uint8))
    result = FP8Weights(names=frozenset("w"))(given, new)
    tensors = result.layout.views(result.buffer)
    return tensors["w"], tensors["w_scale_inv"]


def round_input(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    width = inputs[0].shape[-1]
    groups = F.pad(inputs[0].float(), (0, -width % 128)).unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)[..., :width].to(inputs[0].dtype)


def sampler_of(trainer: nn.Module, fault: Fault) -> nn.Module:
    sampler = copy.deepcopy(trainer)
    for number, layer in enumerate(sampler.model.layers):
        for module in (module for module in layer.modules() if isinstance(module, nn.Linear)):
            values, scales = quantized(module.weight.data)
            factors = fault(number, scales).repeat_interleave(128, 0).repeat_interleave(128, 1)
            module.weight.copy_(values.float() * factors[: len(values), : values.shape[1]])
            module.register_forward_pre_hook(round_input)
    return sampler


def logprobs(model: nn.Module, tokens: Tensor, temperature: float = 1.0) -> Tensor:
    logits = model(tokens).logits[:, :-1].float() / temperature
    return logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]


def rollout_share(trainer: nn.Module, sampler: nn.Module, prompts: list[list[int]], temperature: float) -> float:
    sampled, scored = [], []
    options = {"do_sample": True, "top_k": 0, "top_p": 1.0, "max_new_tokens": 24, "num_return_sequences": 4}
    for prompt in prompts:
        rows = sampler.generate(torch.tensor([prompt]), temperature=temperature, eos_token_id=None, **options)
        sampled.append(logprobs(sampler, rows, temperature)[:, len(prompt) - 1 :].flatten())
        scored.append(logprobs(trainer, rows, temperature)[:, len(prompt) - 1 :].flatten())
    theirs = torch.cat(sampled)
    return float((theirs - torch.cat(scored)).abs().mean()) / max(float(theirs.std()), 0.25)


@torch.no_grad()
def main(path: str = MODEL) -> None:
    torch.manual_seed(0)
    trainer = AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    tokenizer = AutoTokenizer.from_pretrained(path)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    probes = torch.tensor(
        [random.Random(seed).choices(range(trainer.config.vocab_size), k=32) for seed in range(PROBES)]
    )
    wanted = logprobs(trainer, probes)
    print(f"The limit is {RolloutEngine.gap_share('bfloat16', 'fp8')}.")
    for name, fault in FAULTS.items():
        sampler = sampler_of(trainer, fault)
        shares = (logprobs(sampler, probes) - wanted).abs().mean(1) / wanted.std(1, correction=0)
        print(f"{name}: {PROBES} probes from {shares.min():.3f} to {shares.max():.3f}", flush=True)
        for temperature in (1.0, 0.6, 0.1) if name == "the right weights" else (1.0,):
            share = rollout_share(trainer, sampler, prompts, temperature)
            print(f"{name}: a rollout at temperature {temperature}: {share:.3f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
