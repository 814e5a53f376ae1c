"""The launchers' configs, at their real sizes: each passes `plan`, and its ranks hold every weight exactly once."""

import re
import shlex
import subprocess
import sys
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from typer.testing import CliRunner

import megatron_rl.model  # noqa: F401  (its import of Megatron is the quiet one)
from megatron_rl.backend.megatron.topology import joined, mpu
from megatron_rl.bridges.convert import Converter
from megatron_rl.bridges.places import meta_model
from megatron_rl.bridges.registry import read_family
from megatron_rl.cli import app
from megatron_rl.compat import cpu
from megatron_rl.device import select_device
from megatron_rl.kernels.sets import CPU_KERNELS
from megatron_rl.model.model import Model
from megatron_rl.plan.job import Hardware, Job
from megatron_rl.plan.parameters import Parameters
from megatron_rl.trainer.config_file import read_config
from tests.support.large_models import save_architectures

JOBS = sorted((Path(__file__).parents[2] / "examples" / "launchers").glob("*.yaml"))
each_job = pytest.mark.parametrize("job", JOBS, ids=lambda job: job.stem)


@each_job
def test_each_job_fits_the_gpus_in_its_name_and_recomputes_only_if_it_must(job, tmp_path, monkeypatch):
    monkeypatch.chdir(save_architectures(tmp_path))
    (tmp_path / "megatron-rl").write_text('#!/bin/sh\necho "$@" > arguments\n')
    (tmp_path / "megatron-rl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{Path(sys.executable).parent}", prepend=":")
    gpus = int(re.search(r"(\d+)gpu", job.stem)[1])
    hosts = ",".join(f"node{number}" for number in range(gpus // 8))
    subprocess.run([job.with_suffix(".sh"), "--dry-run", "--hosts", hosts], check=True, timeout=60)
    arguments = shlex.split((tmp_path / "arguments").read_text())
    result = CliRunner().invoke(app, [*arguments, "--host-gib", "2000"])  # a node of 2 TB
    assert result.exit_code == 0, result.output
    assert f"takes {gpus} GPUs" in result.output
    assert "fits in 80 GiB a GPU" in result.output
    assert "Saves run in the background" in result.output
    assert int(re.search(r"a step needs up to (\d+) wave", result.output)[1]) <= 2  # only launched samplers have waves
    planned = Job.read(read_config(job, ["model.recompute=none"]), Hardware())
    assert all(map(planned.fits, planned.phases())) == (read_config(job).model.recompute == "none")


def rank_groups(*arguments, generate=mpu.generate_masked_orthogonal_rank_groups, known={}):  # noqa: B006
    """Every rank works out the same ones."""
    if (key := repr(arguments)) not in known:
        known[key] = generate(*arguments)
    return [list(group) for group in known[key]]


@contextmanager
def pretending_to_be(rank, parallel):
    """Megatron's real groups, on a backend that sends nothing. Those without this rank are left out, to save time."""
    create = mpu.create_group

    def own_group(ranks, **options):
        return create(ranks, **options) if rank in ranks and options.get("backend") != "gloo" else None

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=parallel.world_size)
    try:
        with (
            mock.patch.multiple(mpu, create_group=own_group, generate_masked_orthogonal_rank_groups=rank_groups),
            mock.patch("megatron_rl.backend.world.control_group", nullcontext),
            joined(parallel, select_device("cpu"), CPU_KERNELS) as info,
        ):
            yield info
    finally:
        dist.destroy_process_group()


@pytest.fixture
def _on_cpu(monkeypatch):
    """Once for all the ranks, and not on each call into Megatron."""
    monkeypatch.setattr("megatron_rl.compat.scope.megatron_on_cpu", nullcontext)
    with cpu.megatron_on_cpu():
        yield


def build_on_meta(family, config):
    meta = torch.device("meta")
    without_autocast = mock.patch.object(torch, "autocast", return_value=nullcontext())  # meta has none
    with mock.patch.object(cpu, "_CPU", meta), without_autocast, meta:
        return Model(family, config, replace(select_device("cpu"), place=meta), CPU_KERNELS)


def checkpoint_shapes(family):
    """From transformers, which stacks a layer's experts where most checkpoints have three matrices for each."""
    shapes, stays_stacked = {}, family.model_type == "gpt_oss"
    for name, tensor in meta_model(family.whole_config).state_dict().items():
        if ".visual." in name:
            continue
        if ".experts." not in name or stays_stacked:
            shapes[name] = list(tensor.shape)
            continue
        (experts, rows, columns), (stem, _, leaf) = tensor.shape, name.rpartition(".")
        parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        for expert in range(experts):
            shapes |= {f"{stem}.{expert}.{part}.weight": [rows // len(parts), columns] for part in parts}
    return shapes


@each_job
@pytest.mark.usefixtures("_on_cpu")
@pytest.mark.parametrize(
    "layers", [5, pytest.param(None, marks=[pytest.mark.slow, pytest.mark.large])], ids=["5-layers", "all-layers"]
)
def test_every_weight_has_one_place_in_each_replica(job, layers, tmp_path, monkeypatch):
    monkeypatch.chdir(save_architectures(tmp_path, **{"num_hidden_layers": layers} if layers else {}))
    run = read_config(job)
    config, parallel = run.worker_config(), run.parallel
    families = [read_family(path) for path in (run.model.path, *([run.teacher.path] if run.teacher else []))]
    planned = [Parameters(family) for family in families]
    holders, converters = [defaultdict(list) for _ in families], {}
    for rank in range(parallel.world_size):
        with pretending_to_be(rank, parallel) as info:
            assert len({peer // 8 for peer in dist.get_process_group_ranks(mpu.get_tensor_model_parallel_group())}) == 1
            for family, held, plan in zip(families, holders, planned, strict=True):
                model = build_on_meta(family, config)
                converters[family] = Converter(family)
                count = sum(parameter.numel() for chunk in model.chunks for parameter in chunk.parameters())
                assert count == plan.base(parallel, info.pp_rank).total
                for piece, slots in model.slots.items():
                    held[piece] += [info.pp_rank] * len(slots)

    for family, held in zip(families, holders, strict=True):
        shapes, parts, stages = {}, defaultdict(list), defaultdict(set)
        for piece, places in held.items():
            sharing = piece.count * (1 if piece.expert is None else parallel.ep)
            assert len(places) == parallel.world_size // parallel.pp // sharing
            for name, shape in converters[family].hf_shapes(piece).items():
                shapes[name] = shape
                parts[name, piece.expert].append((piece.index, piece.count))
                stages[name].update(places)
        assert shapes == checkpoint_shapes(family)
        assert all(sorted(found) == [(at, len(found)) for at in range(len(found))] for found in parts.values())
        assert {len(found) for found in stages.values()} == {1}
