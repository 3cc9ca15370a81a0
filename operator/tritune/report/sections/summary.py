"""What every report says of a job and of each search, as plain sentences."""

from collections.abc import Iterator

from tritune.api.job import ProfileJob
from tritune.api.metrics import Metric, to_readings
from tritune.api.results import ServerFacts
from tritune.api.sources import Files, Repository
from tritune.api.status import Outcome, Phase
from tritune.report import formatting
from tritune.report.analysis.history import texts_of
from tritune.report.analysis.study import Study, has_own_result, state
from tritune.search.verdict import SAFER
from tritune.triton.log_lines import without_credentials

_RATES = {Metric.THROUGHPUT: "throughput", Metric.TOKEN_THROUGHPUT: "tokens a second", Metric.GOODPUT: "goodput"}


def verdict(job: ProfileJob, study: Study) -> str:
    """The result in a sentence, or else where the job stands. Further lines give the cause of a failure."""
    if not study.results:
        return state(job)
    result = study.results[0]
    if result.outcome and result.outcome.fails_the_job:
        return f"Failed: {result.reason}\n{result.message}"
    ends = result.intervals and result.intervals.gain
    aims = [aim for target in study.goal.targets for aim in target.objectives]
    if not (result.outcome is Outcome.IMPROVED and result.gain and ends):
        return result.message or ""
    gain = f"{result.gain:.2f}x"
    if len(aims) == 1 and aims[0].metric in _RATES and aims[0].maximizes:
        said = f"The winner gives {gain} the baseline's {_RATES[aims[0].metric]}"
    else:
        said = f"The winner is {gain} the baseline on the objectives"
    said += f" (95% interval {ends.low:.2f} to {ends.high:.2f})."
    if (
        study.baseline
        and study.baseline.best
        and (broken := formatting.broken(study.goal, study.baseline.best.readings))
    ):
        said += f" The baseline breaks a constraint: {broken}."
    return (f"{result.change.message} " if result.change else "") + said + SAFER * (SAFER in (result.message or ""))


def passed_gate(study: Study) -> str:
    """A gate that failed is the verdict."""
    gate = study.search.gate
    return f"The gate passed. {gate.message}" if gate and gate.passed else ""


def notices(job: ProfileJob, studies: list[Study]) -> Iterator[str]:
    """What a reader must know before the figures."""
    status = job.status
    if status.phase and status.observed_generation < job.metadata.generation:
        yield "The spec was edited after this status was written, so its goal may not be the one that was searched."
    if status.best and texts_of(status.best.models) and not (has_own_result(job) or job.spec.check_only):
        yield (
            f"The configs that generation {status.best.observed_generation} published stay in place until a later "
            "run succeeds. This report is of the current run."
        )
    # The searches may all have ended well, and publishing failed.
    outcomes = [study.results[0].outcome if study.results else None for study in studies]
    if status.phase is Phase.FAILED and all(outcome and not outcome.fails_the_job for outcome in outcomes):
        yield state(job)
    if status.run and status.run.trials_dropped:
        yield "The trials were deleted, as trialTtlSecondsAfterFinished asks. This shows what the status keeps."
    elif any(config.trial is None for study in studies for config in study.configs):
        yield "Some trials are missing. For their configs, this shows what the status keeps."


def sent(study: Study) -> list[tuple[str, str]]:
    """What each model was sent."""
    return [(result.name, result.sent.description) for result in study.results if result.sent]


def facts(job: ProfileJob, study: Study) -> list[tuple[str, str]]:
    """What was tuned, on which hardware and versions, and at what cost."""
    search = study.search
    server, spent = search.server or ServerFacts(), search.spent
    device = f"{server.gpus} x {server.gpu_product or 'GPU'}" if server.gpus else "CPU only"
    device += f", {server.cpus} CPU{'s' * (server.cpus != 1)}" if server.cpus else ""
    idle = (
        f"{formatting.name(metric)} {formatting.quantity(metric, value)}"
        for metric, value in to_readings(search.idle or {}).items()
    )
    known = {
        "Repository": _place(job.spec.repository),
        "Revision": job.spec.revision or "not set",
        "Model version": ", ".join(f"{model.version}" for model in study.models if model.version),
        "Input files": job.spec.input_files and _place(job.spec.input_files),
        "Hardware": device if search.server else None,
        "Node": server.node,
        "Idle server": ", ".join(idle),
        "Triton": server.triton_version,
        # A local run has the paths of programs here, which tell a reader elsewhere nothing.
        "Server image": server.image_digest and server.image,
        "Image digest": server.image_digest,
        "Load image": server.image_digest and server.load_image,
        "Measurements in this run": str(spent.measurements) if search.server else None,
        "Started from the readings of": search.started_from,
        "Server time": formatting.duration(spent.seconds) if search.server else None,
        "GPU time": formatting.duration(spent.gpu_seconds) if server.gpus else None,
        "Search ended": search.stopped and search.stopped.message,
    }
    return [(name, value) for name, value in known.items() if isinstance(value, str) and value]


def _place(source: Files) -> str:
    if claim := source.persistent_volume_claim:
        return f"claim {claim.claim_name}" + (f", folder {claim.sub_path}" if claim.sub_path else "")
    if source.config_map:
        return f"ConfigMap {source.config_map.name}"
    if source.image:
        return f"{source.image.path} in the image {source.image.reference}"
    return without_credentials(source.uri) if isinstance(source, Repository) and source.uri else str(source.path)
