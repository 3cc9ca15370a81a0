"""A ranking under another goal, as text and as a document."""

from collections.abc import Sequence
from typing import Any

from tritune.api.metrics import to_figures
from tritune.api.status import LoadFigures, MeasuredPoint
from tritune.report import formatting
from tritune.report.analysis.rank import Ranking
from tritune.report.analysis.study import ConfigRecord
from tritune.report.sections import tables
from tritune.search.problem import Problem
from tritune.search.ranking import meets_constraints
from tritune.search.steps import Observation


def text(rankings: Sequence[Ranking]) -> str:
    blocks = []
    for ranking in rankings:
        goals = [f"{target.name}: {formatting.goal(target)}" for target in ranking.goal.targets]
        entries = [
            (" ".join((f"{place}.", config.name, *(f"({role})" for role in config.roles))), seen)
            for place, (config, seen) in enumerate(ranking.entries, 1)
        ]
        table = tables.plain(tables.ranked(ranking.goal, entries)) if entries else ""
        blocks += ["\n".join(goals), table, "\n".join(ranking.notes)]
    return formatting.printable("\n\n".join(filter(None, blocks))) + "\n"


def document(rankings: Sequence[Ranking]) -> dict[str, Any]:
    """Each of `top` has the form that it has in a job's status."""
    return {
        "searches": [
            {
                "model": ranking.model,
                "top": [_point(ranking.goal, *entry).to_json() for entry in ranking.entries],
                "notes": list(ranking.notes),
            }
            for ranking in rankings
        ]
    }


def _point(goal: Problem, config: ConfigRecord, seen: Observation) -> MeasuredPoint:
    models = (
        LoadFigures(**traffic.model_dump(), metrics=to_figures(readings))
        for traffic, readings in zip(seen.point.load, seen.readings, strict=True)
    )
    keeps = meets_constraints(goal, seen.readings)
    return MeasuredPoint(trial=config.name, settings=config.settings, models=tuple(models), meets_constraints=keeps)
