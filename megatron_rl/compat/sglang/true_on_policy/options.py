"""Which of SGLang's options a server in True On-Policy mode takes. The launcher and the server both check them.

SGLang has hundreds of options and gains more, so this lists those that are known to be safe, and refuses all others.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.kernels.exact.interface import RANK_COUNTS

FIXED_FLAGS = {
    "attention_backend": "torch_native",  # the plugin replaces this one, whose KV pool has a row for each token
    "moe_runner_backend": "triton",  # others rearrange the experts' weights after every load
    "enable_fp32_lm_head": True,  # TP ranks would otherwise gather the logits through a bf16 buffer
    "disable_prefill_cuda_graph": True,  # no GPU has yet proven the kernels under capture
    "disable_decode_cuda_graph": True,
    "disable_flashinfer_autotune": True,  # on Blackwell it would run at the start, and it fails on torch_native
}
FIXED_ENVIRONMENT = {
    "SGLANG_USE_HND_KVCACHE": "0",
    "SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED": "0",  # it interleaves the rows of an expert's gate and up projections
    "SGLANG_ENABLE_FAST_INPUT_LOGPROBS": "1",  # the only way of scoring a prompt whose sum the plugin can replace
    "SGLANG_ENABLE_DETERMINISTIC_INFERENCE": "0",
}
DTYPES = ("bfloat16", "float32")

_MODEL = "model_path revision download_dir load_format trust_remote_code context_length dtype weight_version"
_PLACE = "device base_gpu_id gpu_id_step numa_node tp_size nnodes node_rank nccl_port dist_* disable_custom_all_reduce"
_SERVING = "host port api_key admin_api_key ssl_* served_model_name tokenizer_* detokenizer_* skip_* chat_template"
_SCHEDULE = (
    "max_running_requests max_queued_requests max_total_tokens max_prefill_tokens chunked_prefill_size page_size "
    "schedule_policy schedule_conservativeness disable_overlap_schedule disable_radix_cache radix_eviction_policy "
    "sleep_on_idle random_seed *watchdog_timeout"
)
_MEMORY = "mem_fraction_static enable_memory_saver enable_weights_cpu_backup"
_REPORTS = "log_* decode_log_interval enable_metrics enable_cache_report crash_dump_folder enable_return_routed_experts"
_STREAMS = "stream_interval incremental_streaming_output batch_notify_size"
_IDLE = "grammar_backend lora_backend"  # the first acts only on requests with a grammar, and the second only with LoRA
_FREE = " ".join([_MODEL, _PLACE, _SERVING, _SCHEDULE, _MEMORY, _REPORTS, _STREAMS, _IDLE]).split()


def check_exact_flags(flags: Mapping[str, Any]) -> None:
    """`flags` are those that were given, under names such as `mem_fraction_static`."""
    for name, value in flags.items():
        if name in FIXED_FLAGS and value != FIXED_FLAGS[name]:
            raise InputError(f"True On-Policy mode sets SGLang's flag {name} to {FIXED_FLAGS[name]}. Remove that flag.")
        if name not in FIXED_FLAGS and not any(fnmatchcase(name, pattern) for pattern in _FREE):
            raise InputError(
                f"True On-Policy mode is not proven with SGLang's flag {name}. Remove that flag, or turn the mode off."
            )
    if (ranks := flags.get("tp_size", 1)) not in RANK_COUNTS:
        raise InputError(f"True On-Policy mode needs a server whose tp is one of {RANK_COUNTS}, and not {ranks}.")
