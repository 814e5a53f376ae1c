"""One model on this rank: its Megatron chunks, with weights read straight from a Hugging Face checkpoint."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from megatron_rl.backend.megatron.topology import megatron_scope
from megatron_rl.bridges.checkpoint import HFCheckpoint, read_json
from megatron_rl.bridges.convert import Converter, read_rows
from megatron_rl.bridges.family import Family, Multipliers
from megatron_rl.bridges.mbridge_mapping import HF_EMBEDDING, HF_OUTPUT_LAYER
from megatron_rl.bridges.pieces import Piece, Slot
from megatron_rl.bridges.reader import Stored
from megatron_rl.bridges.rope import rope_frequencies
from megatron_rl.compat.linear import accumulate_in_place
from megatron_rl.compat.megatron import mark_parameter, quiet
from megatron_rl.compat.moe import free_routing_weights
from megatron_rl.config import WorkerConfig
from megatron_rl.device import Device
from megatron_rl.kernels.head import Head
from megatron_rl.kernels.norm_rope import rope_tables
from megatron_rl.kernels.varlen_attention import IndexedSpans
from megatron_rl.model.attention import AttentionInputs
from megatron_rl.model.layers import block_spec
from megatron_rl.model.options import choose_layers, megatron_options
from megatron_rl.model.pieces import find_pieces
from megatron_rl.packing.pack import Pack, build_pack
from megatron_rl.ranks import gather, together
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


def _as_stored(family: Family, checkpoint: HFCheckpoint, dtype: torch.dtype) -> Family:
    """Untie a tied model whose checkpoint has two different matrices, as transformers does. Ranks share the rows."""
    same = True
    with together():
        tensors = Converter(family).open(checkpoint)
        if HF_OUTPUT_LAYER in tensors:
            both = tensors[HF_EMBEDDING], tensors[HF_OUTPUT_LAYER]
            count = -(-family.hf.vocab_size // dist.get_world_size())
            same = both[0].shape == both[1].shape and torch.equal(
                *(read_rows(matrix, dist.get_rank() * count, count).to(dtype) for matrix in both)
            )
    return family if all(gather(same)) else _untied(family)


def _untied(family: Family) -> Family:
    hf = copy.deepcopy(family.hf)
    hf.tie_word_embeddings = False
    return type(family)(hf)


class Model:
    """Building one is a collective. It has no gradient buffers until an optimizer wraps it.

    Args:
        untie: Give a tied output layer its own copy of the embedding, so that an adapter can change them apart.

    Attributes:
        slots: The checkpoint's weights that this rank holds. They do not include a LoRA adapter.
        base_is_tied: Whether transformers ties the checkpoint's embedding and output layer, whatever `untie` says.
    """

    def __init__(
        self, family: Family, checkpoint: HFCheckpoint, config: WorkerConfig, device: Device, untie: bool = False
    ) -> None:
        self.dtype: torch.dtype = getattr(torch, config.model.dtype)
        self.is_critic = config.model.head == "value"
        if family.hf.tie_word_embeddings and not self.is_critic:
            family = _as_stored(family, checkpoint, self.dtype)
        self.base_is_tied: bool = family.hf.tie_word_embeddings
        self._base = family
        if untie and self.base_is_tied:
            family = _untied(family)
        self.family, self.checkpoint, self.config, self.device = family, checkpoint, config, device
        self.layer_options, self.converter = choose_layers(config, device.place.type), Converter(family)
        frequencies, self._rope_factor = rope_frequencies(family)
        self._frequencies = frequencies.to(device.place)
        with quiet(), megatron_scope(device):
            options = megatron_options(config, family, self.layer_options)
            self.megatron_config = self.converter.mapping.megatron_config(self.dtype, options)
            self.megatron_config.layer_passes = device.layer_passes  # Megatron hands each module only its config
            if config.moe.dispatcher == "allgather":
                # Megatron's own check refuses this with packs of varying length. Ours has made sure that the ranks
                # which gather from each other share a micro-batch, and so have equally many tokens.
                self.megatron_config.moe_token_dispatcher_type = "allgather"
            stages = range(config.parallel.vpp) if config.parallel.vpp > 1 else [None]
            self.chunks = [self._build_chunk(stage) for stage in stages]
        self.sequence_parallel: bool = options["sequence_parallel"]
        self.slots = self.find_slots()

    def find_slots(self) -> dict[Piece, list[Slot]]:
        """Find this rank's weights, and tell Megatron how to reduce and count each one's gradient."""
        slots = find_pieces(self.chunks, tied=self.family.hf.tie_word_embeddings)
        for piece, places in slots.items():
            # Under SP, the copies of a layer's weight each see other tokens. The value head sees them all.
            partial = self.sequence_parallel and piece.name.startswith("decoder.")
            for slot in places:
                mark_parameter(slot.owner, dim=piece.dim, expert=piece.expert is not None, partial=partial)
        return slots

    def tensors(self) -> list[Tensor]:
        """Return each parameter and buffer of `slots` once."""
        return list({id(slot.owner): slot.owner for places in self.slots.values() for slot in places}.values())

    def stored(self) -> dict[str, Stored]:
        """Return the checkpoint's tensors, with a tied matrix under both of its names."""
        tensors = Converter(self._base).open(self.checkpoint)
        if self.base_is_tied and HF_EMBEDDING in tensors:
            tensors.setdefault(HF_OUTPUT_LAYER, tensors[HF_EMBEDDING])
        return tensors

    def load(self) -> None:
        """Read this rank's slices of the checkpoint. A collective: a fault on one rank is raised on all."""
        with together():
            names = {name for piece in self.slots for name in self.converter.hf_names(piece)}
        names = set().union(*gather(names))
        with together():
            self.checkpoint.refuse_other_adapter(self.config.lora)
            tensors = self.stored()
            self._untrained = self.converter.untrained(tensors)
            if dist.get_rank() == 0:
                self.converter.check_names(tensors, names)
        with together():
            for piece, places in self.slots.items():
                values = self.converter.read(tensors, piece)
                for slot in places:
                    slot.data.copy_(values)

    @torch.no_grad()
    def copy_from(self, other: "Model") -> None:
        for mine, theirs in zip(self.tensors(), other.tensors(), strict=True):
            mine.copy_(theirs)

    def untrained_tensors(self) -> Iterator[Mapping[str, Tensor]]:
        """Yield, one by one, the checkpoint's tensors that the model does not hold and a saved model must keep."""
        if self._untrained:
            tensors = self.converter.open(self.checkpoint)
            for name in self._untrained:
                stored = tensors[name]
                values = stored.contiguous()  # a view of a file, in which tensors may share their memory
                yield {name: values.to(self.dtype) if stored.reader.is_fp8(stored.name) else values.clone()}

    def hf_config_changes(self) -> dict[str, Any]:
        """How a saved config.json differs from the checkpoint's."""
        family, source = self.family, read_json(self.checkpoint.folder / "config.json")
        changes: dict[str, Any] = {"dtype": self.config.model.dtype, "architectures": [family.architecture]}
        if self.is_critic:
            changes |= {"architectures": [family.critic_architecture], "classifier_dropout": 0}
            changes |= {"id2label": {0: "value"}, "label2id": {"value": 0}}
        if not family.hf.tie_word_embeddings:
            changes["tie_word_embeddings"] = False
        return changes | ({"token_classification_bias": True} if "token_classification_bias" in source else {})

    def pack(self, samples: list[Sample], *, read_all: bool) -> Pack:
        parallel = self.config.parallel
        return build_pack(
            samples,
            share=self.config.packing.share_prefixes,
            cp=parallel.cp,
            cp_rank=mpu.get_context_parallel_rank(),
            multiple=(parallel.tp if self.sequence_parallel else 1) * (_FP8_TOKENS if self.config.model.fp8 else 1),
            read_all=read_all,
            ring=self.layer_options.ring,
        )

    def inputs(self, pack: Pack) -> tuple[Tensor, AttentionInputs]:
        rope = rope_tables(self.on_device(pack.positions), self._frequencies, self._rope_factor, self.dtype)
        spans, key_order = IndexedSpans(pack.spans), self.on_device(pack.key_order)
        inputs = AttentionInputs(kernel=self.device.attention, pack=pack, spans=spans, key_order=key_order, rope=rope)
        inputs.qkv_format = "thd"
        if self.layer_options.ring:  # padding follows each sequence, so causal attention may take it for tokens
            edges, longest = self.on_device(pack.edges), int(pack.edges.diff().max())
            inputs.cu_seqlens_q = inputs.cu_seqlens_kv = inputs.cu_seqlens_q_padded = inputs.cu_seqlens_kv_padded = (
                edges
            )
            inputs.max_seqlen_q = inputs.max_seqlen_kv = longest
        return self.on_device(pack.tokens), inputs

    def head(self) -> Head:
        """Return the output layer. Only the last pipeline stage has one."""
        last = self.chunks[-1]
        tied = last.share_embeddings_and_output_weights
        weight = last.shared_embedding_or_output_weight() if tied else last.output_layer.weight
        return Head(
            weight=weight,
            lora=last.output_layer.lora.for_head() if hasattr(last.output_layer, "lora") else None,
            vocab_size=self.family.hf.vocab_size,
            temperature=self.config.temperature,
            chunk_tokens=max(1, self.config.packing.chunk_logits(self.device.place.type) // len(weight)),
            group=mpu.get_tensor_model_parallel_group(),
            dtype=self.device.head_dtype,
            passes=self.device.head_passes,
        )

    def own(self, values: Tensor) -> Tensor:
        """From an entry for each of the CP rank's tokens, take those that this rank's routers see."""
        return values.chunk(self.config.parallel.tp)[mpu.get_tensor_model_parallel_rank()]

    def on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device.place, non_blocking=True)

    def _build_chunk(self, vp_stage: int | None) -> Chunk:
        hf, tp = self.family.hf, self.config.parallel.tp
        chunk = Chunk(
            self.megatron_config,
            block_spec(self.megatron_config, self.family, self.layer_options, vp_stage),
            vocab_size=-(-hf.vocab_size // tp) * tp,
            max_sequence_length=hf.max_position_embeddings,
            pre_process=mpu.is_pipeline_first_stage(ignore_virtual=False, vp_stage=vp_stage),
            post_process=mpu.is_pipeline_last_stage(ignore_virtual=False, vp_stage=vp_stage),
            share_embeddings_and_output_weights=hf.tie_word_embeddings and not self.is_critic,
            position_embedding_type="none",  # PackedAttention applies RoPE
            vp_stage=vp_stage,
        )
        chunk.multipliers = self.family.multipliers._replace(**{"logits": 1.0} if self.is_critic else {})
        if self.is_critic and chunk.post_process:
            del chunk.output_layer
            chunk.score = torch.nn.utils.skip_init(torch.nn.Linear, hf.hidden_size, 1, dtype=self.dtype)
        accumulate_in_place(chunk.decoder)
        free_routing_weights(chunk)
        return chunk.to(self.device.place)
