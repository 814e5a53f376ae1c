"""Name this rank's weights by their place in the whole model, the same way in every layout and layer spec."""

from collections.abc import Iterator, Sequence
from typing import Any

from megatron.core import parallel_state as mpu

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.pieces import Piece, Slot
from megatron_rl.bridges.rule_table import RuleTable


def find_pieces(chunks: Sequence[Any], family: Family) -> dict[Piece, list[Slot]]:
    """Return every parameter, and each buffer that has a rule. A piece has several slots if several chunks hold it."""
    rules, found = RuleTable(family), dict[Piece, list[Slot]]()
    for chunk in chunks:
        inside = {module: (layer, path) for layer in chunk.decoder.layers for path, module in layer.named_modules()}
        for full_path, module in chunk.named_modules():
            layer, path = inside.get(module, (None, full_path))
            buffers = [(name, tensor) for name, tensor in module.named_buffers(path, recurse=False) if rules.get(name)]
            for name, owner in [*module.named_parameters(path, recurse=False), *buffers]:
                for piece, slot in _pieces(rules, name, layer, Slot(module, owner, None)):
                    found.setdefault(piece, []).append(slot)
    return found


def _pieces(rules: RuleTable, name: str, layer: Any, whole: Slot) -> Iterator[tuple[Piece, Slot]]:
    number = None if layer is None else layer.layer_number - 1
    rule, name, factor, local = rules.of_parameter(name, number)
    # LoRA's B has the weight's rows, and A its columns.
    dim = None if (factor, rule.dim) in (("a", 0), ("b", 1)) else rule.dim
    group = mpu.get_expert_tensor_parallel_group() if rule.per_expert else mpu.get_tensor_model_parallel_group()
    index, count = (0, 1) if dim is None else (group.rank(), group.size())
    experts = layer.mlp.local_expert_indices if rule.per_expert else [None]
    for row, expert in enumerate(experts if local is None else [experts[local]]):
        slot = whole._replace(row=row) if rule.per_expert and local is None else whole
        data = slot.data
        yield Piece(name, expert, dim, index, count, tuple(data.shape), data.dtype, rule, number, factor), slot
