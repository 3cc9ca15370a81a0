"""What tuning changed in the configs, as a unified diff."""

import difflib
from collections.abc import Mapping

from tritune.report.analysis.history import texts_of
from tritune.report.analysis.study import Study, has_own_result, state, studies
from tritune.report.record import NothingToReport, Record


def config_diff(record: Record) -> str:
    """From the baseline to the published configs; empty if every baseline was kept."""
    status = record.job.status
    after = texts_of(status.best.models) if status.best else {}
    if not after:
        raise NothingToReport(f"{record.job.metadata.name} has no best config. {state(record.job)}")
    before = texts_of(status.baseline.models) if status.baseline else {}
    if has_own_result(record.job):
        # A baseline that failed has no result, and its trial still has its text.
        baselines = filter(None, (study.baseline for study in studies(record)))
        before = {name: text for config in baselines for name, text in config.texts.items()} | before
    if unknown := [name for name in after if name not in before]:
        fix = "Compare the best config with your own file."
        raise NothingToReport(f"The baseline of {unknown[0]} could not be measured, and its trial is gone. {fix}")
    return _unified(before, after)


def of_study(study: Study) -> str | None:
    """From the baseline to the study's lead; None if either's text is not known."""
    if study.lead and study.baseline and study.lead.texts and study.baseline.texts:
        return _unified(study.baseline.texts, study.lead.texts)
    return None


def _unified(before: Mapping[str, str], after: Mapping[str, str]) -> str:
    def lines(text: str) -> list[str]:
        # Not splitlines, which also breaks at characters that a quoted value may hold.
        return text.removesuffix("\n").split("\n")

    return "".join(
        f"{line}\n"
        for name, text in after.items()
        for line in difflib.unified_diff(
            lines(before[name]), lines(text), f"a/{name}/config.pbtxt", f"b/{name}/config.pbtxt", lineterm=""
        )
    )
