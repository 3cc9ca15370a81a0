"""python -m tritune.loadgen.probe TASK INPUTS REPORT"""

import asyncio
import json
import shutil
import sys
from pathlib import Path

from tritune.loadgen.generator import SURVEY
from tritune.loadgen.probe import requests
from tritune.loadgen.probe.grpc_client import GrpcClient
from tritune.loadgen.probe.task import Task
from tritune.loadgen.probe.work import carry_out


def main(task_json: str, inputs: str, report: str) -> None:
    if task_json == SURVEY:
        shutil.copyfile(inputs, report)
        return
    task = Task(**json.loads(task_json))
    with asyncio.Runner() as runner:
        every = requests.read(Path(inputs))
        text = carry_out(
            GrpcClient(task, runner), task, every if task.purpose == "fill" else requests.chosen(every, task.requests)
        )
    Path(report).write_text(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
