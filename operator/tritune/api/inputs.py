"""What to send to a model."""

from typing import Annotated, Self

from pydantic import Field, StrictInt, model_validator

from tritune.api.part import Part, Text
from tritune.api.sources import InnerPath

# An int stays one, since a float cannot hold every INT64.
Number = int | float


class Range(Part):
    """Uniform random values."""

    min: Number
    """Lowest value."""
    max: Number
    """Highest value, included."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min {self.min} is above max {self.max}")
        return self


Size = Annotated[StrictInt, Field(ge=1, le=100_000_000)]


class Length(Part):
    """A length that differs from request to request: a range, or a list with weights."""

    min: Size | None = None
    """Shortest length of the range. Default 1."""
    max: Size | None = None
    """Longest length of the range. All are equally likely."""
    values: Annotated[tuple[Size, ...], Field(min_length=1, max_length=64)] | None = None
    """The lengths, in place of a range."""
    weights: Annotated[tuple[Annotated[float, Field(gt=0, le=1e9)], ...], Field(max_length=64)] | None = None
    """How often each of the values occurs, such as [9, 1]. Default: equally often."""

    @property
    def ends(self) -> tuple[int, int]:
        return (min(self.values), max(self.values)) if self.values else (self.min or 1, self.max or 1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one_of("max", "values")
        self.require_one_of("min", "values", or_none=True)
        if self.ends[0] > self.ends[1]:
            raise ValueError(f"min {self.min} is above max {self.max}")
        if self.weights is not None and len(self.weights) != len(self.values or ()):
            raise ValueError("give one weight for each of the values")
        return self


class Input(Part):
    """One input tensor. With none of constant, range, text and file, it gets small random values."""

    name: Text
    """The input's name in the model."""
    shape: Annotated[tuple[Annotated[StrictInt, Field(ge=-1)], ...], Field(max_length=16)] | None = None
    """The shape, without the batch dimension. Needed where the model has a -1 that no file settles."""
    length: Length | None = None
    """Varies from request to request the size of each -1 in the shape or, for BYTES, the characters of a random
    string. Inputs that are given the same length have the same size in each request."""
    constant: Number | None = None
    """One value for every element. For BOOL, 0 or 1."""
    range: Range | None = None
    """Random values from a range, such as token ids."""
    text: (
        Annotated[tuple[Annotated[str, Field(max_length=100_000)], ...], Field(min_length=1, max_length=1024)] | None
    ) = None
    """Strings for a BYTES input, sent in turn."""
    file: InnerPath | None = None
    """A file in `inputFiles`, or a folder with one file for each request. A BYTES input gets the file whole; a
    numeric one takes .npy or an image."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one_of("constant", "range", "text", "file", or_none=True)
        self.require_one_of("length", "text", "file", or_none=True)
        if -1 in (self.shape or ()) and self.length is None:
            raise ValueError("its shape has a -1: give a real size there, or a length that fills it")
        return self


class InputData(Part):
    """Whole requests."""

    file: InnerPath
    """A file in `inputFiles`: perf_analyzer's JSON, or KServe v2 request bodies, one or one a line. Or a folder:
    of such files, or, as for perf_analyzer, with a file of raw values named after each input."""
    more_files: Annotated[tuple[InnerPath, ...], Field(min_length=1, max_length=64)] | None = None
    """Further files of requests, which are sent after those of `file`."""
    keep_batches: bool | None = None
    """Sends each request body with all its rows, so that the figures are those of the file's mix of sizes. By
    default, each row is a request of its own."""

    @property
    def files(self) -> tuple[str, ...]:
        return (self.file, *(self.more_files or ()))
