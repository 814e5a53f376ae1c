"""Megatron-Core as other RL systems drive it: packed sequences, no shared prefixes, and logits for every token.

The model, layer spec, norms, RoPE, experts, cross entropy, schedule, DDP and distributed optimizer are Megatron's own,
in the forms that it has without Transformer Engine and Apex. It is lent what it cannot run without:

- Attention, as one causal call of torch's SDPA per sequence. Its own refuses packed sequences.
- The process groups, the translation of the config and the reading of the weights, none of which is timed.
- On a CPU, the layer that answers its calls to CUDA and runs its compiled functions eagerly.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.systems.base import BETAS, CLIP, LEARNING_RATE, Setup, System, surrogate
from megatron_rl.compat.megatron import optimizer_shards, quiet, without_known_warnings

# isort: split
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import set_defaults_if_not_set_tensor_model_parallel_attributes
from megatron.core.transformer.module import Float16Module

from benchmarks.systems.moments import named_moments
from megatron_rl.backend.megatron.topology import joined
from megatron_rl.bridges.checkpoint import HFCheckpoint
from megatron_rl.bridges.convert import Converter
from megatron_rl.bridges.mbridge_mapping import megatron_config
from megatron_rl.bridges.registry import read_family
from megatron_rl.compat.cpu import megatron_on_cpu
from megatron_rl.config import ParallelConfig
from megatron_rl.device import select_device
from megatron_rl.kernels.sets import choose_kernels
from megatron_rl.model.pieces import find_pieces

_OPTIONS = {
    "perform_initialization": False,
    "calculate_per_token_loss": True,
    "finalize_model_grads_func": finalize_model_grads,
    "attention_dropout": 0.0,
    "hidden_dropout": 0.0,
    "moe_router_load_balancing_type": "none",
    "moe_aux_loss_coeff": 0.0,
    "moe_router_dtype": "fp32",
    # These need Transformer Engine or Apex.
    "moe_grouped_gemm": False,
    "persist_layer_norm": False,
    "masked_softmax_fusion": False,
    # There is neither a bias nor dropout to fuse.
    "bias_dropout_fusion": False,
}


class _Attention(torch.nn.Module):
    def __init__(self, **unused: Any) -> None:
        super().__init__()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, packed_seq_params: Any, **_: Any
    ) -> Tensor:
        outputs = []
        for sequence in zip(*(tensor.split(packed_seq_params.lengths) for tensor in (query, key, value)), strict=True):
            q, k, v = (tensor.transpose(0, 1)[None] for tensor in sequence)
            output = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            outputs.append(output.squeeze(0).transpose(0, 1))
        return torch.cat(outputs).flatten(1)


class StockMegatron(System):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._device, dtype = select_device(setup.device, CUDA_DEVICE_MAX_CONNECTIONS="1"), getattr(torch, setup.dtype)
        self._groups = joined(ParallelConfig(), self._device, choose_kernels(self._device.place))
        self._groups.__enter__()
        with quiet(), self._scope():
            self._model = self._load(dtype)
            config = self._model.config
            ddp = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
            module = Float16Module(config, self._model) if config.bf16 else self._model
            self._wrapped = DistributedDataParallel(config, ddp, module)
            options = OptimizerConfig(
                lr=LEARNING_RATE,
                adam_beta1=BETAS[0],
                adam_beta2=BETAS[1],
                weight_decay=0.0,
                clip_grad=CLIP,
                bf16=config.bf16,
                params_dtype=dtype,
                use_distributed_optimizer=True,
            )
            self._optimizer = get_megatron_optimizer(options, [self._wrapped])

    def step(self, samples: list[dict]) -> float:
        packs = _first_fit(samples, self.setup.max_tokens or 8192)
        with without_known_warnings(), self._scope():
            self._wrapped.zero_grad_buffer()
            self._optimizer.zero_grad()
            get_forward_backward_func()(
                forward_step_func=self._forward,
                data_iterator=iter(packs),
                model=[self._wrapped],
                num_microbatches=len(packs),
                seq_length=1,
                micro_batch_size=1,
                forward_only=False,
            )
            return float(self._optimizer.step()[1])

    def close(self) -> None:
        self._groups.__exit__(None, None, None)

    def first_moments(self) -> dict[str, Tensor]:
        return named_moments(self.setup.model, [self._model], optimizer_shards(self._optimizer))

    def _scope(self) -> AbstractContextManager[Any]:
        return megatron_on_cpu() if self.setup.device == "cpu" else nullcontext()

    def _load(self, dtype: torch.dtype) -> GPTModel:
        family = read_family(self.setup.model, "lm")
        hf, converter = family.hf, Converter(family)
        # The fused SwiGLU is a compiled function, which gains nothing where it runs eagerly.
        options = _OPTIONS | {"bias_activation_fusion": self.setup.device == "cuda"}
        config = megatron_config(family, dtype, options)
        spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm")
        for layer in spec.layer_specs:
            layer.submodules.self_attention.submodules.core_attention = _Attention
        model = GPTModel(
            config,
            spec,
            hf.vocab_size,
            hf.max_position_embeddings,
            share_embeddings_and_output_weights=hf.tie_word_embeddings,
            position_embedding_type="rope",
            rotary_base=hf.rope_parameters["rope_theta"],
        ).to(self._device.place)
        reader = HFCheckpoint(self.setup.model).open()
        for piece, (slot, *_) in find_pieces([model], family).items():
            slot.data.copy_(converter.read(reader, piece))
            set_defaults_if_not_set_tensor_model_parallel_attributes(slot.owner)
        return model

    def _forward(self, packs: Iterator[list[dict]], model: torch.nn.Module) -> tuple[Tensor, Any]:
        samples, place = next(packs), self._device.place
        tokens = torch.tensor([token for one in samples for token in one["prompt"] + one["response"]], device=place)
        edges = [0, *accumulate(map(_length, samples))]
        lengths, advantages = [stop - start for start, stop in pairwise(edges)], torch.zeros(len(tokens))
        for sample, stop in zip(samples, edges[1:], strict=True):
            advantages[stop - 1 - len(sample["response"]) : stop - 1] = sample["advantages"]
        advantages, bounds = advantages.to(place), torch.tensor(edges, dtype=torch.int32, device=place)
        packed = PackedSeqParams("thd", bounds, bounds, max_seqlen_q=max(lengths), max_seqlen_kv=max(lengths))
        packed.lengths = lengths
        trained = torch.tensor(sum(len(sample["response"]) for sample in samples), dtype=torch.int, device=place)
        # Given labels, the model returns each token's vocabulary-parallel cross entropy.
        entropies = model(tokens[None], None, None, labels=tokens.roll(-1)[None], packed_seq_params=packed)
        return entropies, lambda output: (surrogate(-output[0], advantages), trained, {})


def _length(sample: dict) -> int:
    return len(sample["prompt"]) + len(sample["response"])


def _first_fit(samples: list[dict], max_tokens: int) -> list[list[dict]]:
    """Pack the longest first. A sample above the limit goes alone."""
    packs: list[list[dict]] = []
    for sample in sorted(samples, key=_length, reverse=True):
        if roomy := [pack for pack in packs if sum(map(_length, [*pack, sample])) <= max_tokens]:
            roomy[0].append(sample)
        else:
            packs.append([sample])
    return packs
