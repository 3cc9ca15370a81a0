"""The summary as GitHub's Markdown, for a pull request."""

import re
from collections.abc import Iterator

from tritune.api.comparison import ProfileComparison
from tritune.api.job import ProfileJob
from tritune.report import formatting
from tritune.report.analysis.bottlenecks import bottlenecks
from tritune.report.analysis.study import Study, studies
from tritune.report.record import Record
from tritune.report.sections import capacity, changes, checks, diff, ranking, rollout, summary, tables
from tritune.report.sections.tables import Table

_MARK_UP = re.compile(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])")
_WORD = re.compile(r"([^\s`|\\]+)")
# GitHub finds mentions, references, links and emoji after it has read the escapes, and leaves only code alone.
_LIVE = re.compile(r"@\w|#\d|\bGH-\d|://|\bwww\.|:(?!\d\d:)[\w+-]{1,50}:", re.I)
_LIST_MARK = re.compile(r"^(\d{0,9})([-+.)])(?= |-- *$|$)")


def text(record: Record) -> str:
    job, found = record.job, studies(record)
    blocks = [f"## tritune: {_escaped(job.metadata.name)}"]
    blocks += (f"> {_paragraph(notice)}" for notice in summary.notices(job, found))
    for study in found:
        blocks += _blocks(job, study)
    if job.status.warnings:
        blocks += ["### Warnings", "\n".join(_item(note.reason, note.message) for note in job.status.warnings)]
    for step in rollout.steps(job):
        blocks += [f"### {step.title}", _paragraph(step.words), _fenced(step.commands, "sh")]
    return formatting.printable("\n\n".join(filter(None, blocks))) + "\n"


def comparison_text(comparison: ProfileComparison) -> str:
    blocks = [f"## tritune: {_escaped(comparison.metadata.name)}", f"**{_escaped(ranking.verdict(comparison))}**"]
    blocks += [_paragraph(ranking.saving(comparison))]
    if comparison.status.ranking:
        blocks += [_table(ranking.table(comparison)), _paragraph(ranking.method(comparison))]
    for title, entries in (
        ("Pairs that cannot win", ranking.setbacks(comparison)),
        ("Warnings", ranking.doubts(comparison)),
    ):
        if entries:
            blocks += [f"### {title}", "\n".join(_item(*entry) for entry in entries)]
    return formatting.printable("\n\n".join(filter(None, blocks))) + "\n"


def _blocks(job: ProfileJob, study: Study) -> Iterator[str]:
    yield f"### {_escaped(study.search.model)}"
    sentence, _, log = summary.verdict(job, study).partition("\n")
    yield f"**{_escaped(sentence.strip())}**"
    yield log and _fenced(log, "text")
    yield _paragraph(summary.passed_gate(study))
    goals = [_item(f"Goal for {target.name}", formatting.goal(target)) for target in study.goal.targets]
    yield "\n".join([*goals, *(_item(f"Sent to {name}", words) for name, words in summary.sent(study))])
    if study.lead:
        yield _table(tables.top(study))
        members = tables.members_at_best(study.lead)
        yield _table(members) if members else ""
        yield _table(table) if (table := changes.before_and_after(study)) else ""
        if table := changes.contributions(study):
            yield from (_paragraph(changes.caption(study)), _table(table))
        if plans := capacity.table(study):
            yield from (_paragraph(capacity.caption(job.spec, study)), _table(plans))
        yield _fenced(patch, "diff") if (patch := diff.of_study(study)) else ""
    for title, entries in (("Checks:", checks.made(study)), ("Rejected configs:", checks.rejected(study))):
        if entries:
            yield from (title, "\n".join(_item(*entry) for entry in entries))
    if found := bottlenecks(study):
        yield "What limits it:"
        yield "\n".join(_item(note.reason, note.message) for note in found)
    if facts := summary.facts(job, study):
        yield "<details><summary>What was tuned, where, and at what cost</summary>"
        yield "\n".join(_item(*fact) for fact in facts)
        yield "</details>"


def _escaped(text: str) -> str:
    """On one line. An underscore inside a word is no mark-up."""
    parts = _WORD.split(text.strip(" "))
    shown = (f"`{part}`" if _LIVE.search(part) else _MARK_UP.sub(r"\\\g<0>", part) for part in parts)
    return "".join(shown).replace("\n", "<br>")


def _paragraph(text: str) -> str:
    """At the start of a block, more is mark-up."""
    return _LIST_MARK.sub(r"\1\\\2", _escaped(text))


def _item(name: str, value: str) -> str:
    return f"- {_paragraph(name)}: {_escaped(value)}"


def _fenced(text: str, language: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _table(table: Table) -> str:
    rule = ["---" if index < table.text_columns else "---:" for index in range(len(table.headings))]
    return "\n".join(f"| {' | '.join(map(_escaped, row))} |" for row in (table.headings, rule, *table.rows))
