"""Completing a job's name in a shell, also after `kubectl tritune`."""

import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path

import typer

from tritune.cli.address import FILE_ENDINGS, OnCluster
from tritune.cli.exits import Stop


def jobs(ctx: typer.Context, incomplete: str) -> list[str]:
    """With nothing from here, the shell completes a path."""
    if "/" in incomplete:
        return []
    import asyncio
    import logging

    from tritune.cli import cluster

    logging.disable()
    names = sorted(path.name for path in Path().iterdir() if path.suffix in FILE_ENDINGS)
    kubeconfig = ctx.params.get("kubeconfig")
    address = OnCluster("", ctx.params.get("namespace"), ctx.params.get("context"), kubeconfig and Path(kubeconfig))
    with suppress(Stop, TimeoutError):
        names += asyncio.run(cluster.job_names(address))
    return [name for name in names if name.startswith(incomplete)]


def for_kubectl() -> None:
    """kubectl runs `kubectl_complete-tritune WORDS` and reads a completion from each line."""
    from tritune.cli.main import app

    words = ["tritune", *(sys.argv[1:] or [""])]
    os.environ |= {"_TRITUNE_COMPLETE": "complete_bash", "COMP_WORDS": shlex.join(words)}
    os.environ["COMP_CWORD"] = str(len(words) - 1)
    app(prog_name="tritune")
