"""The server that a search holds, and the configs on it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Literal

from tritune.api.reasons import Failure, Reason
from tritune.api.results import Note, ServerFacts
from tritune.api.spec import Spec
from tritune.triton import config as configs
from tritune.triton import server_flags
from tritune.triton.config import ModelConfig
from tritune.triton.control import Control, ControlError
from tritune.triton.diagnosis import diagnose, is_hopeless
from tritune.tuning.budget import Meter
from tritune.tuning.records.redaction import Discretion, printable
from tritune.tuning.runtime import Ending, Runtime, Server, ServerEnded, ServerRequest

Scope = Literal["Config", "Load"]
# A crash shows in the pod's state a moment after the connection breaks.
_CRASH_SECONDS = 3
# How often the log is read during a load, for a failure that Triton never reports.
_LOOK_SECONDS = 5


class CandidateFailure(Failure):
    """A failure that may be the candidate's own, so that the search can go on without it."""

    def __init__(self, cause: Failure, scope: Scope) -> None:
        super().__init__(cause.reason, cause.message)
        self.scope: Scope = scope


@dataclass
class Held:
    """A running server, and what has been done to it."""

    server: Server
    control: Control
    facts: ServerFacts
    loaded: Mapping[str, str] | None = None
    """The config.pbtxt of each loaded model."""
    loads: int = 0
    log_before: str = ""
    """The log as it was before the present configs were loaded."""


class Bench:
    """Holds at most one server, so the old one is gone before the next starts. Make it in its search's task."""

    def __init__(
        self,
        runtime: Runtime,
        spec: Spec,
        meter: Meter,
        *,
        wait: Callable[[Note | None], Awaitable[None]],
        warn: Callable[[Iterable[Note]], Awaitable[None]],
    ) -> None:
        self.timeout = spec.server.load_timeout_seconds
        self._runtime, self._spec, self._meter = runtime, spec.server, meter
        self._discreet = Discretion(spec)
        self._wait, self._warn = wait, warn
        self._lacking: set[str] = set()
        self._gpu_product: str | None = None
        self._search = asyncio.current_task()
        self._exit = AsyncExitStack()
        self._held: Held | None = None

    @property
    def reused(self) -> bool:
        """Whether another config has been on the present server, and may have left it worse."""
        return self._held is not None and self._held.loads > 1

    async def hold(self) -> Held:
        if self._held is None:
            server = await self._start()
            self._meter.start(server.facts.gpus)
            self._held = Held(server, Control(server.grpc, server.key), server.facts)
            async with self.blaming(Reason.SERVER_CRASHED, "Starting Triton"):
                version = await self._held.control.version()
            server_flags.require_release(version, server_flags.OLDEST, "take a config through its load API")
            self._held.facts = server.facts.model_copy(
                update={"triton_version": version, "args": printable(server.facts.args or ())}
            )
            self._keep_to_one_gpu_product(server.facts)
            await self._warn(server.warnings)
        return self._held

    async def release(self) -> None:
        self._held = None
        try:
            await self._exit.aclose()
        finally:
            self._meter.stop()

    async def load(self, texts: Mapping[str, str], *, fresh: bool) -> bool:
        """Serve exactly these configs, members first. Returns whether they were not loaded before."""
        if self._held and self._held.loaded == texts:
            return False
        if self._held and self._held.loads:
            await (self.release() if fresh or not self._runtime.reuses_servers else self._clear(self._held))
        held = await self.hold()
        held.loads += 1
        for name, text in texts.items():
            config = configs.parse(text)
            _check_applied(config, await self.load_model(name, config))
        held.loaded = texts
        return True

    async def load_model(self, name: str, config: ModelConfig | None) -> ModelConfig:
        """Loads it with this config or the repository's, and returns the config that Triton then serves."""
        held = await self.hold()
        async with self.blaming(Reason.MODEL_LOAD_FAILED, f"Loading {name!r}"):
            loading = asyncio.create_task(held.control.load(name, config, timeout=self.timeout))
            try:
                while not (await asyncio.wait([loading], timeout=_LOOK_SECONDS))[0]:
                    if is_hopeless(await held.server.log()):
                        raise ControlError("")
                await loading
            finally:
                loading.cancel()
            return await held.control.served_config(name)

    @asynccontextmanager
    async def blaming(self, fallback: Reason, doing: str) -> AsyncIterator[None]:
        """Turns a refusal or silence of the control API into a failure with its cause."""
        try:
            yield
        except ControlError as error:
            raise await self.failure(str(error), fallback, "Config") from error
        except TimeoutError as error:
            raise await self.timed_out(doing, self.timeout, "Config") from error

    async def failure(self, error: str, fallback: Reason, scope: Scope) -> CandidateFailure:
        """The server may be stopped for it, and must be released next."""
        held = await self.hold()
        ending = await _ending(held.server, patience=_CRASH_SECONDS if _lost_connection(error) else 0)
        log = _since(held.log_before, await held.server.log())
        if ending is None and await held.server.lost_a_process_for_memory():
            ending = Ending(None, out_of_memory=True)
        return CandidateFailure(
            _diagnose(self._discreet.hide(error), self._discreet.hide(log), fallback, ending), scope
        )

    async def timed_out(self, doing: str, seconds: float, scope: Scope) -> CandidateFailure:
        advice = " If it needs longer, raise spec.server.loadTimeoutSeconds." if scope == "Config" else ""
        return await self.failure(f"{doing} took more than {seconds:.0f} s.{advice}", Reason.TIMED_OUT, scope)

    async def _clear(self, held: Held) -> None:
        held.loaded = None
        try:
            await held.control.unload_all(timeout=self.timeout)
            held.log_before = await held.server.log()
        except (ControlError, TimeoutError):
            await self.release()

    async def _start(self) -> Server:
        """Starts Triton, again without each optional flag that this release turns out to lack."""
        while True:
            ours = (server_flags.EXPLICIT_CONTROL, *self._known([server_flags.FAST_GAUGES]))
            args = (*ours, *(self._spec.args or ()))
            locks = self._known(server_flags.LOCKS)
            request = ServerRequest(args, locks, self._gpu_product, self._waiting, self._search)
            try:
                return await self._exit.enter_async_context(self._runtime.server(request))
            except ServerEnded as ended:
                flag = server_flags.unknown_flag(ended.log)
                if flag is None:
                    raise _diagnose("", self._discreet.hide(ended.log), Reason.SERVER_CRASHED, ended.ending) from ended
                if flag not in server_flags.OPTIONAL or flag in self._lacking:
                    fix = "Remove it from spec.server.args, or use a release that has it in spec.server.image."
                    raise Failure(Reason.UNSUPPORTED_VERSION, f"This Triton has no flag {flag}. {fix}") from ended
                self._lacking.add(flag)
                message = f"This Triton has no {flag} {server_flags.OPTIONAL[flag]}."
                await self._warn([Note(reason=Reason.FEATURE_MISSING, message=message)])

    def _known(self, flags: Iterable[str]) -> tuple[str, ...]:
        return tuple(flag for flag in flags if server_flags.name_of(flag) not in self._lacking)

    async def _waiting(self, note: Note | None) -> None:
        if note:
            self._meter.stop()
        elif self._held:
            self._meter.start(self._held.facts.gpus)
        await self._wait(note)

    def _keep_to_one_gpu_product(self, facts: ServerFacts) -> None:
        if self._gpu_product and facts.gpu_product != self._gpu_product:
            raise Failure(
                Reason.GPU_CHANGED,
                f"The search began on {self._gpu_product} and the next server got {facts.gpu_product}, so their "
                "figures cannot be compared. Name one product in spec.server.nodeSelector.",
            )
        self._gpu_product = facts.gpu_product


def _check_applied(asked: ModelConfig, served: ModelConfig) -> None:
    """Auto-completion may undo a setting, and would then do so in production too."""
    wanted, got = configs.settings_of(asked), configs.settings_of(served)
    for name in ("max_batch_size", "dynamic_batching", "instance_count"):
        if getattr(wanted, name) != getattr(got, name):
            message = (
                f"Triton serves {asked.name!r} with {name} {getattr(got, name)} and not {getattr(wanted, name)}, "
                "since its backend completes the config. If production runs with --disable-auto-complete-config, "
                "add that to spec.server.args."
            )
            raise CandidateFailure(Failure(Reason.CONFIG_NOT_APPLIED, message), "Config")


def _diagnose(error: str, log: str, fallback: Reason, ending: Ending | None) -> Failure:
    if ending is None:
        return diagnose(error, log, fallback=fallback)
    return diagnose(
        error, log, fallback=Reason.SERVER_CRASHED, exit_code=ending.exit_code, out_of_memory=ending.out_of_memory
    )


def _lost_connection(error: str) -> bool:
    return any(words in error.lower() for words in ("connect", "socket closed"))


async def _ending(server: Server, *, patience: float) -> Ending | None:
    deadline = asyncio.get_running_loop().time() + patience
    while (ending := await server.ending()) is None and asyncio.get_running_loop().time() < deadline:
        await asyncio.sleep(0.2)
    return ending


def _since(before: str, log: str) -> str:
    """What was logged after `before`. Both are tails, so the older one is found by its own end."""
    return log.rpartition(before[-500:])[2] if before else log
