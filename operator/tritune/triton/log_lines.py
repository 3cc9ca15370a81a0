"""Cuts Triton's and perf_analyzer's logs down to the lines that say what went wrong, without any credential."""

import json
import re
from collections.abc import Iterable, Iterator

# The end says most, and the work must stay bounded.
_READ_LENGTH = 2**20
_LINE_LENGTH = 20_000

_ENTRY = re.compile(r"(?:([IWEF])\d{4} [\d:.]+|\d{4}-\d\d-\d\dT[\d:]+Z ([IWEF])) +\d+ [^ \]]+\] ?(.*)")
_PROTOBUF_PREFIX = re.compile(r"^\[libprotobuf \w+ [^\]]*\] ")
_THREAD_PREFIX = re.compile(r"^(?:error: )?(?:Thread \[\d+\] had error: )?(?:\[request id: [^\]]*\] )?")
_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")
_FRAME = re.compile(r"\s+At:\n\s*([^\n]*)(?:\n  [^\n]*)*")
_LOAD_PREFIX = re.compile(r"^(?:failed to load '[^']*' version \d+: |ERROR: Failed to create instance: )")
_OPTIONS_TABLE = re.compile(r"^\s*(?:\+-|\|(?!.*UNAVAILABLE))")

# Printed by every healthy start without a GPU, and by a stop.
_START_UP = re.compile(
    "Unable to allocate pinned system memory|CudaDriverHelper has not been initialized|"
    "Cannot get CUDA device count|Failed to initialize CUDA memory manager|unable to get number of CUDA devices|"
    r"NVIDIA Driver was not detected|built for NVIDIA Driver Release|compatibility mode is UNAVAILABLE|\[\[.*\]\]$|"
    r"(?:UserWarning: CUDA initialization)|Signal \(15\) received"
)
_SUMMARY = re.compile(
    r"Failed to maintain requested inference load|Failed to retrieve results from inference request|"
    r"failed to poll from model repository|failed to load all models"
)
_USAGE = re.compile(r"^Usage: .*?(?=^[Ee]rror: |\Z)", re.M | re.S)
_PROGRESS = re.compile(
    r"\*\*\* Measurement Settings|Request concurrency: |Request Rate: |Inferences/Second vs|Concurrency: \d|"
    r" +(?:Successfully read data|Batch size:|Service Kind:|Using |Stabilizing|Measurement window|Minimum number|"
    r"Latency limit|Concurrency limit|Sending |Pass \[)"
)

_HIDDEN = "[hidden]"
_CREDENTIALS = (
    (re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)", re.S), _HIDDEN),
    (re.compile(r"(restricted-(?:api|protocol)(?:[= ]|' ?))\S*=\S+"), rf"\1{_HIDDEN}"),
    (re.compile(r"(://)[^/\s:@]{0,256}:[^\s@]{1,256}@"), rf"\1{_HIDDEN}@"),
    (re.compile(r"\b(Bearer|Basic|SharedKey) [\w.~+/=:-]{8,}"), rf"\1 {_HIDDEN}"),
    (
        re.compile(
            r"((?:secret|passw(?:or)?d|token|signature|credential|\bsig|(?:[a-z][_-]|access|account|api)key(?:_?id)?)"
            r"""(?:\\?["'])? ?[=:] ?(?:\\?["'])?)[^\s"'&;,\\]+""",
            re.I,
        ),
        rf"\1{_HIDDEN}",
    ),
    (re.compile(r"\b(?:(?:AKIA|ASIA)[A-Z0-9]{16}|hf_\w{30,}|nvapi-[\w-]{20,}|eyJ[\w-]{10,}\.[\w.-]{10,})"), _HIDDEN),
)


def of_client(text: str) -> list[str]:
    """From the load API's message or perf_analyzer's log."""
    text = _FRAME.sub(r" (at \1)", _USAGE.sub("", _readable(text)))
    return _distinct(_THREAD_PREFIX.sub("", line) for line in text.split("\n") if not _PROGRESS.match(line))


def of_server(text: str, *, start_up: bool = False) -> list[str]:
    """Errors, warnings, and whatever a model or a library printed by itself."""
    lines = _distinct(_complaints(_readable(text)))
    return [line for line in lines if start_up or not _START_UP.search(line)]


def is_summary(line: str) -> bool:
    """Whether the line says only that something failed, which another line explains."""
    return bool(_SUMMARY.search(line))


def core(line: str) -> str:
    """The part of a server's line that the load API repeats."""
    return _LOAD_PREFIX.sub("", line)


def _complaints(text: str) -> Iterator[str]:
    for line in _FRAME.sub(r" (at \1)", text).split("\n"):
        entry = _ENTRY.match(line)
        if entry is None and not _OPTIONS_TABLE.match(line):
            yield _PROTOBUF_PREFIX.sub("", line)
        elif entry is not None and "I" not in (entry[1], entry[2]):
            yield _FRAME.sub(r" (at \1)", _unescaped(entry[3]))


def _unescaped(message: str) -> str:
    """Triton writes each message as a JSON string, unless told not to."""
    try:
        return _readable(json.loads(message)) if message.startswith('"') else message
    except ValueError:
        return message


def _readable(text: str) -> str:
    text = _CONTROL.sub("", text[-_READ_LENGTH:])
    for pattern, replacement in _CREDENTIALS:
        text = pattern.sub(replacement, text)
    return text


def _distinct(lines: Iterable[str]) -> list[str]:
    tidy = (" ".join(line[:_LINE_LENGTH].split()).strip("; ") for line in lines)
    return list(dict.fromkeys(filter(None, tidy)))
