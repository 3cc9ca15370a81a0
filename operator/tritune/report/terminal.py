"""Plain lines for a terminal."""

from tritune.api.metrics import Metric, show, to_readings
from tritune.api.results import Settings
from tritune.api.status import Status
from tritune.api.trial import ModelMeasurement, ProfileTrial


def measurement_line(trial: ProfileTrial) -> str:
    """The trial's newest measurement."""
    entry, settings = trial.status.measurements[-1], trial.spec.settings
    config = "; ".join(f"{part.name}: {_settings(part)}" if len(settings) > 1 else _settings(part) for part in settings)
    result = "; ".join(map(_result, entry.models))
    failure = f": {entry.failure.reason}: {entry.failure.message.splitlines()[0]}" if entry.failure else ""
    return f"{entry.index:4}  {'baseline' if trial.spec.baseline else config} | {result}{failure}"


def summary(status: Status) -> str:
    """The outcome, and the configs that this run published."""
    parts = [f"{status.phase}: {status.message}\n"]
    if status.best and status.best.observed_generation == status.observed_generation:
        entries = {entry.name: entry for model in status.best.models for entry in (model, *(model.members or ()))}
        parts += [f"# {name}/config.pbtxt\n{entry.config}" for name, entry in entries.items() if entry.config]
    return "\n".join(parts)


def _settings(settings: Settings) -> str:
    words = [f"max batch {settings.max_batch_size}", f"{settings.instance_count} x {settings.instance_kind}"]
    if settings.dynamic_batching:
        words.append("dynamic")
    if settings.max_queue_delay_microseconds:
        words.append(f"delay {settings.max_queue_delay_microseconds}us")
    if settings.preferred_batch_sizes:
        words.append(f"preferred {list(settings.preferred_batch_sizes)}")
    return ", ".join((*words, *(f"{field.path}={field.value}" for field in settings.fields)))


def _result(model: ModelMeasurement) -> str:
    batch = f" x batch {model.client_batch_size}" if model.client_batch_size > 1 else ""
    load, readings = f"concurrency {model.concurrency}{batch}", to_readings(model.metrics or {})
    if not readings:
        return load
    throughput, p99 = (show(metric, readings[metric]) for metric in (Metric.THROUGHPUT, Metric.LATENCY_P99))
    return f"{load} | {throughput}, p99 {p99}"
