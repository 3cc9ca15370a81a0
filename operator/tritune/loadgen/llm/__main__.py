"""python -m tritune.loadgen.llm TASK SCRIPT REPORT

Draws fresh prompts, has perf_analyzer send them, and reduces its export file, which takes 130 bytes for each token.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tritune.loadgen import arrivals
from tritune.loadgen.generator import ANALYZER_VARIABLE
from tritune.loadgen.llm import export, figures
from tritune.loadgen.llm.generator import REPORT
from tritune.loadgen.llm.schedule import schedule
from tritune.loadgen.llm.task import Task
from tritune.triton.inputs.llm_requests import COUNT_INPUT, COUNT_OUTPUT, Script
from tritune.triton.inputs.render import write_prompts


def main(task_json: str, script_file: str, report_file: str) -> int:
    task, script = Task.model_validate_json(task_json), Script.model_validate_json(Path(script_file).read_bytes())
    plan, names = schedule(task, script), {tensor.name for tensor in script.plan.tensors}
    with TemporaryDirectory(dir=".") as folder:
        requests, gaps, exported = (Path(folder, name) for name in ("requests.json", "gaps.txt", "export.json"))
        write_prompts(script.plan, plan.requests, requests)
        gaps.write_text(arrivals.as_text(plan.gaps or ()))
        level = task.traffic.concurrency
        flags = {
            "-m": task.traffic.name,
            "-x": task.version,
            "-i": "grpc",
            "-u": task.address,
            "--input-data": requests,
            **({"--request-intervals": gaps} if plan.gaps else {"--concurrency-range": f"{level}:{level}"}),
            # Time windows would drop the requests that have not ended, which are the slow ones.
            "--request-count": len(plan.requests),
            # Each thread would get its own share of the count, and they would run dry one by one.
            "--max-threads": 1,
            "--profile-export-file": exported,
        }
        command = [*shlex.split(os.environ.get(ANALYZER_VARIABLE, "perf_analyzer")), "--streaming", "--async"]
        code = subprocess.run(
            [*command, *(str(word) for flag in flags.items() for word in flag), *task.args]
        ).returncode
        if code or not exported.exists():
            return 128 - code if code < 0 else code or 1
        text = exported.read_text(encoding="utf-8", errors="replace")
    streams = export.streams(text, counts_input=COUNT_INPUT in names, counts_output=COUNT_OUTPUT in names)
    if len(streams) < len(plan.requests):
        print(f"Only {len(streams)} of {len(plan.requests)} requests were answered with a token in text_output.")
        return 1
    Path(report_file).write_bytes(REPORT.dump_json(figures.report(task, plan, streams)))
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
