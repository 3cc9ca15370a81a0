"""The POSIX shell script that runs perf_analyzer in a load pod, and the reading of what it prints.

The results travel in the pod's log, which can be followed: the pod's status would tell of them a second later.
"""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from tritune.loadgen.generator import INPUT_FILE, KILLED, REPORT_FILE, LoadCall, LoadOutput

MAX_LOG_BYTES = 256 * 1024
WATCH_SECONDS = 0.2

# The perf_analyzer of NVIDIA's later images is a script that starts the program, so a peak counts children too.
_FUNCTIONS = f"""\
peak() {{
  while read -r name size rest; do
    if [ "$name" = VmHWM: ]; then kb=$((kb + size)); fi
  done <"/proc/$1/status"
  children=
  read -r children <"/proc/$1/task/$1/children"
  for child in $children; do peak "$child"; done
}}
watch() {{
  while sleep {WATCH_SECONDS} && kill -0 "$1"; do
    kb=0
    peak "$1"
    if [ "$kb" -gt "${{most:=0}}" ]; then most=$kb && echo "$kb" >>peak; fi
    if [ "$kb" -gt "$2" ]; then kill -9 "$1"; fi
  done
}}
call() {{
  n=$1 limit=$2 inputs=$3
  shift 3
  mkdir -p "call-$n" && cd "call-$n" && ln -s "$inputs" {INPUT_FILE} || exit
  echo "started $n"
  $program "$@" >log 2>&1 &
  pid=$!
  watch "$pid" "$limit" >/dev/null 2>&1 &
  wait "$pid" 2>/dev/null
  echo "ended $n $?"
  if [ -f peak ]; then echo "peak $n $(tail -n 1 peak)"; fi
}}
put() {{
  mkdir -p "call-$1" && printf %s "$3" >"call-$1/$2" || exit
}}
show() {{
  if [ -f "call-$1/$2" ]; then {{ tail -c {MAX_LOG_BYTES} "call-$1/$2"; echo; }} | sed "s/^/$3 $1 /"; fi
}}
finish() {{
  trap '' USR1
  for n in $calls; do show "$n" log log; show "$n" {REPORT_FILE} report; done
  sed -n 's/^nr_/cpu nr_/p' /sys/fs/cgroup/cpu.stat /sys/fs/cgroup/cpu/cpu.stat 2>/dev/null
  echo finished
  exit 0
}}
trap finish USR1
trap 'exit 143' TERM
"""


def load_command(calls: Sequence[LoadCall], inputs: Sequence[str], deadline: float) -> list[str]:
    """The calls' words are arguments that the script refers to by position, so the shell never parses them.

    At the deadline the script exits, and the end of its container kills whatever still runs.
    """
    program = f"python -m {calls[0].module}" if calls[0].module else "perf_analyzer"
    lines = [
        f"program='{program}'",
        f"calls='{' '.join(map(str, range(len(calls))))}' running=",
        f"(sleep {math.ceil(deadline)}; kill -USR1 $$) >/dev/null 2>&1 &",
    ]
    words: list[str] = []
    for number, (call, path) in enumerate(zip(calls, inputs, strict=True)):
        for file in call.files:
            words += file
            lines.append(f'put {number} "${{{len(words) - 1}}}" "${{{len(words)}}}"')
        first = len(words) + 1
        words += [path, *call.args]
        references = " ".join(f'"${{{position}}}"' for position in range(first, len(words) + 1))
        lines += [f"call {number} {call.needs.memory_limit // 1024} {references} &", 'running="$running $!"']
    return ["sh", "-c", _FUNCTIONS + "\n".join([*lines, "wait $running", "finish"]), "sh", *words]


@dataclass
class Transcript:
    """A load pod's log, read with the kubelet's timestamps."""

    finished: float | None = None
    stray: list[str] = field(default_factory=list)
    """What the shell itself said."""
    cpu_stat: str = ""
    """Its cgroup's counts. The pod is gone before the kubelet would have read them."""
    _times: dict[tuple[str, int], float] = field(default_factory=dict)
    _texts: dict[tuple[str, int], list[str]] = field(default_factory=lambda: defaultdict(list))

    def read(self, line: str) -> None:
        stamp, _, text = line.partition(" ")
        try:
            moment = datetime.fromisoformat(stamp).timestamp()
        except ValueError:  # the kubelet reports its own trouble in the stream
            self.stray.append(line)
            return
        match text.split(" ", 2):
            case ["finished"]:
                self.finished = moment
            case ["cpu", name, count]:
                self.cpu_stat += f"{name} {count}\n"
            case [("started" | "ended" | "log" | "report" | "peak") as kind, number, *rest] if number.isdecimal():
                self._times[kind, int(number)] = moment
                self._texts[kind, int(number)] += rest
            case _:
                self.stray.append(text)

    def output(self, number: int) -> LoadOutput | None:
        """None if the call never started, or the script has not finished."""
        if self.finished is None or ("started", number) not in self._times:
            return None
        codes = [code for code in self._texts["ended", number] if code.isdecimal()]
        peaks = [1024 * int(size) for size in self._texts["peak", number] if size.isdecimal()]
        return LoadOutput(
            exit_code=int(codes[0]) if codes else None,
            log="\n".join(self._texts["log", number]),
            report="\n".join(self._texts["report", number]),
            started=self._times["started", number],
            ended=self._times.get(("ended", number), self.finished),
            peak_memory=max(peaks, default=None),
        )

    def killed(self, number: int) -> LoadOutput:
        """For a call whose whole container was killed."""
        now = time.time()
        return LoadOutput(KILLED, "", "", self._times.get(("started", number), now), now)
