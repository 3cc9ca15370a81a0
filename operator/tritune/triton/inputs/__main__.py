"""Renders a plan where the files are."""

import argparse
import sys
from pathlib import Path

from tritune.api.reasons import Failure
from tritune.triton.inputs.plan import InputPlan
from tritune.triton.inputs.render import render

BAD_INPUT = 2


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tritune.triton.inputs", description=__doc__)
    parser.add_argument("plan", type=Path, help="an InputPlan as JSON")
    parser.add_argument("out", type=Path, help="where to write perf_analyzer's data")
    parser.add_argument("files", type=Path, nargs="?", help="the folder of input files")
    arguments = parser.parse_args()
    try:
        render(InputPlan.model_validate_json(arguments.plan.read_bytes()), arguments.out, arguments.files)
    except Failure as failure:
        print(failure.message, file=sys.stderr)
        return BAD_INPUT
    return 0


if __name__ == "__main__":
    sys.exit(main())
