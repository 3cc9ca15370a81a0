"""Measure what the search asks for, until it has a verdict."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace

from tritune.api.reasons import Reason
from tritune.api.trial import Stage
from tritune.search.driver import next_step
from tritune.search.problem import Axis, ConfigAxes, Point, Problem, Target
from tritune.search.steps import Confirm, Estimate, Measure, Verdict
from tritune.tuning.context import Context
from tritune.tuning.measurement.windows import Effort
from tritune.tuning.verification.soak import soak_seconds

MOST_LOAD_STEPS = 16
"""The measurements of `best_load` before it confirms. They come on top of the budget."""


async def search(context: Context) -> None:
    label, baseline = context.progress.label, context.workload.problem.baseline
    # Published figures never come from the server on which their config was chosen.
    needs_a_new_server = not any(seen.confirming for seen in context.trials.history())
    while True:
        step = await context.next_step()
        if isinstance(step, Measure):
            tried = {step.point.candidate, *(seen.point.candidate for seen in context.trials.history())}
            if tried == {baseline}:
                await context.announce(Reason.BASELINE, f"Measuring {label} with its own config.")
            else:
                await context.announce(Reason.SEARCHING, f"Trying other configs for {label}.")
            await context.measure(step.point, "Search")
            needs_a_new_server = True
            continue
        if needs_a_new_server:
            context.session.start_afresh()
            needs_a_new_server = False
        if isinstance(step, Verdict):
            context.verdict = step
            return
        await context.announce(Reason.CONFIRMING, f"Measuring the winner and the baseline of {label} again.")
        await context.measure(step.point, "Confirm", Effort.to_confirm(step.point))


def load_problem(problem: Problem, point: Point, targets: Iterable[Target]) -> Problem:
    """The search for the best load of the point's config under other targets, with requests of the point's size."""
    configs = (
        replace(ConfigAxes.pinned(settings, sequence_batching=axes.sequence_batching), engine=axes.engine)
        for axes, settings in zip(problem.configs, point.candidate, strict=True)
    )
    sized = (
        replace(target, client_batch_size=Axis((traffic.client_batch_size,)))
        for target, traffic in zip(targets, point.load, strict=True)
    )
    return Problem(
        tuple(configs), tuple(sized), seed=problem.seed, gpus=problem.gpus, check_only=True, soaks=problem.soaks
    )


async def best_load(context: Context, problem: Problem, stage: Stage, reason: Reason, message: str) -> Verdict:
    """Solves a `load_problem`. It starts from the job's measurements, and resumes from those stored under `stage`."""
    candidate, trials = problem.baseline, context.trials
    own = (seen for seen in trials.history() if seen.point.candidate == candidate and not seen.failed)
    history = [replace(seen, inherited=True, confirming=False, soak=False) for seen in own]
    stored, remaining = trials.of_stage(candidate, stage), MOST_LOAD_STEPS
    while True:
        match step := await asyncio.to_thread(next_step, problem, history, remaining=remaining):
            case Measure(point):
                effort, seconds, remaining = Effort.SEARCH, 0.0, remaining - 1
            case Confirm(point):
                effort, seconds = Effort.to_confirm(point), 0
            case Verdict(best=Estimate(point=point)) if step.soak_lengths:
                effort, seconds = Effort.to_soak(point), step.soak_lengths * soak_seconds(context)
            case _:
                return step
        if seen := next((seen for seen in stored if seen.point == point), None):
            stored.remove(seen)
        else:
            await context.announce(reason, message)
            await context.measure(point, stage, effort, also_known=history, soak=seconds)
            seen = trials.of_stage(candidate, stage)[-1]
        history.append(replace(seen, confirming=not isinstance(step, Measure), soak=bool(seconds)))
