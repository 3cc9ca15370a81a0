"""What the probe tells, in a form that fits a pod's log."""

import base64
import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tritune.loadgen.probe.sketch import WIDTH, Summary

MOST_BYTES = 240_000
NARROWEST = 32
LEAST_COST, LEAST_SHARE = 0.025, 0.5
_LINE = 4000
_VECTORS = ("direction", "marks")


class Answer(NamedTuple):
    request: int
    batch: int
    """The largest batch that ran while it was under way, or 0 if it was sent alone."""
    outputs: Mapping[str, Summary]


@dataclass(frozen=True)
class Answers:
    answers: list[Answer]
    requests: int
    """How many distinct ones were used."""
    mixed: bool = True
    """Whether any two of them have the same shape."""
    batch_sizes: list[int] = field(default_factory=list)
    """Those that Triton counted."""
    failed: int = 0
    error: str | None = None
    """The first."""
    seconds_each: float = 0
    """For a request that is alone."""
    width: int = WIDTH


class BatchTime(NamedTuple):
    """In seconds, of batches of one size that ran alone."""

    model: str
    size: int
    first: float
    usual: float
    fastest: float
    is_new: bool
    """Whether the model had never run that size."""

    @property
    def cost(self) -> float:
        """By how much the first was slower, or 0 if that is within the scheduler's noise."""
        extra = self.first - self.usual
        return extra if extra > max(LEAST_COST, LEAST_SHARE * self.usual) else 0


@dataclass(frozen=True)
class Warming:
    times: list[BatchTime] = field(default_factory=list)
    shapes: dict[str, list[int]] = field(default_factory=dict)
    """Of the commonest request, by input."""
    row_bytes: int = 0
    missed: int = 0
    """The batch sizes that could not be formed."""
    broke: bool = False
    """Whether the model stopped answering."""


def encode(report: Answers | Warming, most_bytes: int = MOST_BYTES) -> str:
    """Answers that do not fit get narrower sketches, and then are thinned out."""
    if isinstance(report, Warming):
        return _packed(asdict(report))
    while len(text := _packed(_plain(report))) > most_bytes:
        report = replace(report, width=report.width // 2) if report.width > NARROWEST else _thinned(report)
    return text


def decode_warming(text: str) -> Warming:
    """Raises ValueError."""
    plain = _unpacked(text)
    return Warming(**plain | {"times": [BatchTime(*each) for each in plain["times"]]})


def decode_answers(text: str) -> Answers:
    """Raises ValueError."""
    plain = _unpacked(text)
    summaries = [
        Summary(**entry | {name: np.frombuffer(base64.b64decode(entry[name]), "<f4") for name in _VECTORS})
        for entry in plain.pop("summaries")
    ]
    answers = [
        Answer(request, batch, {name: summaries[place] for name, place in outputs.items()})
        for request, batch, outputs in plain.pop("answers")
    ]
    return Answers(answers, **plain)


def _thinned(report: Answers) -> Answers:
    """Without the last quarter of the requests, or with only a few left, without every fourth answer."""
    if report.requests > 4:
        kept = report.requests * 3 // 4
        return replace(report, requests=kept, answers=[answer for answer in report.answers if answer.request < kept])
    return replace(report, answers=[answer for place, answer in enumerate(report.answers[::-1]) if place % 4][::-1])


def _plain(report: Answers) -> dict[str, Any]:
    distinct = {summary.digest: summary for answer in report.answers for summary in answer.outputs.values()}
    places = {digest: place for place, digest in enumerate(distinct)}
    summaries = [
        fields | {name: base64.b64encode(fields[name].astype("<f4").tobytes()).decode() for name in _VECTORS}
        for fields in (vars(summary.narrowed(report.width)) for summary in distinct.values())
    ]
    answers = [
        (request, batch, {name: places[summary.digest] for name, summary in outputs.items()})
        for request, batch, outputs in report.answers
    ]
    return vars(report) | {"summaries": summaries, "answers": answers}


def _packed(plain: dict[str, Any]) -> str:
    text = base64.b64encode(zlib.compress(json.dumps(plain).encode())).decode()
    return "\n".join(text[start : start + _LINE] for start in range(0, len(text), _LINE))


def _unpacked(text: str) -> Any:
    try:
        return json.loads(zlib.decompress(base64.b64decode(text)))
    except zlib.error as error:
        raise ValueError("the report is cut short") from error
