"""What the test job shows: when to stop waiting for it, and whether pods ran and Prometheus scraped the server."""

from collections.abc import Sequence
from dataclasses import dataclass

from tritune.api.metrics import Metric, status_key
from tritune.api.reasons import Reason
from tritune.doctor.finding import Check, Finding, Result
from tritune.runtime.kubernetes.api.client import Json

# An operator that was just replaced first waits 30 s for the Lease.
PICK_UP_SECONDS = 60
STUCK_SECONDS = 30
_STUCK = (Reason.IMAGE_PULL_FAILED, Reason.QUOTA_EXCEEDED, Reason.VOLUME_UNAVAILABLE)
_ENDS = ("Succeeded", "ConstraintsNotMet", "Failed")
_OWN_FIELDS = "Fields of spec are those of your job: give its FILE to this command, and the test job has the same pods."


@dataclass(frozen=True)
class Outcome:
    """Plain JSON, since the operator may be of another version."""

    status: Json
    trials: Sequence[Json]
    seconds: float


def is_over(status: Json, seconds_unchanged: float) -> bool:
    """A pod that cannot be scheduled is waited for, since an autoscaler may bring its node."""
    if "phase" not in status:
        return seconds_unchanged > PICK_UP_SECONDS
    return status["phase"] in _ENDS or (status.get("reason") in _STUCK and seconds_unchanged > STUCK_SECONDS)


def judge(outcome: Outcome, namespace: str, *, on_gpu: bool) -> list[Finding]:
    return [_of_the_job(outcome, namespace, on_gpu), _of_prometheus(outcome)]


def not_run(why: str, fix: str | None) -> list[Finding]:
    return [Finding(Check.TEST_JOB, Result.NOT_CHECKED, why, fix), _of_prometheus(Outcome({}, (), 0))]


def _of_the_job(outcome: Outcome, namespace: str, on_gpu: bool) -> Finding:
    def finding(result: Result, message: str, fix: str | None = None) -> Finding:
        return Finding(Check.TEST_JOB, result, message, fix)

    status, taken = outcome.status, f"{outcome.seconds:.0f} s"
    phase, reason = status.get("phase"), status.get("reason")
    said = f"{reason}: {status.get('message')}"
    if phase is None:
        fix = (
            f"Check that the operator runs and that the chart's watchNamespaces covers {namespace}, then read its log."
        )
        result = Result.FAILED if outcome.seconds > PICK_UP_SECONDS else Result.NOT_CHECKED
        return finding(result, f"No operator took the job up in {taken}.", fix)
    # Noisy figures are no fault of the install.
    if phase == "Succeeded" or (reason == Reason.INCONCLUSIVE and _measured(outcome)):
        where = "on a GPU" if on_gpu else "without a GPU"
        return finding(Result.PASSED, f"Its pods were admitted, and Triton was measured {where}, in {taken}.")
    if reason == Reason.BACKEND_MISSING:
        message = "Triton started, but its image lacks the Python backend, which only the test model needs."
        return finding(Result.NOT_CHECKED, message, "Give a FILE whose spec.server.image has that backend.")
    if on_gpu and reason in (Reason.NO_GPU, Reason.DRIVER_MISMATCH):
        fix = (
            "Use an image that suits the node's driver. If NVIDIA's container runtime is not the node's default, "
            "set spec.server.runtimeClassName."
        )
        return finding(Result.FAILED, f"The pod was given a GPU, and CUDA could not use it. {said}", fix)
    if phase in _ENDS or reason in (*_STUCK, Reason.UNSCHEDULABLE):
        return finding(Result.FAILED, said, _fix_for(reason))
    fix = "Raise --timeout. The first pull of NVIDIA's image can take many minutes."
    return finding(Result.NOT_CHECKED, f"It had not ended after {taken}. {said}", fix)


def _fix_for(reason: str | None) -> str:
    fixes: dict[str | None, str] = {
        Reason.IMAGE_PULL_FAILED: "Correct the chart's image and defaults, or let the namespace pull them.",
        Reason.POD_REJECTED: "Let the namespace admit such a pod, or set the field that the message names.",
        Reason.QUOTA_EXCEEDED: "Raise the quota, or free some of it.",
        Reason.UNSCHEDULABLE: "Add or free a node, or set the field that the message names.",
        Reason.INTERNAL_ERROR: "Read the operator's log. `helm upgrade` restores its rights.",
    }
    return f"{fixes.get(reason, 'Do as the message says.')} {_OWN_FIELDS}"


def _measured(outcome: Outcome) -> list[Json]:
    measurements = (each for trial in outcome.trials for each in trial["status"].get("measurements", ()))
    return [each for each in measurements if each["models"][0].get("metrics")]


def _of_prometheus(outcome: Outcome) -> Finding:
    if not (measured := _measured(outcome)):
        return Finding(Check.PROMETHEUS, Result.NOT_CHECKED, "No server was measured, so there was none to scrape.")
    # On a cluster, this figure has no source but Prometheus' samples of the server's own counters.
    scraped = [each for each in measured if status_key(Metric.MEAN_BATCH_SIZE) in each["models"][0]["metrics"]]
    if len(scraped) == len(measured):
        message = "It scraped the test server, and the operator read that server's request counts from it."
        return Finding(Check.PROMETHEUS, Result.PASSED, message)
    notes = (note for each in measured if each not in scraped for note in each.get("warnings", ()))
    cause = next(
        (note["message"] for note in notes if note["reason"] == Reason.METRIC_UNAVAILABLE),
        "It has none of the server's nv_inference_* series.",
    )
    fix = (
        "For the bundled one, read its pod's log. For your own, check prometheus.url, that prometheus.podMonitor is "
        "enabled with the labels that it selects, and that no relabelling drops nv_* series."
    )
    if scraped:
        message = f"It had samples for only {len(scraped)} of {len(measured)} measurements. {cause}"
        return Finding(Check.PROMETHEUS, Result.WARNING, message, fix)
    return Finding(Check.PROMETHEUS, Result.FAILED, f"Jobs get no GPU or batch figures. {cause}", fix)
