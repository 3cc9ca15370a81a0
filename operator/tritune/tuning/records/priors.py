"""Choosing the earlier readings that a search starts from. They are stored with its baseline, and never change."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tritune.api.job import ProfileJob
from tritune.api.metrics import to_figures, to_readings
from tritune.api.reasons import Failure, Reason
from tritune.api.results import Note, Settings, Traffic
from tritune.api.status import LoadFigures
from tritune.api.trial import Prior, Priors, ProfileTrial
from tritune.search.evidence import Evidence
from tritune.search.problem import Point, Problem
from tritune.search.steps import Observation
from tritune.search.strategies.open_loop import closed_loop
from tritune.search.strategies.warm_start import carried_over
from tritune.tuning.records.observations import Observations
from tritune.tuning.runtime import Store

MOST_PRIORS = 40


async def find_priors(
    job: ProfileJob, label: str, problem: Problem, own: Sequence[ProfileTrial], store: Store
) -> tuple[Priors | None, list[Note]]:
    """The job's own last run, or else the first of `startFrom` that has ended."""
    if job.spec.start_from == () or problem.strategy != "Auto" or problem.check_only:
        return None, []
    problem, notes = closed_loop(problem), list[Note]()
    if found := _of_a_job(job, own, label, problem):
        return found, notes
    for name in job.spec.start_from or ():
        try:
            other = await store.other_job(name)
        except Failure:
            other = None
        if other is None:
            message = f"spec.startFrom names {name}, which is not there, so the search did not start from it."
            notes.append(Note(reason=Reason.IGNORED, message=message))
        elif other.status.phase and other.status.phase.finished:
            is_alone = len(job.spec.models) == len(other.spec.models) == 1
            theirs = other.spec.models[0].name if is_alone else label
            if found := _of_a_job(other, await store.trials_of(other), theirs, problem):
                return found, notes
    return None, notes


def observations_of(priors: Priors | None) -> list[Observation]:
    return [_observation(each.settings, each.models) for each in (priors.points if priors else ())]


def _of_a_job(job: ProfileJob, trials: Sequence[ProfileTrial], label: str, problem: Problem) -> Priors | None:
    known = _in_trials([each for each in trials if each.spec.model == label], problem) or _in_status(job, label)
    evidence = Evidence(problem, _renamed(known, problem))
    # A reading that other work had slowed would hide its config from every later run.
    means = [] if evidence.may_be_noisy else evidence.eligible[-MOST_PRIORS:]
    points = tuple(
        Prior(
            settings=seen.point.candidate,
            models=tuple(
                LoadFigures(**traffic.model_dump(), metrics=to_figures(readings))
                for traffic, readings in zip(seen.point.load, seen.readings, strict=True)
            ),
        )
        for seen in means
    )
    return Priors(job=job.metadata.name, points=points) if points else None


def _in_trials(trials: Sequence[ProfileTrial], problem: Problem) -> list[Observation]:
    """Those of the last basis, with the priors that it bore out: a warm run measures too little to start from."""
    by_basis = defaultdict(list)
    for trial in (trial for trial in trials if any(not entry.failure for entry in trial.status.measurements)):
        by_basis[trial.spec.basis].append(trial)
    if not by_basis:
        return []
    last = max(by_basis.values(), key=lambda own: max((e.run, e.time) for t in own for e in t.status.measurements))
    statuses = {trial.spec.settings: trial.status for trial in last}
    run = max(entry.run for status in statuses.values() for entry in status.measurements)
    read = _renamed(Observations(statuses, (), run).history(lambda _: True), problem)
    priors = _renamed([seen for status in statuses.values() for seen in observations_of(status.priors)], problem)
    return [*carried_over(problem, priors, read), *(seen for seen in read if not (seen.failed or seen.soak))]


def _in_status(job: ProfileJob, label: str) -> list[Observation]:
    """What is left when the trials have been dropped."""
    searches = (search for search in job.status.searches or () if search.model == label)
    points = (point for search in searches for point in (*(search.curve or ()), *(search.top or ())))
    return [_observation(point.settings, point.models) for point in points]


def _observation(settings: tuple[Settings, ...], models: Sequence[LoadFigures]) -> Observation:
    load = tuple(Traffic.model_validate(model.model_dump(exclude={"metrics"})) for model in models)
    return Observation(Point(settings, load), tuple(to_readings(model.metrics) for model in models))


def _renamed(known: Sequence[Observation], problem: Problem) -> list[Observation]:
    """Another job's models may have other names. Those of another shape are left out."""

    def points() -> Iterator[Observation]:
        for seen in known:
            candidate, load = seen.point.candidate, seen.point.load
            if (len(candidate), len(load)) == (len(problem.configs), len(problem.targets)):
                settings = zip(candidate, problem.baseline, strict=True)
                point = Point(
                    tuple(old.model_copy(update={"name": new.name}) for old, new in settings),
                    tuple(t.model_copy(update={"name": o.name}) for t, o in zip(load, problem.targets, strict=True)),
                )
                yield replace(seen, point=point, members={})

    return list(points())
