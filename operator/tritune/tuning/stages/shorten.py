"""Leave to Triton what the user's file leaves to it, if Triton then serves what was measured."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from tritune.api.reasons import Reason
from tritune.api.results import Note
from tritune.triton import config as configs
from tritune.triton.config import ModelConfig
from tritune.triton.fill_ins import as_written, serve_alike
from tritune.tuning.blame import StepFailure
from tritune.tuning.context import Context, Next
from tritune.tuning.measurement.server_session import ServerSession
from tritune.tuning.records import results


async def shorten(context: Context) -> Next:
    if context.verdict.best is None:
        return Next.STAGE
    workload, winner = context.workload, context.verdict.best.point.candidate
    sure, shortest = await asyncio.to_thread(lambda: (workload.published(winner), workload.shortest(winner)))
    short = {name: text for name, text in shortest.items() if text != sure[name]}
    if not short:
        return Next.STAGE
    proven = await served_as_measured(context.session, short, workload.configs(winner))
    context.session.retire()
    context.findings = results.with_best_texts(context.findings, {name: short[name] for name in proven})
    message = (
        "With only the tuned fields changed, Triton did not serve {!r} as it was measured. "
        "So its config also spells out what Triton had filled in."
    )
    doubtful = (name for name in short if name not in proven)
    await context.progress.warn([Note(reason=Reason.CONFIG_NOT_APPLIED, message=message.format(n)) for n in doubtful])
    return Next.STAGE


async def served_as_measured(
    session: ServerSession, texts: Mapping[str, str], measured: Mapping[str, ModelConfig]
) -> list[str]:
    """Loads the texts, and `measured` where there is none. Returns the models whose text means the same."""
    proven = []
    with suppress(StepFailure):
        await session.serve({}, fresh=False)
        gpus = (await session.server()).facts.gpus
        for name, config in measured.items():
            asked = configs.parse(texts[name]) if name in texts else config
            served = as_written(await session.load_model(name, asked), asked)
            if name in texts and serve_alike(served, config, gpus=gpus):
                proven.append(name)
    return proven
