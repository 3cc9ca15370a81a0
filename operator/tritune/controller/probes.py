"""/healthz and /readyz."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web

PORT = 8080


@asynccontextmanager
async def serving(is_ready: Callable[[], bool]) -> AsyncIterator[None]:
    """Alive means that the event loop answers: a dead watch or a lost lease ends the process by itself."""

    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def ready(_: web.Request) -> web.Response:
        return web.Response(text="ok") if is_ready() else web.Response(status=503, text="no answer from the API server")

    app = web.Application()
    app.add_routes([web.get("/healthz", alive), web.get("/readyz", ready)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, port=PORT).start()
        yield
    finally:
        await runner.cleanup()
