"""Why a config won, what limits it, and how to repeat its measurement."""

from collections.abc import Iterator

from tritune.api.job import ProfileJob
from tritune.report import formatting
from tritune.report.analysis.bottlenecks import bottlenecks
from tritune.report.analysis.rivals import why_it_lost
from tritune.report.analysis.study import BASELINE, WINNER, ConfigRecord, Study, state, studies
from tritune.report.record import NothingToReport, Record
from tritune.report.sections import capacity, changes, checks, repeat, summary, tables
from tritune.search.ranking import SMALLEST_GAIN, rank_key

_TITLES: dict[tuple[str, ...], str] = {(WINNER,): "Why it won", (WINNER, BASELINE): "Why the baseline stays"}


def explanation(record: Record, programs: repeat.Programs | None = None) -> str:
    job, found = record.job, studies(record)
    if not any(study.lead for study in found):
        raise NothingToReport(f"{job.metadata.name} has no measured config to explain. {state(job)}")
    blocks = list(summary.notices(job, found))
    for study in found:
        blocks.append(f"{study.search.model}: {summary.verdict(job, study)}")
        if study.lead:
            blocks += _blocks(job, study, study.lead, programs or {})
    if job.status.warnings:
        blocks.append(_section("Warnings", *(f"{note.reason}: {note.message}" for note in job.status.warnings)))
    return formatting.printable("\n\n".join(blocks)) + "\n"


def _blocks(job: ProfileJob, study: Study, lead: ConfigRecord, programs: repeat.Programs) -> Iterator[str]:
    yield _section(
        _TITLES.get(lead.roles, f"The {lead.roles[0]}"),
        *(f"The goal for {target.name}: {formatting.goal(target)}." for target in study.goal.targets),
        *_comparisons(study, lead),
        *filter(None, [summary.passed_gate(study)]),
        "",
        tables.plain(tables.top(study)),
        *(["", tables.plain(members)] if (members := tables.members_at_best(lead)) else []),
    )
    if table := changes.before_and_after(study):
        yield _section("Before and after", tables.plain(table))
    if table := changes.contributions(study):
        yield _section("What each change contributed", changes.caption(study), "", tables.plain(table))
    for title, entries in (
        ("What was sent", summary.sent(study)),
        ("Checks", checks.made(study)),
        ("Rejected configs", checks.rejected(study)),
    ):
        if entries:
            yield _section(title, *(f"{name}: {text}" for name, text in entries))
    if plans := capacity.table(study):
        yield _section("Capacity", capacity.caption(job.spec, study), "", tables.plain(plans))
    said = [f"{note.reason}: {note.message}" for note in bottlenecks(study)]
    yield _section("What limits it", *said or ["Its figures do not tell."])
    script = repeat.commands(job.spec, study, lead, programs)
    if script is None:
        yield _section("To repeat the measurement", f"The commands were in the trial {lead.name}, which is gone.")
        return
    server = study.search.server
    if server and server.image_digest:
        where = f"Run this with the programs of {server.image}, on the same kind of node"
    else:
        where = "Run this in the job file's folder"
    secrets = repeat.withheld(job.spec)
    first = f", with {', '.join(secrets)} set" if secrets else ""
    # Not indented, which would change a quoted value that spans lines.
    yield f"{_section('To repeat the measurement', f'{where}{first}. It works on a copy of the models.')}\n\n{script}"


def _comparisons(study: Study, lead: ConfigRecord) -> Iterator[str]:
    if study.baseline and study.baseline is not lead:
        for before, after in zip(study.baseline.settings, lead.settings, strict=False):
            if before != after and study.is_llm:
                yield f"It gives {after.name} {formatting.settings(after, of_an_llm=True)}."
            elif before != after:
                yield f"It takes {after.name} from {formatting.settings(before)} to {formatting.settings(after)}."
    rival = next((c for c in study.configs if c is not lead and BASELINE not in c.roles and c.best), None)
    if not (rival and rival.best and lead.best):
        return
    own, other = (rank_key(study.goal, seen.readings) for seen in (lead.best, rival.best))
    if why := why_it_lost(study, rival):
        yield f"Config {rival.number} did not win ({why})."
    elif not other.keeps_constraints:
        yield f"Config {rival.number} breaks a constraint: {formatting.broken(study.goal, rival.best.readings)}."
    elif other.completeness == own.completeness:
        said = f"Config {rival.number}, the next best, is {formatting.ratio(other, own)} as good on the objectives."
        close = other.score > own.score - SMALLEST_GAIN
        yield said + " That is close enough that noise may have decided between them." * close


def _section(title: str, *lines: str) -> str:
    return "\n".join((title, *(f"  {part}".rstrip() for line in lines for part in line.split("\n"))))
