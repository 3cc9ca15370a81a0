"""Every measurement as a row of a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tritune.api.comparison import ProfileComparison
from tritune.api.comparison import Row as Pair
from tritune.api.metrics import METRICS, Metric, status_key
from tritune.api.results import Settings
from tritune.api.trial import Measurement
from tritune.report.analysis.study import BASELINE, ConfigRecord, Study, with_measurements
from tritune.report.formatting import printable
from tritune.report.record import Record
from tritune.search.ranking import meets_constraints
from tritune.tuning.records.observations import readings_of

Row = Mapping[str, object]

_COLUMNS = (
    *("model", "member", "trial", "baseline", "index", "run", "stage", "time"),
    *("maxBatchSize", "instanceCount", "instanceKind", "dynamicBatching", "maxQueueDelayMicroseconds"),
    *("preferredBatchSizes", "fields", "concurrency", "clientBatchSize", "meetsConstraints"),
    *(status_key(metric) for metric in Metric if METRICS[metric].source != "tokens"),
    *("requests", "warnings", "failure", "message", "requestRate", "arrivals", "check"),
)
# Also after a semicolon or a line break, where a spreadsheet that splits at semicolons starts a cell.
_FORMULA = re.compile(r'(^|[;\n])(?=[\s"]*[-+=@\uff0d\uff0b\uff1d\uff20])')


def measurements(record: Record) -> str:
    """A row for each model of each measurement, followed by one for each of its members."""
    rows: list[Row] = []
    for study in with_measurements(record):
        taken = [(config, entry) for config in study.configs for entry in config.measurements]
        for config, entry in sorted(taken, key=lambda pair: pair[1].index):
            rows += _rows(study, config, entry)
    tokens = (status_key(metric) for metric in Metric if METRICS[metric].source == "tokens")
    return sheet((*_COLUMNS, *(tokens if any(model.llm for model in record.job.spec.models) else ())), rows)


def pairs(comparison: ProfileComparison) -> str:
    """A row for each, with the figures at its sustained rate."""
    rows = [row.to_json() | (row.metrics or {}) for row in comparison.status.ranking or ()]
    fields = (
        field.alias or name for name, field in Pair.model_fields.items() if name not in ("metrics", "stuck_since")
    )
    return sheet((*fields, *(key for key in map(status_key, Metric) if any(key in row for row in rows))), rows)


def sheet(headings: Sequence[str], rows: Iterable[Row]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows([headings, *([_cell(row.get(h)) for h in headings] for row in rows)])
    return out.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return _FORMULA.sub(r"\1'", printable(value)) if isinstance(value, str) else value


def _rows(study: Study, config: ConfigRecord, entry: Measurement) -> Iterator[Row]:
    settings = {part.name: _settings(part) for part in config.settings}
    readings = readings_of(entry)
    shared = entry.model_dump(mode="json", include={"index", "run", "stage", "check", "time"}) | {
        "trial": config.name,
        "baseline": BASELINE in config.roles,
        "meetsConstraints": meets_constraints(study.goal, readings) if any(readings) else None,
        "warnings": " ".join(dict.fromkeys(note.reason for note in entry.warnings or ())),
        "failure": entry.failure and entry.failure.reason,
        "message": entry.failure and entry.failure.message,
    }
    called = {target.name for target in study.goal.targets}
    for model in entry.models:
        own = shared | {
            "model": model.name,
            "concurrency": model.concurrency or None,
            "requestRate": model.request_rate,
            "arrivals": model.arrivals,
            "clientBatchSize": model.client_batch_size,
        }
        yield own | settings.get(model.name, {}) | (model.metrics or {}) | {"requests": model.requests}
        # A member's settings are given also where it has no figures.
        members = {part.name: part.metrics for part in model.members or () if part.name != model.name}
        for name, figures in (members or {name: {} for name in settings if name not in called}).items():
            yield own | {"member": name} | settings.get(name, {}) | figures


def _settings(settings: Settings) -> dict[str, object]:
    return settings.to_json() | {
        "preferredBatchSizes": " ".join(map(str, settings.preferred_batch_sizes)),
        "fields": " ".join(f"{field.path}={field.value}" for field in settings.fields),
    }
