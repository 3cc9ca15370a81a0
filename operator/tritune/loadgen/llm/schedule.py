"""Which requests one run sends, and when."""

import random
from typing import NamedTuple

from tritune.api.llm import Llm
from tritune.loadgen import arrivals
from tritune.loadgen.llm.task import Task
from tritune.triton.inputs import prompts
from tritune.triton.inputs.llm_requests import Script

WARMING_TOKENS = 4


class Schedule(NamedTuple):
    requests: list[tuple[str, int]]
    """Each prompt, with the tokens of its answer."""
    lead_in: int
    gaps: list[int] | None = None
    """In microseconds, before each request. None under a concurrency."""


def schedule(task: Task, script: Script) -> Schedule:
    llm, traffic = script.plan.llm or Llm(), task.traffic
    if not task.requests:
        texts = (prompts.longest(llm, script.prompts, task.seed + place) for place in range(traffic.concurrency))
        return Schedule([(text, WARMING_TOKENS) for text in texts], 0)
    if traffic.request_rate:
        lead_in, measured = (_gaps(task, script, count) for count in (task.lead_in, task.requests))
        parts = (
            prompts.drawn(llm, script.prompts, len(gaps), task.seed + n) for n, gaps in enumerate((lead_in, measured))
        )
        return Schedule([request for part in parts for request in part], len(lead_in), lead_in + measured)
    # Requests that start together and are equally long would stay in step for ever. No prompt would then be read while
    # others are answered, which flatters the inter-token latency. So the first round ends at evenly spread moments.
    count = traffic.concurrency
    shares = random.Random(task.seed).sample(range(1, count + 1), count)
    first = zip(prompts.drawn(llm, script.prompts, count, task.seed), shares, strict=True)
    # The last round only keeps the engine full until the measured ones have ended.
    rest = prompts.drawn(llm, script.prompts, task.requests + count - 1, task.seed + 1)
    return Schedule([(text, max(tokens * share // count, 1)) for (text, tokens), share in first] + rest, count)


def _gaps(task: Task, script: Script, count: int) -> list[int]:
    rate = task.traffic.level
    if not task.traffic.is_random:
        return [round(1e6 / rate)] * max(count, 1)
    pattern = arrivals.Pattern.of(script.plan.arrivals, script.gaps)
    return arrivals.gaps(rate, count / rate, task.seed + count, pattern)
