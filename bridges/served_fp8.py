"""Which of a checkpoint's matrices SGLang 1.0.1 holds in block FP8, and which it cannot.

SGLang decides for each module of its own, and a module may fuse several matrices. Importing this loads no Megatron.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Literal, NamedTuple

from megatron_rl.errors import InputError

Shapes = Mapping[str, tuple[int, ...]]

_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_FUSED_INTO = {part: fused for fused, parts in _FUSED.items() for part in parts}
# The axis that TP splits. The others are whole on every rank, or are split in a way that their shape does not tell.
_BY_ROWS = ("qkv_proj", "q_proj", "q_b_proj", "kv_b_proj", "gate_up_proj", "up_proj", "in_proj_qkvz")
_BY_COLUMNS = ("o_proj", "down_proj", "out_proj")
_WHOLE = ("fused_qkv_a_proj_with_mqa", "kv_a_proj_with_mqa", "fc1_latent_proj", "fc2_latent_proj")
# The first two end in a row for each head, which fills no block. The indexer's rounding would change the chosen keys.
_BEST_KEPT = ("in_proj", "in_proj_ba", "wq_b", "wk")
_NEVER = ("embed_tokens", "embeddings", "lm_head", "gate", "shared_expert_gate", "weights_proj", "conv1d")
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(\w+)\.weight")
_LAYER = re.compile(r".*?layers\.\d+\.")
_LEAST_REFINED = 32  # SGLang's Triton experts repeat the scales onto smaller blocks, down to this size


class Split(NamedTuple):
    """Among how many of a server's ranks each kind of module is split.

    Attributes:
        head_size: The least of the keys and values that a rank holds.
        refines: Whether the experts' kernel takes shards that end inside a block.
    """

    attention: int = 1
    dense: int = 1
    shared_experts: int = 1
    experts: int = 1
    head_size: int = 1
    refines: bool = False


class Module(NamedTuple):
    """Attributes:
    path: SGLang's name, which it looks for in `modules_to_not_convert`.
    parts: The shapes of the fused matrices, in order. For a layer's experts, that of one down projection.
    """

    path: str
    matrices: list[str]
    parts: list[tuple[int, ...]]

    @property
    def leaf(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def kind(self) -> str:
        """As an entry of `modules_to_not_convert`, this means the module of every layer."""
        return _LAYER.sub("", self.path, count=1)

    @property
    def role(self) -> Literal["attention", "dense", "shared_experts", "experts"]:
        if self.leaf == "experts":
            return "experts"
        if ".shared_expert" in self.path:
            return "shared_experts"
        return "dense" if self.leaf in ("gate_up_proj", "up_proj", "down_proj") else "attention"

    @property
    def is_best_kept(self) -> bool:
        return self.leaf in _BEST_KEPT

    def misfit(self, block: tuple[int, int], split: Split) -> str | None:
        """Say why the module cannot be in blocks. A GPU's kernels take a last block of fewer rows, but not columns."""
        (height, width), ways, columns = block, getattr(split, self.role), self.parts[0][1]
        rows = [part[0] for part in self.parts]
        if self.leaf == "experts":
            is_refined = split.refines and math.gcd(width, columns // ways) >= _LEAST_REFINED
            sizes = [(size, edge) for size in (rows[0], columns if is_refined else columns // ways) for edge in block]
        elif self.leaf in _BY_COLUMNS:
            sizes = [(columns // ways, width)]
        elif self.leaf in _BY_ROWS and (ways > 1 or len(rows) > 1):
            least = split.head_size if self.leaf == "qkv_proj" else 1
            sizes = [(columns, width), *((max(size // ways, least), height) for size in rows)]
        else:  # SGLang joins the scales as it does the matrices, and does not check that their blocks still line up
            sizes = [(columns, width), *((size, height) for size in rows[:-1])]
        faults = (f"{size} is no multiple of {edge}" for size, edge in sizes if size % edge)
        fault = next(faults, None)
        return fault and f"{self.kind} has a side on each rank that does not fill its blocks: {fault}"


def fp8_modules(shapes: Shapes, model_type: str, kept: Collection[str]) -> list[Module]:
    """Return the modules that SGLang quantizes, given the `modules_to_not_convert` in `kept`."""
    entries = {entry.removeprefix("model.").rstrip(".") for entry in kept}
    in_experts = [f"model.{entry}" for entry in entries if "experts" in entry]
    found = [one for one in _modules(shapes, model_type) if not _is_kept(one.path, entries, in_experts)]
    known = (*_BY_ROWS, *_BY_COLUMNS, *_WHOLE, *_BEST_KEPT, "experts")
    if unknown := next((module for module in found if module.leaf not in known), None):
        raise InputError(f"Whether SGLang would hold {unknown.matrices[0]} in FP8 is not known.")
    return found


def splits_shared_experts(modules: Collection[Module], shapes: Shapes) -> bool:
    """Whether just one of the routed and the shared experts is FP8, where SGLang may put both in one tensor."""
    roles = {module.role for module in modules}
    is_fusable = any(".mlp.shared_experts." in name for name in shapes)
    return is_fusable and ("experts" in roles) != ("shared_experts" in roles)


def _modules(shapes: Shapes, model_type: str) -> Iterator[Module]:
    members: dict[str, list[str]] = defaultdict(list)
    for name, shape in shapes.items():
        if expert := _EXPERT.fullmatch(name):
            members[expert[1]].append(name)
            continue
        parent, _, leaf = name.removesuffix(".weight").rpartition(".")
        if len(shape) == 3 and leaf != "conv1d":
            raise InputError(f"SGLang loads no FP8 scales for experts that are stacked in one tensor, as in {name}.")
        if len(shape) == 2 and leaf not in _NEVER and name.endswith(".weight"):
            fused = _FUSED_INTO.get(leaf, leaf)
            # MLA's q_proj, an ungated up_proj and MLA's latents without a query's have nothing to be fused with.
            is_alone = leaf in ("q_proj", "up_proj", "kv_a_proj_with_mqa") and not any(
                f"{parent}.{part}.weight" in shapes for part in _FUSED[fused] if part != leaf
            )
            members[f"{parent}.{leaf if is_alone else fused}"].append(name)
    for path, names in members.items():
        if path.endswith(".experts"):
            ordered = [next(name for name in names if name.endswith((".down_proj.weight", ".w2.weight")))]
        else:
            parts = [f"{path.rpartition('.')[0]}.{part}.weight" for part in _FUSED.get(path.rpartition(".")[2], ())]
            ordered = [name for name in parts if name in shapes] or names
        own_path = path.removeprefix("language_model.") if model_type == "kimi_k25" else path
        yield Module(own_path, names, [shapes[name] for name in ordered])


def _is_kept(path: str, entries: set[str], in_experts: list[str]) -> bool:
    """An entry matches any run of a path's words. One that names an expert keeps all the experts of its layer."""

    def matches(name: str) -> bool:
        words = name.split(".")
        runs = (words[start:stop] for stop in range(len(words) + 1) for start in range(stop))
        return any(".".join(run) in entries for run in runs)

    parent, _, leaf = path.rpartition(".")
    if matches(path):
        return True
    if leaf not in _FUSED:
        return "experts" in path and any(path in entry for entry in in_experts)
    kept = [matches(f"{parent}.{part}") for part in _FUSED[leaf]]
    if any(kept) != all(kept):
        raise InputError(
            f"SGLang fuses {', '.join(_FUSED[leaf])}, but modules_to_not_convert has only some in {parent}."
        )
    return kept[0]
