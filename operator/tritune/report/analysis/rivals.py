"""Why a config that reads better than the winner did not win."""

from tritune.api.metrics import Metric
from tritune.report import formatting
from tritune.report.analysis import history
from tritune.report.analysis.study import WINNER, ConfigRecord, Study
from tritune.search.evidence import averaged
from tritune.search.ranking import objective_shares, rank_key
from tritune.search.steps import Observation


def why_it_lost(study: Study, config: ConfigRecord) -> str:
    """Empty if its figures say why."""
    if rejection := next((each for each in study.search.rejected or () if each.trial == config.name), None):
        return f"rejected: {rejection.reason}"
    lead = study.lead
    if not (lead and WINNER in lead.roles and lead is not config and lead.best and config.best):
        return ""
    if rank_key(study.goal, config.best.readings) <= rank_key(study.goal, lead.best.readings):
        return ""
    if again := _mean(config, "Soak") or _mean(config, "Confirm"):
        if broken := formatting.broken(study.goal, again.readings):
            return f"measured again, {broken}"
        return f"measured again, it gave {_figure(study, again)}, and was not surely better"
    searched = _mean(lead, "Search")
    if searched and rank_key(study.goal, searched.readings) >= rank_key(study.goal, config.best.readings):
        return f"a short reading; in its own short readings the winner gave {_figure(study, searched)}"
    return "a short reading, never confirmed; it may be better, or only a lucky one"


def _mean(config: ConfigRecord, purpose: str) -> Observation | None:
    """Of its readings for that stage or check, at its best load."""
    entries = [entry for entry in config.at_best if purpose in (entry.stage, entry.check) and not entry.failure]
    return averaged([history.summarised(config.settings, entry.models) for entry in entries]) if entries else None


def _figure(study: Study, seen: Observation) -> str:
    target, metric, _ = next(iter(objective_shares(study.goal)))
    metric = metric if metric in seen.readings[target] else Metric.THROUGHPUT
    return formatting.quantity(metric, seen.readings[target][metric])
