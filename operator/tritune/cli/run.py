"""`tritune run`."""

import asyncio
import json
import signal
from collections.abc import Coroutine
from pathlib import Path

import typer
import yaml

from tritune.api.job import ProfileJob
from tritune.api.reasons import Failure
from tritune.api.status import Phase, Status
from tritune.cli.job_file import JobFileError, read_job
from tritune.report import terminal
from tritune.runtime.local import toolchain
from tritune.runtime.local.folders import Folders
from tritune.runtime.local.run import run_locally
from tritune.runtime.local.store import CheckpointError
from tritune.tuning.status import with_state

EXIT_CODES = {Phase.SUCCEEDED: 0, Phase.FAILED: 1, Phase.CONSTRAINTS_NOT_MET: 3}
CANNOT_START = 2
INTERRUPTED = 130


def run_file(
    file: Path, output: str, checkpoint: Path | None, tritonserver: Path | None, perf_analyzer: Path | None
) -> int:
    try:
        job = read_job(file)
        checkpoint = checkpoint or file.parent / ".tritune" / job.metadata.name
        status = _status(job, file.parent, checkpoint, tritonserver, perf_analyzer)
    except (JobFileError, toolchain.ToolchainError, CheckpointError) as error:
        _say(str(error), warning=True)
        return CANNOT_START
    except OSError as error:
        _say(f"{error}. Mend that, or set --checkpoint-dir, and run again to resume.", warning=True)
        return CANNOT_START
    except (KeyboardInterrupt, asyncio.CancelledError):
        _say("Interrupted. Run again to resume.", warning=True)
        return INTERRUPTED
    typer.echo(_render(job, status, output), nl=False)
    return EXIT_CODES[status.phase or Phase.FAILED]


def _status(
    job: ProfileJob, home: Path, checkpoint: Path, tritonserver: Path | None, perf_analyzer: Path | None
) -> Status:
    try:
        folders = Folders.of(job.spec, home)
        programs = toolchain.find(tritonserver, perf_analyzer, say=_say)
        run = run_locally(
            job,
            folders,
            programs,
            checkpoint=checkpoint,
            say=_say,
            measured=lambda trial: _say(terminal.measurement_line(trial)),
        )
        return asyncio.run(_until_signalled(run))
    except Failure as failure:
        return with_state(Status(), generation=1, phase=Phase.FAILED, reason=failure.reason, message=failure.message)


async def _until_signalled(run: Coroutine[None, None, Status]) -> Status:
    task = asyncio.ensure_future(run)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    return await task


def _render(job: ProfileJob, status: Status, output: str) -> str:
    if output == "text":
        return terminal.summary(status)
    resource = job.model_dump(mode="json", exclude_unset=True) | {"status": status.to_json()}
    resource["metadata"]["generation"] = status.observed_generation
    if output == "json":
        return json.dumps(resource, indent=2, ensure_ascii=False) + "\n"
    return yaml.dump(resource, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _say(line: str, warning: bool = False) -> None:
    typer.secho(line, err=True, fg="yellow" if warning else None)


class _Dumper(yaml.SafeDumper):
    """Prints a config as the block of lines that it is."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)
