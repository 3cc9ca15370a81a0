"""The arguments and flags that several commands have, or that are checked as they are read."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tritune.cli import completion

_HOST_AND_PORT = r"(?:[A-Za-z0-9_][\w.-]*|\[[0-9a-fA-F:]+\]):([0-9]{1,5})"
_HIGHEST_PORT = 65535


class Output(StrEnum):
    TEXT = "text"
    JSON = "json"
    YAML = "yaml"


class ManifestForm(StrEnum):
    YAML = "yaml"
    JSON = "json"


class ReportForm(StrEnum):
    MARKDOWN = "markdown"
    HTML = "html"
    JSON = "json"
    YAML = "yaml"
    CSV = "csv"
    ANALYZER_CSV = "analyzer-csv"


def _port(text: str | None) -> str | None:
    if text is None or ((match := re.fullmatch(_HOST_AND_PORT, text, re.ASCII)) and int(match[1]) <= _HIGHEST_PORT):
        return text
    raise typer.BadParameter("write HOST:PORT, with no scheme. TLS is not supported.")


def _metrics_url(text: str | None) -> str | None:
    return text if text is None or re.match("https?://.", text) else f"http://{_port(text)}/metrics"


File = Annotated[
    Path, typer.Argument(metavar="FILE", help="A ProfileJob, a ProfileComparison or a Model Analyzer config.")
]
_JOB_HELP = "A job's or a comparison's name on the cluster, or the FILE of a local run."
Job = Annotated[str, typer.Argument(metavar="JOB", help=_JOB_HELP, autocompletion=completion.jobs)]
OptionalJob = Annotated[str | None, typer.Argument(metavar="[JOB]", help=_JOB_HELP, autocompletion=completion.jobs)]
Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", metavar="NAME", help="The job's namespace, if not the context's.")
]
Context = Annotated[str | None, typer.Option(metavar="NAME", help="The kubeconfig's context, if not the current one.")]
Kubeconfig = Annotated[Path | None, typer.Option(help="Default: $KUBECONFIG, or ~/.kube/config.")]
Checkpoint = Annotated[
    Path | None, typer.Option(help="Where a local run keeps its trials. Default: .tritune/NAME beside FILE.")
]
Form = Annotated[Output, typer.Option("--output", "-o", help="json and yaml are for programs.")]
ResourceForm = Annotated[Output, typer.Option("--output", "-o", help="json and yaml print the job with its status.")]
TritonGrpc = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        callback=_port,
        help="Use this running Triton, in explicit mode, and start none. The job's models are out of service until "
        "the run ends, and are then put back.",
    ),
]
TritonHttp = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", callback=_port, help="Its HTTP port, if the load is sent over HTTP.")
]
TritonMetrics = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", callback=_metrics_url, help="Its metrics, also as a URL, for the GPU figures."),
]
Workload = Annotated[
    str | None,
    typer.Option(
        metavar="KIND/NAME",
        help="The Deployment, StatefulSet or InferenceService that serves the models. Default: that of a policy's job.",
    ),
]
