"""Load the user's own config, check the job against it, and send it real requests."""

from dataclasses import replace

from tritune.api.metrics import to_figures
from tritune.api.reasons import Failure, Reason
from tritune.triton.figures import Activity
from tritune.tuning.blame import Blame, Circumstances, blame
from tritune.tuning.context import Context, Next
from tritune.tuning.measurement.quality_checks import of_an_idle_server
from tritune.tuning.measurement.trial_runner import TrialRunner
from tritune.tuning.preflight import planning
from tritune.tuning.records.trial_history import TrialHistory


async def preflight(context: Context) -> Next:
    job, session, progress = context.job, context.session, context.progress
    planning.check_spec(job.spec, context.models)
    server = await session.server()
    await progress.enter(Reason.PREFLIGHT, f"Loading {progress.label} and checking its inputs.")
    progress.record(server=server.facts)
    if server.facts.gpus:
        _, observed = await server.observe((), deadline=session.timeout, need_host_memory=False)
        idle = Activity(observed.samples).of_server()
        progress.record(idle=to_figures(idle) or None)
        await progress.warn(of_an_idle_server(idle))
    workload, notes = await planning.discover(session, job.spec, context.models)
    await progress.warn(notes)
    if context.reference:
        problem = replace(workload.problem, pass_mark=context.reference.pass_mark(workload.problem))
        workload = replace(workload, problem=problem)
    trials = TrialHistory(context.store, await context.store.trials(), workload, job=job.metadata.name, run=context.run)
    context.workload, context.trials, context.runner = workload, trials, TrialRunner(session, workload, trials)
    try:
        await context.runner.measurer.warm(workload.problem.baseline)
    except Failure as failure:
        if blame(failure, Circumstances(in_preflight=True)) is not Blame.INPUTS:
            raise
        fields = " or ".join(f"{field}.inputs" for field in context.models)
        fix = f"Give values that it accepts in {fields}: a shape, and one of constant, range, text or file."
        message = f"{progress.label} refused its first requests. {failure.message}\n{fix}"
        raise Failure(Reason.INPUT_REJECTED, message) from failure
    return Next.STAGE
