"""/healthz, /readyz and /metrics."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

PORT = 8080


@asynccontextmanager
async def serving(is_moving: Callable[[], bool]) -> AsyncIterator[None]:
    """A dead watch or a lost lease ends the process by itself. Ready needs no lease, which the other pod may hold."""

    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok") if is_moving() else web.Response(status=503, text="the operator is stuck")

    app = web.Application()
    app.add_routes(
        [web.get("/healthz", health), web.get("/readyz", health), web.get("/metrics", make_aiohttp_handler())]
    )
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, port=PORT).start()
        yield
    finally:
        await runner.cleanup()
