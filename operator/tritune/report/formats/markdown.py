"""The summary as GitHub's Markdown, for a pull request."""

import re
from collections.abc import Iterator

from tritune.api.job import ProfileJob
from tritune.report import formatting
from tritune.report.analysis.bottlenecks import bottlenecks
from tritune.report.analysis.study import Study, studies
from tritune.report.record import Record
from tritune.report.sections import capacity, checks, diff, summary, tables
from tritune.report.sections.tables import Table


def text(record: Record) -> str:
    job, found = record.job, studies(record)
    blocks = [f"## tritune: {_escaped(job.metadata.name)}"]
    blocks += (f"> {_escaped(notice)}" for notice in summary.notices(job, found))
    for study in found:
        blocks += _blocks(job, study)
    if job.status.warnings:
        blocks += ["### Warnings", "\n".join(_item(note.reason, note.message) for note in job.status.warnings)]
    return formatting.printable("\n\n".join(filter(None, blocks))) + "\n"


def _blocks(job: ProfileJob, study: Study) -> Iterator[str]:
    yield f"### {_escaped(study.search.model)}"
    sentence, _, log = summary.verdict(job, study).partition("\n")
    yield f"**{_escaped(sentence.strip())}**"
    yield log and _fenced(log, "text")
    yield _escaped(summary.passed_gate(study))
    yield "\n".join(_item(f"Goal for {target.name}", formatting.goal(target)) for target in study.goal.targets)
    if study.lead:
        yield _table(tables.top(study))
        members = tables.members_at_best(study.lead)
        yield _table(members) if members else ""
        if plans := capacity.table(study):
            yield from (_escaped(capacity.caption(job.spec, study)), _table(plans))
        changes = diff.of_study(study)
        yield _fenced(changes, "diff") if changes else ""
    for title, entries in (("Checks:", checks.made(study)), ("Rejected configs:", checks.rejected(study))):
        if entries:
            yield from (title, "\n".join(_item(*entry) for entry in entries))
    if found := bottlenecks(study):
        yield "What limits it:"
        yield "\n".join(_item(note.reason, note.message) for note in found)
    if facts := summary.facts(study):
        yield "<details><summary>Hardware, versions and cost</summary>"
        yield "\n".join(_item(*fact) for fact in facts)
        yield "</details>"


def _escaped(text: str) -> str:
    """On one line. An underscore inside a word is no mark-up."""
    return re.sub(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text).replace("\n", "<br>")


def _item(name: str, value: str) -> str:
    return f"- {_escaped(name)}: {_escaped(value)}"


def _fenced(text: str, language: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _table(table: Table) -> str:
    rule = ["---" if index < table.text_columns else "---:" for index in range(len(table.headings))]
    return "\n".join(f"| {' | '.join(map(_escaped, row))} |" for row in (table.headings, rule, *table.rows))
