"""The picture of a running job that a terminal redraws."""

from collections.abc import Iterator

from rich import box
from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from tritune.report import formatting
from tritune.report.analysis.progress_estimate import estimate_progress
from tritune.report.analysis.study import Study, studies
from tritune.report.record import Record
from tritune.report.sections import tables

_BAR_WIDTH = 24
# More would push the bar off the screen.
_MOST_TABLES = 2


def picture(record: Record) -> RenderableType:
    return Group(*_parts(record))


def _parts(record: Record) -> Iterator[RenderableType]:
    measured = [study for study in studies(record) if study.lead]
    going = [study for study in measured if not study.search.stopped]
    yield from map(_table, (going or measured[-1:])[:_MOST_TABLES])
    status, ahead = record.job.status, estimate_progress(record)
    stage = (
        f"{status.reason}: {status.message}".partition("\n")[0] if status.reason else "Waiting for the job to start."
    )
    yield Text(formatting.printable(stage), no_wrap=True, overflow="ellipsis")
    said = [
        f"{ahead.measured} of at most {ahead.most}" if ahead.most > ahead.measured else f"{ahead.measured} measured"
    ]
    if status.spent and status.spent.seconds:
        said.append(f"{formatting.duration(status.spent.seconds)} spent")
    if ahead.seconds_left is not None:
        said.append(f"up to {formatting.duration(ahead.seconds_left)} left")
    line = Table.grid(padding=(0, 1))
    line.add_row(ProgressBar(ahead.most, ahead.measured, width=_BAR_WIDTH), Text(", ".join(said)))
    yield line


def _table(study: Study) -> Table:
    top = tables.top(study)
    columns = (
        Column(Text(heading), justify="left" if index < top.text_columns else "right", overflow="fold")
        for index, heading in enumerate(top.headings)
    )
    title = Text("\n" + formatting.printable(study.search.model), style="bold")
    table = Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for place, row in enumerate(top.rows):
        table.add_row(*(Text(formatting.printable(cell)) for cell in row), style=None if place else "green")
    return table
