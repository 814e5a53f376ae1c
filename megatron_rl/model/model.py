"""One model on this rank: its Megatron chunks, and the tensors that they take for a micro-batch."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

import torch
from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from megatron_rl.bridges.family import Family, Multipliers
from megatron_rl.bridges.mbridge_mapping import megatron_config
from megatron_rl.bridges.pieces import Piece, Slot
from megatron_rl.compat.linear import accumulate_in_place
from megatron_rl.compat.megatron import mark_parameter, quiet
from megatron_rl.compat.moe import free_routing_weights
from megatron_rl.compat.scope import megatron_scope
from megatron_rl.config import WorkerConfig
from megatron_rl.device import Device
from megatron_rl.kernels.sets import KernelSet
from megatron_rl.kernels.varlen_attention import IndexedSpans
from megatron_rl.model.attention.core import AttentionInputs
from megatron_rl.model.exact import ExactLinear, use_exact_layers
from megatron_rl.model.experts import GroupedLinear
from megatron_rl.model.head import OnOutput, OutputLayer, TrainedRows, ValueHead
from megatron_rl.model.layers import block_spec
from megatron_rl.model.options import choose_layers, megatron_options
from megatron_rl.model.pieces import find_pieces
from megatron_rl.model.rotary import Rotary
from megatron_rl.packing.pack import Pack, build_pack
from megatron_rl.sample import Sample

_FP8_TOKENS = 128  # a multiple of what every FP8 recipe needs on each rank


class Chunk(GPTModel):
    """A GPTModel that stops at the hidden states, so that the output layer can run on trained tokens alone."""

    multipliers: Multipliers

    def forward(self, tokens: Tensor, attention: AttentionInputs) -> Tensor:
        embedded = None
        if self.pre_process:
            embedded = _scaled(self.embedding(input_ids=tokens[None], position_ids=None), self.multipliers.embedding)
            if torch.is_grad_enabled():  # a recomputed layer runs backward only if its input needs a gradient
                embedded.requires_grad_()
        hidden = self.decoder(hidden_states=embedded, attention_mask=None, packed_seq_params=attention)
        return _scaled(hidden, self.multipliers.logits) if self.post_process else hidden


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


class Model:
    """Building one is a collective. Its weights have no values yet.

    Attributes:
        slots: The checkpoint's weights that this rank holds. They do not include a LoRA adapter.
        output_rows: The ids of this rank's rows of the output layer. None unless it is on the last pipeline stage.
    """

    def __init__(self, family: Family, config: WorkerConfig, device: Device, kernels: KernelSet) -> None:
        self.family, self.config, self.device, self.kernels = family, config, device, kernels
        self.dtype: torch.dtype = getattr(torch, config.model.dtype)
        self.is_critic = config.model.head == "value"
        self.layer_options = choose_layers(config, device.place.type)
        self.shares_prefixes = kernels.shares_prefixes and family.shares_prefixes
        self._shard_rows = rows = -(-family.hf.vocab_size // config.parallel.tp)
        first = rows * mpu.get_tensor_model_parallel_rank()
        self.output_rows = range(first, first + rows) if mpu.is_pipeline_last_stage(ignore_virtual=True) else None
        self._rotary = Rotary(family, kernels, device.place, self.dtype)
        with quiet(), self.scope():
            options = megatron_options(config, family, self.layer_options)
            self.megatron_config = megatron_config(family, self.dtype, options)
            # Megatron hands each module only its config.
            vars(self.megatron_config).update(kernels=kernels, hf=family.hf, mlp_spec=family.mlp_spec)
            if config.moe.dispatcher == "allgather":
                # Megatron's own check refuses this with packs of varying length. Ours has made sure that the ranks
                # which gather from each other share a micro-batch, and so have equally many tokens.
                self.megatron_config.moe_token_dispatcher_type = "allgather"
            stages = range(config.parallel.vpp) if config.parallel.vpp > 1 else [None]
            self.chunks = [self._build_chunk(stage) for stage in stages]
        self.sequence_parallel: bool = options["sequence_parallel"]
        self.slots = self.find_slots()

    def scope(self) -> AbstractContextManager[None]:
        """Every call into Megatron runs inside this."""
        return megatron_scope(self.device, self.kernels)

    def find_slots(self) -> dict[Piece, list[Slot]]:
        """Find this rank's weights, and tell Megatron how to reduce and count each one's gradient."""
        slots = find_pieces(self.chunks, self.family)
        for piece, places in slots.items():
            # Under SP, the copies of a layer's weight each see other tokens. The value head sees them all.
            partial = self.sequence_parallel and piece.rule.place in ("layer", "final_norm")
            for slot in places:
                mark_parameter(slot.owner, dim=piece.dim, expert=piece.expert is not None, partial=partial)
        return slots

    def accumulate_into(self, buffers: Mapping[Tensor, Tensor]) -> None:
        """Have the large products add their weights' gradients straight to these fp32 sums, by parameter."""
        for chunk in self.chunks:
            accumulate_in_place(chunk, buffers)
            for module in chunk.modules():
                if isinstance(module, ExactLinear | GroupedLinear | OutputLayer):
                    module.gradient_buffers = buffers

    def pack(self, samples: list[Sample], *, read_all: bool) -> Pack:
        parallel = self.config.parallel
        return build_pack(
            samples,
            share=self.config.packing.share_prefixes and self.shares_prefixes,
            cp=parallel.cp,
            cp_rank=mpu.get_context_parallel_rank(),
            multiple=(parallel.tp if self.sequence_parallel else 1) * (_FP8_TOKENS if self.config.model.fp8 else 1),
            read_all=read_all,
            ring=self.layer_options.ring,
        )

    def inputs(self, pack: Pack) -> tuple[Tensor, AttentionInputs]:
        ropes = self._rotary.tables(self.device.take(pack.positions))
        spans, key_order = IndexedSpans(pack.spans), self.device.take(pack.key_order)
        inputs = AttentionInputs(pack=pack, spans=spans, key_order=key_order, ropes=ropes, device=self.device)
        inputs.qkv_format = "thd"
        if self.layer_options.ring:  # padding follows each sequence, so causal attention may take it for tokens
            edges, longest = self.device.take(pack.edges), int(pack.edges.diff().max())
            inputs.cu_seqlens_q = inputs.cu_seqlens_kv = inputs.cu_seqlens_q_padded = inputs.cu_seqlens_kv_padded = (
                edges
            )
            inputs.max_seqlen_q = inputs.max_seqlen_kv = longest
        return self.device.take(pack.tokens), inputs

    def run_head(self, members: list[int], pack: Pack, hidden: Tensor, on_output: OnOutput) -> Tensor:
        """Call the head on the last stage's hidden states, and return the scalar to go backward from."""
        last, group = self.chunks[-1], mpu.get_tensor_model_parallel_group()
        # Each shard of a vocabulary gives a part of the gradient, to be added up. Each copy of a value head gives all.
        add_up = not self.is_critic
        if self.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, add_up, group)
        hidden = hidden.squeeze(1)[self.device.take(pack.sources)]
        if add_up and not self.sequence_parallel:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group)
        rows = TrainedRows(members, pack, hidden, self.device, mpu.get_context_parallel_group())
        if self.is_critic:
            return last.score(rows, on_output)
        tied = last.shared_embedding_or_output_weight() if last.share_embeddings_and_output_weights else None
        return last.output_layer(rows, on_output, tied)

    def own(self, values: Tensor) -> Tensor:
        """From an entry for each of the CP rank's tokens, take those that this rank's routers see."""
        return values.chunk(self.config.parallel.tp)[mpu.get_tensor_model_parallel_rank()]

    def _multipliers(self) -> Multipliers:
        given = self.family.multipliers
        if given.rounds_embedding:
            given = given._replace(embedding=torch.tensor(given.embedding, device="cpu").to(self.dtype).item())
        return given._replace(logits=1.0) if self.is_critic else given

    def _build_chunk(self, vp_stage: int | None) -> Chunk:
        hf = self.family.hf
        chunk = Chunk(
            self.megatron_config,
            block_spec(self.megatron_config, self.family, self.layer_options, vp_stage),
            vocab_size=self._shard_rows * self.config.parallel.tp,
            max_sequence_length=hf.max_position_embeddings,
            pre_process=mpu.is_pipeline_first_stage(ignore_virtual=False, vp_stage=vp_stage),
            post_process=mpu.is_pipeline_last_stage(ignore_virtual=False, vp_stage=vp_stage),
            share_embeddings_and_output_weights=hf.tie_word_embeddings and not self.is_critic,
            position_embedding_type="none",  # PackedAttention applies RoPE
            vp_stage=vp_stage,
        )
        chunk.multipliers = self._multipliers()
        if self.is_critic and chunk.post_process:
            del chunk.output_layer
            chunk.score = ValueHead(hf.hidden_size, self.dtype)
        elif chunk.post_process:
            chunk.output_layer = OutputLayer(
                chunk.output_layer.weight,
                vocab_size=hf.vocab_size,
                temperature=self.config.temperature,
                chunk_tokens=max(1, self.config.packing.chunk_logits(self.device.place.type) // self._shard_rows),
                group=mpu.get_tensor_model_parallel_group(),
                cap=self.family.logit_cap or 0.0,
                kernels=self.kernels,
            )
        if self.kernels.exact:
            use_exact_layers(chunk.decoder)
        free_routing_weights(chunk)
        return chunk.to(self.device.place)
