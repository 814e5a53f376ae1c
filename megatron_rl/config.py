"""The worker's options. Every section is frozen, and refuses a key that it does not know."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from megatron_rl.errors import suggest
from megatron_rl.lora_config import lora_arguments

_MAX_RANKS = 2**17
_Ranks = Annotated[int, Field(gt=0, le=_MAX_RANKS)]


class Section(BaseModel):
    """A key that a dict leaves out keeps the value that it has in the field's default."""

    # An error must not quote the input, which may hold a password.
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, hide_input_in_errors=True
    )

    @model_validator(mode="before")
    @classmethod
    def _complete_known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if unknown := [str(key) for key in given if key not in cls.model_fields]:
            raise ValueError(" ".join(f"Unknown key {key!r}. {suggest(key, cls.model_fields)}" for key in unknown[:5]))
        return {key: _over_default(value, cls.model_fields[key].default) for key, value in given.items()}

    @field_validator("*", mode="wrap")
    @classmethod
    def _check_numbers(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        return checked_number(given, validate(given))


def _over_default(given: Any, default: Any) -> Any:
    if not (isinstance(given, dict) and isinstance(default, Section)):
        return given
    defaults = {key: value for key, value in default if key in default.model_fields_set}
    return defaults | {key: _over_default(value, defaults.get(key)) for key, value in given.items()}


def checked_number(given: Any, value: Any) -> Any:
    """Return the `value` that pydantic made of `given`, unless it is a boolean made a number, or has over 64 bits."""
    if isinstance(given, list | tuple) and isinstance(value, list | tuple):
        for pair in zip(given, value, strict=False):
            checked_number(*pair)
    elif isinstance(given, bool) and type(value) in (int, float):
        raise ValueError(f"Input should be a number, not {str(given).lower()}")
    elif isinstance(value, int) and value.bit_length() > 64:
        raise ValueError("Input should be a number of at most 64 bits")
    return value


class ModelConfig(Section):
    path: str = Field(min_length=1)
    """The [model](models.md): a hub name, or a folder with `config.json` and the [weights](models.md#weight-files)."""
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """The type of weights and activations. Gradients, master weights, log-probs and MoE router scores are fp32."""
    head: Literal["lm", "value"] = "lm"
    """`value` makes the model a [critic](worker.md#critics). In a run, use the `critic` section instead."""
    recompute: Literal["none", "full"] = "none"
    """`full` keeps only each layer's input, and runs the layer again in the backward pass."""
    layers: Literal["auto", "local", "transformer_engine"] = "auto"
    """`auto` uses [Transformer Engine's layers](worker.md#transformer-engine) only if `model.fp8` is set."""
    fp8: Literal["blockwise", "tensorwise"] | None = None
    """The scaling recipe for FP8 matrix products in Transformer Engine. The weights stay in bf16."""

    @field_validator("path", mode="before")
    @classmethod
    def _expand_path(cls, path: Any) -> Any:
        return os.path.expanduser(path) if isinstance(path, str | Path) else path

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.fp8 and self.dtype != "bfloat16":
            raise ValueError(f"fp8={self.fp8!r} needs dtype='bfloat16'.")
        return self


class ParallelConfig(Section):
    tp: _Ranks = 1
    """Tensor parallel size. It must divide the attention heads, and either divide the key-value heads or be a multiple
    of them. Any vocabulary size works."""
    pp: _Ranks = 1
    """Pipeline stages. If `pp * vpp` does not divide the layers, the stages at the ends get fewer layers."""
    vpp: _Ranks = 1
    """Interleaved model chunks on each pipeline stage (virtual pipeline parallelism). It needs `pp` above 1."""
    cp: _Ranks = 1
    """Context parallel size."""
    dp: _Ranks = 1
    """Data parallel size."""
    ep: _Ranks = 1
    """Expert parallel size. It adds no ranks, so `ep * etp` must divide `tp * cp * dp`."""
    etp: _Ranks = 1
    """Tensor parallel size inside each expert."""
    sequence_parallel: bool = True
    """With `tp` above 1, also split the tokens among the TP ranks between linear layers. A MoE needs this."""
    timeout_minutes: int = Field(default=30, gt=0, le=14 * 24 * 60)
    """How long a rank waits for the other ranks in one collective."""

    @property
    def world_size(self) -> int:
        return self.tp * self.pp * self.cp * self.dp

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.world_size > _MAX_RANKS:
            raise ValueError(f"tp x pp x cp x dp is {self.world_size:,} ranks, over the limit of {_MAX_RANKS:,}.")
        return self


class OptimizerConfig(Section):
    name: Literal["adamw", "sgd"] = "adamw"
    """The algorithm. Its state is sharded over DP and CP."""
    lr: NonNegativeFloat = 1e-6
    """The peak learning rate."""
    clip_grad: NonNegativeFloat = 1.0
    """The largest global gradient norm. 0 turns clipping off."""
    weight_decay: NonNegativeFloat = 0.0
    """The weight decay of matrices. Norm weights and biases do not decay."""
    betas: tuple[float, float] = (0.9, 0.999)
    """AdamW's two betas, each at least 0 and below 1."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    momentum: float = Field(default=0.0, ge=0, lt=1)
    """SGD's momentum."""
    warmup_steps: NonNegativeInt = 0
    """Warm-up step `k`, counted from 1, runs at `lr * k / warmup_steps`. The schedule ignores skipped steps."""
    decay: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after warm-up. A rate that falls needs `decay_steps`."""
    decay_steps: PositiveInt | None = None
    """Optimizer steps after warm-up until the learning rate reaches `min_lr`."""
    min_lr: NonNegativeFloat = 0.0
    """The learning rate at the end of the decay."""
    offload: bool = False
    """Keep the master weights and moments [in host memory](worker.md#optimizer-offload), and update them there."""
    overlap: bool = False
    """[Reduce gradients and gather weights](worker.md#overlapped-collectives) while the layers run."""
    bucket_size: PositiveInt | None = None
    """With `overlap`, the parameters in one collective. `null` is Megatron's choice, of 40 million or more."""

    @property
    def moments(self) -> list[str]:
        """torch's names for the values that the optimizer keeps for each weight."""
        return ["exp_avg", "exp_avg_sq"] if self.name == "adamw" else ["momentum_buffer"] if self.momentum else []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"betas={self.betas} must lie in [0, 1).")
        for option in ("betas", "eps") if self.name == "sgd" else ("momentum",):
            if getattr(self, option) != OptimizerConfig.model_fields[option].default:
                raise ValueError(f"{option} has no effect on name={self.name!r}. Remove it.")
        if self.decay == "constant" and (self.decay_steps or self.min_lr):
            raise ValueError("decay_steps and min_lr have no effect unless decay is 'linear' or 'cosine'.")
        if self.decay != "constant" and self.decay_steps is None:
            raise ValueError(f"decay={self.decay!r} needs decay_steps.")
        if self.bucket_size and not self.overlap:
            raise ValueError("bucket_size has no effect without overlap=True.")
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr={self.min_lr} is above lr={self.lr}.")
        return self


class PackingConfig(Section):
    max_tokens: int = Field(default=8192, gt=0, le=2**30)
    """The most tokens in a micro-batch on one CP rank, which bounds the activation memory. A prompt with its response
    must fit in `max_tokens * cp`."""
    share_prefixes: bool = True
    """Compute [a prefix that samples share](worker.md#shared-prefixes) once, such as a group's prompt."""
    head_chunk_logits: PositiveInt | None = None
    """How many logits a rank holds at a time, which bounds their memory. `null` is 2^28 on a GPU, 2^25 on a CPU."""

    def chunk_logits(self, device: str) -> int:
        """A GPU gets larger chunks by default, since each one reads and writes the head's whole gradient."""
        return self.head_chunk_logits or (1 << 25 if device == "cpu" else 1 << 28)


class MoEConfig(Section):
    aux_loss_coef: NonNegativeFloat = 0.0
    """The coefficient of DeepSeek-V3's sequence-wise [balance loss](worker.md#the-balance-loss)."""
    dispatcher: Literal["alltoall", "allgather", "deepep"] = "alltoall"
    """How tokens reach the experts on other ranks. `allgather` needs `ep * etp` to divide `tp * cp`. `deepep` needs
    CUDA, DeepEP and `ep` above 1, and has not been run."""
    experts: Literal["grouped", "sequential"] = "grouped"
    """`grouped` is one grouped GEMM per projection. `sequential` is Megatron's loop over experts, with no LoRA."""


class WorkerConfig(Section):
    """Everything a worker needs. Each section may be given as a dict."""

    model: ModelConfig
    backend: Literal["megatron", "fsdp"] = "megatron"
    """`fsdp` trains [any transformers model](fsdp.md), with its weights sharded over the `parallel.dp` ranks."""
    parallel: ParallelConfig = ParallelConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    packing: PackingConfig = PackingConfig()
    moe: MoEConfig = MoEConfig()
    lora: dict[str, Any] | str | None = None
    """Train only a [LoRA](worker.md#lora) adapter. Give a `peft.LoraConfig`, a dict of its arguments, or the folder or
    hub name of a saved adapter. The rank `r` is at most 65,536."""
    temperature: PositiveFloat = 1.0
    """The temperature of every log-prob and entropy. `update_weights` makes it the rollout engine's default."""
    true_on_policy: bool = False
    """Run [the same forward kernels as the rollout engine](true-on-policy.md), so that the log-probs are equal."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is `cuda` if the machine or the Ray cluster has a GPU, and otherwise `cpu`."""

    @field_validator("lora", mode="before")
    @classmethod
    def _plain_lora(cls, lora: Any) -> Any:
        if lora is None or isinstance(lora, str | Path):
            return lora and os.path.expanduser(lora)
        return lora_arguments(lora)

    @model_validator(mode="after")
    def _check_sections_agree(self) -> Self:
        parallel, moe = self.parallel, self.moe
        if self.backend == "fsdp" and (options := self._megatron_options()):
            raise ValueError(f"backend='fsdp' does not support {', '.join(options)}. Use backend='megatron' for that.")
        if self.lora is not None and (self.model.head != "lm" or moe.experts != "grouped"):
            raise ValueError("lora needs model.head='lm' and moe.experts='grouped'.")
        if moe.dispatcher == "allgather" and parallel.tp * parallel.cp % (parallel.ep * parallel.etp):
            raise ValueError(
                "moe.dispatcher='allgather' needs ep x etp to divide tp x cp: the ranks that gather from each other "
                "must share a micro-batch, to have equally many tokens. Use 'alltoall'."
            )
        if moe.dispatcher == "deepep" and parallel.ep * parallel.etp == 1:
            raise ValueError("moe.dispatcher='deepep' needs parallel.ep > 1.")
        return self

    @property
    def needs_exact_kernels(self) -> bool:
        """No rollout engine computes a critic's values, so a critic keeps the ordinary kernels."""
        return self.true_on_policy and self.model.head == "lm"

    def _megatron_options(self) -> list[str]:
        """Return the options that are set and that only the Megatron backend has."""
        axes = self.parallel.model_dump(include={"tp", "pp", "vpp", "cp", "ep", "etp"})
        options = {f"parallel.{axis}={size}": size > 1 for axis, size in axes.items()} | {
            f"model.fp8={self.model.fp8!r}": self.model.fp8 is not None,
            "model.layers='transformer_engine'": self.model.layers == "transformer_engine",
            "optimizer.overlap=True": self.optimizer.overlap,
            **{f"moe.{name}={value!r}": value != MoEConfig.model_fields[name].default for name, value in self.moe},
        }
        return [option for option, is_set in options.items() if is_set]
