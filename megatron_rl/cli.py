"""The `megatron-rl` command."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from megatron_rl import testing
from megatron_rl.doctor.report import print_diagnosis
from megatron_rl.errors import InputError, WorkerError
from megatron_rl.plan.job import Hardware
from megatron_rl.plan.report import print_plan
from megatron_rl.trainer import loop
from megatron_rl.trainer.config_file import apply_overrides, read_config
from megatron_rl.trainer.plugins import build_loss

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """These messages say all there is to say, a worker's traceback included. The driver's would only bury them."""
    try:
        yield
    except (InputError, WorkerError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


@app.callback()
def main() -> None:
    """RL post-training on Megatron-Core."""


@app.command()
def train(
    config: Annotated[Path, typer.Argument(help="A YAML file, such as examples/demo.yaml.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="Changes to it, such as optimizer.lr=1e-6.")] = None,
) -> None:
    """Train a model, writing metrics.jsonl and the final weights to the config's output_dir."""
    with _plain_errors():
        loop.train(read_config(config, overrides or ()))


@app.command()
def plan(
    config: Annotated[Path, typer.Argument(help="A run's YAML file. Of its models, only config.json is read.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="Changes to it, such as parallel.tp=4.")] = None,
    gpu_gib: Annotated[float, typer.Option(min=1, help="The memory of one GPU.")] = 80,
    gpus_per_node: Annotated[int, typer.Option(min=1)] = 8,
    nodes: Annotated[int | None, typer.Option(min=1, help="Refuse a run that needs more.")] = None,
) -> None:
    """Check a run's layout and estimate its memory, with no GPU. The exit status is 1 if it would not fit."""
    with _plain_errors():
        if not print_plan(read_config(config, overrides or ()), Hardware(gpu_gib, gpus_per_node, nodes)):
            raise typer.Exit(1)


@app.command()
def doctor(
    overrides: Annotated[list[str] | None, typer.Argument(help="The layout to try, such as parallel.tp=2.")] = None,
    sglang_python: Annotated[
        str | None, typer.Option(help="The servers' interpreter. Defaults to this one, if it has SGLang.")
    ] = None,
) -> None:
    """Check the installed packages, and compare this machine's gradients on a tiny model with transformers'."""
    with _plain_errors():
        if not print_diagnosis(overrides or (), sglang_python):
            raise typer.Exit(1)


@app.command()
def check_loss(
    loss: Annotated[str, typer.Argument(help="A class or an instance as path.to:MyLoss, or a name such as grpo.")],
    options: Annotated[list[str] | None, typer.Argument(help="Its arguments, such as tau=0.5.")] = None,
) -> None:
    """Check that a loss has the same gradient under every packing and layout."""
    with _plain_errors():
        arguments = {"name": loss}
        apply_overrides(arguments, options or ())
        if not testing.check_loss(build_loss(arguments)):
            raise typer.Exit(1)
