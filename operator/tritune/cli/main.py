"""The commands and their flags. Each imports its work only when it runs, so that --help is quick."""

import os
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(name="tritune", no_args_is_help=True, pretty_exceptions_enable=False, add_completion=False)


class Output(StrEnum):
    TEXT = "text"
    JSON = "json"
    YAML = "yaml"


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(version("tritune"))
        raise typer.Exit


@app.callback()
def tritune(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find the best config.pbtxt for a model on NVIDIA Triton Inference Server."""


@app.command()
def run(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A ProfileJob, in YAML or JSON.")],
    output: Annotated[
        Output, typer.Option("--output", "-o", help="text prints the winner; json and yaml print the whole resource.")
    ] = Output.TEXT,
    checkpoint_dir: Annotated[
        Path | None, typer.Option(help="Where trials and results are kept. Default: .tritune/NAME beside FILE.")
    ] = None,
    tritonserver: Annotated[Path | None, typer.Option(help="The server's program, if not the one on PATH.")] = None,
    perf_analyzer: Annotated[Path | None, typer.Option(help="The load generator, if not the one on PATH.")] = None,
) -> None:
    """Run a ProfileJob on this machine, with no cluster. Run it again to resume.

    Exits 0 on Succeeded, 1 on Failed, 2 if the job cannot be started, 3 on ConstraintsNotMet, 130 if interrupted.
    """
    # Children are forked only to run another program. gRPC reads this when it is imported.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    from tritune.cli.run import run_file

    raise typer.Exit(run_file(file, output, checkpoint_dir, tritonserver, perf_analyzer))
