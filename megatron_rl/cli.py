"""The `megatron-rl` command. Each subcommand imports what it needs, since torch takes seconds to load."""

import os
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from pydantic import ValidationError

from megatron_rl.errors import InputError, RolloutError, WorkerError
from megatron_rl.terminal import printable, without_passwords

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """End every failure with a status other than 0, and show it and every warning as text, with no password.

    An expected failure's message says all there is to say, a worker's traceback included. The driver's would bury it.
    """
    format_warning = warnings.formatwarning
    warnings.formatwarning = lambda *parts, **named: _shown(format_warning(*parts, **named))
    try:
        yield
    except InputError as error:
        _fail(f"Error: {error}", error, 2)
    except ValidationError as error:
        from megatron_rl.trainer.config_file import describe

        _fail(f"Error: {error.title} is not valid:\n{describe(error)}", error, 2)
    except (WorkerError, RolloutError, OSError) as error:
        _fail(f"Error: {error}", error, 1)
    except KeyboardInterrupt as error:
        _fail("Interrupted.", error, 130)
    except SystemExit as error:
        if isinstance(error.code, int) and error.code % 256:
            raise
        last = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{last.filename}, line {last.lineno}"
        _fail(f"Error: {where} called exit({error.code!r}) before the command had finished.", error, 1)
    except Exception:
        typer.echo(_shown(traceback.format_exc()), err=True, nl=False)
        raise typer.Exit(1) from None
    finally:
        warnings.formatwarning = format_warning


def _fail(message: str, error: BaseException, status: int) -> NoReturn:
    typer.echo(_shown("\n".join([message, *vars(error).get("__notes__", ())])), err=True)
    raise typer.Exit(status) from None


def _shown(text: str) -> str:
    return printable(without_passwords(text))


@app.callback()
def main() -> None:
    """RL post-training on Megatron-Core."""


@app.command()
def train(
    config: Annotated[Path, typer.Argument(help="A YAML file, such as examples/demo.yaml.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="Changes to it, such as optimizer.lr=1e-6.")] = None,
) -> None:
    """Train a model, writing metrics.jsonl and the final weights to the config's output_dir."""
    from megatron_rl.plan.host import has_room_for_snapshot
    from megatron_rl.trainer import loop
    from megatron_rl.trainer.config_file import read_config

    with _plain_errors():
        loop.train(read_config(config, overrides or ()), Path(os.path.expanduser(config)), has_room_for_snapshot)


@app.command()
def report(
    output_dir: Annotated[Path, typer.Argument(help="A run's folder. The run may still be going.")],
    output: Annotated[Path | None, typer.Option(help="Where to write it, in place of OUTPUT_DIR/report.html.")] = None,
) -> None:
    """Write one HTML page with a run's curves, the time of each step, and sample responses."""
    from megatron_rl.report.page import write_report

    with _plain_errors():
        path = (output or output_dir / "report.html").expanduser()
        for warning in write_report(output_dir.expanduser(), path):
            typer.echo(_shown(f"Warning: {warning}"), err=True)
        typer.echo(_shown(f"Wrote {path}."))


@app.command()
def plan(
    config: Annotated[Path, typer.Argument(help="A run's YAML file. Of its models, only config.json is read.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="Changes to it, such as parallel.tp=4.")] = None,
    gpu_gib: Annotated[float, typer.Option(min=1, help="The memory of one GPU.")] = 80,
    gpus_per_node: Annotated[int, typer.Option(min=1)] = 8,
    nodes: Annotated[int | None, typer.Option(min=1, help="Refuse a run that needs more.")] = None,
    host_gib: Annotated[float | None, typer.Option(min=1, help="The host memory of one node.")] = None,
) -> None:
    """Check a run's layout and estimate its memory, with no GPU. The exit status is 1 if it would not fit."""
    from megatron_rl.plan.job import Hardware
    from megatron_rl.plan.report import print_plan
    from megatron_rl.trainer.config_file import read_config

    with _plain_errors():
        fits = print_plan(read_config(config, overrides or ()), Hardware(gpu_gib, gpus_per_node, nodes, host_gib))
    raise typer.Exit(0 if fits else 1)


@app.command()
def doctor(
    overrides: Annotated[list[str] | None, typer.Argument(help="The layout to try, such as parallel.tp=2.")] = None,
    sglang_python: Annotated[
        str | None, typer.Option(help="The servers' interpreter. Defaults to this one, if it has SGLang.")
    ] = None,
) -> None:
    """Check the installed packages, and compare this machine's gradients on a tiny model with transformers'."""
    from megatron_rl.doctor.report import print_diagnosis

    with _plain_errors():
        passed = print_diagnosis(overrides or (), sglang_python)
    raise typer.Exit(0 if passed else 1)


@app.command()
def check_loss(
    loss: Annotated[str, typer.Argument(help="A class or an instance as path.to:MyLoss, or a name such as grpo.")],
    options: Annotated[list[str] | None, typer.Argument(help="Its arguments, such as tau=0.5.")] = None,
) -> None:
    """Check that a loss has the same gradient under every packing and layout."""
    from megatron_rl import testing
    from megatron_rl.trainer.config_file import apply_overrides
    from megatron_rl.trainer.plugins import build_loss

    with _plain_errors():
        tree: dict[str, Any] = {"loss": {"name": loss}}
        apply_overrides(tree, [f"loss.{option}" for option in options or ()])
        passed = testing.check_loss(build_loss(tree["loss"]))
    raise typer.Exit(0 if passed else 1)
