"""From a task to its report, whatever the server."""

from collections.abc import Sequence

from tritune.loadgen.probe import answers, report, warming
from tritune.loadgen.probe.client import Client
from tritune.loadgen.probe.requests import Request
from tritune.loadgen.probe.task import Task


def carry_out(client: Client, task: Task, requests: Sequence[Request]) -> str:
    if task.purpose == "warm":
        return report.encode(warming.warm(client, task, requests[0]))
    return report.encode(answers.collect(client, task, requests))
