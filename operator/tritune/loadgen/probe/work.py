"""From a task to its report, whatever the server."""

from collections.abc import Sequence

from tritune.loadgen.probe import answers, report, warming
from tritune.loadgen.probe.client import Client
from tritune.loadgen.probe.requests import Request
from tritune.loadgen.probe.task import Task


def carry_out(client: Client, task: Task, requests: Sequence[Request]) -> str:
    return report.encode((answers.collect if task.wants_answers else warming.run)(client, task, requests))
