"""Poisson arrivals from a client that shares nothing with perf_analyzer or tritune."""

import asyncio
import random
import time

import numpy as np
from tritonclient.grpc import InferInput
from tritonclient.grpc.aio import InferenceServerClient


async def p99_ms(address: str, model: str, rate: float, *, seconds: float, seed: int) -> float:
    """For a model whose input is `x`, four floats. A request's latency runs from when it was due."""
    x = InferInput("x", [1, 4], "FP32").set_data_from_numpy(np.zeros((1, 4), np.float32))
    rng = random.Random(seed)
    # Given their number, Poisson arrivals are uniform. So the run has exactly the rate that it is to show.
    moments = sorted(rng.uniform(0, seconds) for _ in range(round(rate * seconds)))
    async with InferenceServerClient(address) as client:

        async def latency(due: float) -> float:
            await client.infer(model, [x])
            return time.monotonic() - due

        await asyncio.gather(*(latency(0) for _ in range(8)))
        began, requests = time.monotonic(), []
        for moment in moments:
            await asyncio.sleep(began + moment - time.monotonic())
            requests.append(asyncio.create_task(latency(began + moment)))
        return 1000 * float(np.percentile(await asyncio.gather(*requests), 99))
