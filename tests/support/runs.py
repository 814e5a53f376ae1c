"""A folder as a user would have it: a tiny chat model, a prompt file and a run config."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from megatron_rl import MegatronWorker, WorkerGroup
from megatron_rl.trainer.async_stream import AsyncStream
from megatron_rl.trainer.config_file import read_config
from megatron_rl.trainer.loop import train
from tests.support.models import VOCAB, save_model
from tests.support.rewards import small_numbers  # noqa: F401  (the stored run's config names it here)

RUN = """\
model: {path: model, dtype: float32}
device: cpu
optimizer: {lr: 1e-2}
data: {path: prompts.jsonl}
rollout: {prompts_per_step: 2, samples_per_prompt: 8, max_new_tokens: 4}
steps: 2
output_dir: out
"""


def save_tokenizer(folder, swap=False):
    words = ["<s>", "</s>", "user", "system", "assistant", "say", *map(str, range(VOCAB - 6))]
    if swap:
        words[6], words[7] = words[7], words[6]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="say"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = (
        "<s> {% for turn in messages %}{{ turn.role }} {{ turn.content }} {% endfor %}"
        "{% if add_generation_prompt %}assistant{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def make_run_folder(folder):
    save_tokenizer(save_model(folder / "model", "llama"))
    (folder / "prompts.jsonl").write_text(
        "".join(json.dumps({"prompt": f"say {n}", "answer": n}) + "\n" for n in range(5))
    )
    (folder / "run.yaml").write_text(RUN)
    return folder


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def train_here(*overrides, into="out"):
    """Run the working directory's run.yaml, and return its metrics."""
    train(read_config(Path("run.yaml"), [f"output_dir={into}", *overrides]), source=Path("run.yaml"))
    return read_metrics(Path(into))


def untimed(lines):
    return [
        {name: value for name, value in line.items() if not name.startswith(("time/", "perf/", "sync/"))}
        for line in lines
    ]


def torchrun(folder, *arguments):
    """Run a script on two ranks. torchrun meets at a file, as its own store would listen on every interface."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder / 'store'}"]
    environment = {**os.environ, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    return subprocess.check_output([*command, *arguments], cwd=folder, env=environment, text=True, timeout=200)


def in_this_process():
    """Have the trainer build a worker of one rank here, and so spare Ray's ten seconds of imports."""

    def build(config):
        return (MegatronWorker if config.parallel.world_size == 1 else WorkerGroup)(config)

    return mock.patch("megatron_rl.trainer.learner.WorkerGroup", build)


def all_drawn_ahead():
    """Have each step wait for every group that has started, so that the next step's groups are stale for certain."""
    take = AsyncStream._try_to_take

    def when_none_runs(stream):
        stream._collect()
        return None if stream._running else take(stream)

    return mock.patch.object(AsyncStream, "_try_to_take", when_none_runs)
