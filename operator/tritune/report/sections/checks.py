"""The checks that were made of a result, and the configs that were rejected, each as a title and a text."""

from tritune.report import formatting
from tritune.report.analysis.study import Study


def made(study: Study) -> list[tuple[str, str]]:
    checks = study.results[0].checks if study.results else None
    return [(check.name, f"{check.result}. {check.message}") for check in checks or ()]


def in_a_line(study: Study) -> str:
    checks = study.results[0].checks if study.results else None
    return ", ".join(f"{check.name} {check.result.lower()}" for check in checks or ())


def rejected(study: Study) -> list[tuple[str, str]]:
    return [
        (
            each.reason,
            f"{'; '.join(formatting.candidate(each.settings, study.goal))}: "
            + f"it failed the {each.check} check. " * bool(each.check)
            + each.message,
        )
        for each in study.search.rejected or ()
    ]
