"""Turns what Triton and perf_analyzer printed into one reason, the line that proves it, and what to do."""

import re
import signal
from collections.abc import Iterable

from tritune.api.reasons import Failure, Reason
from tritune.triton import log_lines
from tritune.triton.symptoms import (
    DRIVER_MISMATCH,
    GARBLED_STUB_ARGUMENTS,
    HOST_OUT_OF_MEMORY,
    NO_GPU,
    PYTHON_PROCESS_DIED,
    SHARED_MEMORY_FULL,
    SYMPTOMS,
    Symptom,
)

_QUOTED_LINES = 6
_QUOTE_LENGTH = 500
# The caller knows which inputs were generated, so it gives the advice.
_QUOTE_ONLY = (Reason.INPUT_REJECTED, Reason.INFERENCE_FAILED)
_UNKNOWN = {
    Reason.MODEL_LOAD_FAILED: (
        "The model did not load",
        "Check that its files are complete and suit spec.server.image. "
        "For a fuller log, add --log-verbose=1 to spec.server.args.",
    ),
    Reason.SERVER_CRASHED: (
        "The server stopped",
        "Check spec.server.args and spec.server.image. If only larger configs crash it, "
        "lower space.maxBatchSize or space.instanceCount.",
    ),
    Reason.LOAD_GENERATOR_FAILED: (
        "perf_analyzer failed",
        "Check spec.load.args and spec.load.image, and that the load can reach the server.",
    ),
}
# A machine without a driver says that its driver is too old as well, so only these prove a mismatch there.
_WRONG_DRIVER = re.compile(
    r"built for NVIDIA Driver Release|unsupported display driver|forward compatibility was attempted"
)
_NO_DRIVER = re.compile(r"NVIDIA Driver was not detected|CudaDriverHelper has not been initialized")


def diagnose(
    error: str, log: str, *, fallback: Reason, exit_code: int | None = None, out_of_memory: bool = False
) -> Failure:
    """`error` is the load API's message, perf_analyzer's log or empty; `log` is the server's since the step began.

    `exit_code` and `out_of_memory` say how the server ended, if it did.
    """
    if out_of_memory:
        return _failure(HOST_OUT_OF_MEMORY, "one of its processes was killed at the memory limit")
    said, logged = log_lines.of_client(error), log_lines.of_server(log)
    explained = fallback is not Reason.TIMED_OUT and exit_code is None and not all(map(log_lines.is_summary, said))
    # The error is about this step for certain, while a warning may be about something that the server got over.
    for lines in (said, log_lines.of_server(log, errors_only=True) if explained else logged):
        for symptom in SYMPTOMS:
            if (proof := _proof(symptom.pattern, lines)) is not None:
                return _explained(symptom, proof, log)
    if _signal(exit_code) == signal.SIGBUS:
        return _failure(SHARED_MEMORY_FULL, "the server was ended by SIGBUS, as when a write to /dev/shm finds no room")
    if (proof := _proof(PYTHON_PROCESS_DIED.pattern, said + logged)) is not None:
        return _failure(PYTHON_PROCESS_DIED, proof)
    return _unknown(fallback, said, logged, exit_code)


def is_hopeless(log: str) -> bool:
    """Whether a load will never answer: Triton waits for ever on a Python model whose process failed this early."""
    return "Failed to preinitialize Python stub" in log or bool(GARBLED_STUB_ARGUMENTS.pattern.search(log))


def _explained(symptom: Symptom, proof: str, log: str) -> Failure:
    if symptom in (NO_GPU, DRIVER_MISMATCH):
        if (cause := _proof(_WRONG_DRIVER, log_lines.with_start_up(log))) is not None:
            return _failure(DRIVER_MISMATCH, cause)
        if _NO_DRIVER.search(log) and "driver version is insufficient" in proof:
            return _failure(NO_GPU, proof)
    return _failure(symptom, proof)


def _failure(symptom: Symptom, proof: str) -> Failure:
    return Failure(symptom.reason, f"{symptom.cause}: {proof}\n{symptom.advice}")


def _proof(pattern: re.Pattern[str], lines: Iterable[str]) -> str | None:
    for line in lines:
        if match := pattern.search(line):
            # The words that matched stay in view, however long the line is.
            start = max(0, min(match.start() - _QUOTE_LENGTH // 3, len(line) - _QUOTE_LENGTH))
            return "..." * bool(start) + _cut(line[start:])
    return None


def _unknown(fallback: Reason, said: list[str], logged: list[str], exit_code: int | None) -> Failure:
    logged = [line for line in logged if not any(log_lines.core(line) in other for other in said[-_QUOTED_LINES:])]
    if not all(map(log_lines.is_summary, said + logged)):
        said, logged = ([line for line in lines if not log_lines.is_summary(line)] for lines in (said, logged))
    if fallback in _QUOTE_ONLY:
        return Failure(fallback, _quote(said or logged))
    half = _QUOTED_LINES // 2
    if fallback not in _UNKNOWN:
        # The error is the caller's own sentence, such as which step timed out.
        ending = f"\nThe server's log ends: {_quote(logged[-half:])}" if said and logged else ""
        return Failure(fallback, _quote(said or logged) + ending)
    cause, advice = _UNKNOWN[fallback]
    quote = _quote(said[-half:] + logged[-half:] if said and logged else said + logged)
    return Failure(fallback, f"{cause}{_ending(exit_code)}: {quote}\n{advice}")


def _quote(lines: list[str]) -> str:
    return "\n".join(map(_cut, lines[-_QUOTED_LINES:])) or "no error was logged"


def _cut(line: str) -> str:
    return line if len(line) <= _QUOTE_LENGTH else f"{line[:_QUOTE_LENGTH]}..."


def _signal(exit_code: int | None) -> signal.Signals | None:
    """A process reports -N, and a container 128 + N."""
    if exit_code is None:
        return None
    number = -exit_code if exit_code < 0 else exit_code - 128
    return next((known for known in signal.Signals if known == number), None)


def _ending(exit_code: int | None) -> str:
    if ended_by := _signal(exit_code):
        return f" (the server was ended by {ended_by.name})"
    return "" if exit_code is None else f" (the server's exit code was {exit_code})"
