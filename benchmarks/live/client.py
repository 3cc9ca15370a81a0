"""Requests at given times, from a client that shares nothing with perf_analyzer or tritune."""

import asyncio
import random
import time
from collections.abc import Sequence

import numpy as np
from tritonclient.grpc import InferInput
from tritonclient.grpc.aio import InferenceServerClient


def poisson(rate: float, seconds: float, seed: int) -> list[float]:
    """Given their number, Poisson arrivals are uniform. So they have exactly the rate that they are to show."""
    rng = random.Random(seed)
    return sorted(rng.uniform(0, seconds) for _ in range(round(rate * seconds)))


async def p99_ms(address: str, model: str, rows: Sequence[int], moments: Sequence[float]) -> float:
    """For a model whose input is `x`, four floats a row. A request's latency runs from when it was due."""
    bodies = [InferInput("x", [n, 4], "FP32").set_data_from_numpy(np.zeros((n, 4), np.float32)) for n in rows]
    rng = random.Random(0)
    async with InferenceServerClient(address) as client:

        async def latency(body: InferInput, due: float) -> float:
            await client.infer(model, [body])
            return time.monotonic() - due

        await asyncio.gather(*(latency(bodies[0], 0) for _ in range(8)))
        began, requests, left = time.monotonic(), [], list[InferInput]()
        for moment in moments:
            left = left or rng.sample(bodies, len(bodies))
            await asyncio.sleep(began + moment - time.monotonic())
            requests.append(asyncio.create_task(latency(left.pop(), began + moment)))
        return 1000 * float(np.percentile(await asyncio.gather(*requests), 99))
