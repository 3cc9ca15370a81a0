"""Runs perf_analyzer in the server's own pod, where the two share /dev/shm: `python -m tritune.runtime.sidecar`.

It takes orders only with the server's key, whose holder can already have Triton run any code.
"""

import asyncio
import hmac
import os
import signal
import socket
from pathlib import Path
from tempfile import gettempdir

from aiohttp import web

from tritune.api.part import Part
from tritune.api.reasons import Failure
from tritune.api.results import Note
from tritune.loadgen.generator import LoadCall, LoadOutput
from tritune.runtime.local.generator import Generators, with_key
from tritune.runtime.local.server import RenderedInputs
from tritune.runtime.local.toolchain import Program
from tritune.triton.server_flags import KEY_HEADER

PORT = 8003
KEY_VARIABLE = "TRITUNE_KEY"
INPUT_FILES = "/input-files"
MAX_ORDER_BYTES = 16 * 2**20
_CPU_STATS = (Path("/sys/fs/cgroup/cpu.stat"), Path("/sys/fs/cgroup/cpu/cpu.stat"))


class Order(Part):
    calls: tuple[LoadCall, ...]
    deadline: float


class Answer(Part):
    outputs: tuple[LoadOutput, ...] = ()
    failure: Note | None = None
    cpu_stats: tuple[str, str] = ("", "")
    """The container's counts before and after."""


def application(key: str, perf_analyzer: Program, scratch: Path, input_files: Path) -> web.Application:
    generators, rendered = Generators(with_key(perf_analyzer, key), scratch, ()), RenderedInputs(input_files, scratch)

    async def run(request: web.Request) -> web.Response:
        if not hmac.compare_digest(request.headers.get(KEY_HEADER, "").encode(errors="replace"), key.encode()):
            raise web.HTTPForbidden
        order = Order.model_validate_json(await request.read())
        try:
            inputs = [await rendered.of(call.inputs) for call in order.calls]
            before = _cpu_stat()
            outputs = await generators.run(order.calls, inputs, order.deadline)
            answer = Answer(outputs=tuple(outputs), cpu_stats=(before, _cpu_stat()))
        except Failure as failure:
            answer = Answer(failure=Note(reason=failure.reason, message=failure.message))
        return web.json_response(text=answer.model_dump_json().replace(key, "<key>"))

    app = web.Application(client_max_size=MAX_ORDER_BYTES)
    app.router.add_post("/", run)
    return app


def _cpu_stat() -> str:
    return next((path.read_text() for path in _CPU_STATS if path.exists()), "")


async def _serve() -> None:
    key, scratch = os.environ[KEY_VARIABLE], Path(gettempdir())
    app = application(key, Program(("perf_analyzer",), {}), scratch, Path(INPUT_FILES))
    # A load stops when its order is hung up on, as when the operator is restarted.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
    await runner.setup()
    both = socket.has_dualstack_ipv6()
    listener = socket.create_server(("", PORT), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both)
    await web.SockSite(runner, listener).start()
    stopped = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
    await stopped.wait()


if __name__ == "__main__":
    asyncio.run(_serve())
