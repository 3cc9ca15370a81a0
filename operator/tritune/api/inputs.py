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


class Input(Part):
    """One input tensor. With none of constant, range, text and file, it gets small random values."""

    name: Text
    """The input's name in the model."""
    shape: Annotated[tuple[Annotated[StrictInt, Field(ge=0)], ...], Field(max_length=16)] | None = None
    """The shape, without the batch dimension. Needed where the model has a -1 that no file settles."""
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
        return self


class InputData(Part):
    """Whole requests."""

    file: InnerPath
    """A file in `inputFiles`: perf_analyzer's JSON, or KServe v2 request bodies, one or one a line. Or a folder:
    of such files, or, as for perf_analyzer, with a file of raw values named after each input."""
    more_files: Annotated[tuple[InnerPath, ...], Field(min_length=1, max_length=64)] | None = None
    """Further files of requests, which are sent after those of `file`."""

    @property
    def files(self) -> tuple[str, ...]:
        return (self.file, *(self.more_files or ()))
