"""Completing a job's name in a shell, also after `kubectl tritune`."""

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
