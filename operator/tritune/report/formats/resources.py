"""The report as JSON: the resources themselves, so that there is no second schema to learn."""

from typing import Any

from tritune.report.analysis.study import studies
from tritune.report.record import Record


def document(record: Record) -> dict[str, Any]:
    """The trials are those of the current run, by model and the best first."""
    trials = [trial.to_json() for study in studies(record) for trial in study.trials]
    return {"job": record.job.to_json(), "trials": trials}
