"""The load generator's settings."""

from typing import Annotated, Literal

from pydantic import Field

from tritune.api.part import Part
from tritune.api.pods import Arguments, PodFields


class LoadSettings(Part):
    """How perf_analyzer sends requests and judges a measurement."""

    protocol: Literal["gRPC", "HTTP"] | None = None
    """Default gRPC."""
    stability_percentile: Annotated[int, Field(ge=1, le=99)] | None = None
    """The latency percentile that perf_analyzer reports for each window. Default 99, or the mean under a rate."""
    stability_percent: Annotated[int, Field(ge=1, le=1000)] | None = None
    """How far a measurement's three windows may differ before it is marked Unstable. Default 25."""
    window_milliseconds: Annotated[int, Field(ge=50, le=3_600_000)] | None = None
    """Length of one window; a measurement is three. Default: sized from the model's latency."""
    shared_memory: Literal["System", "None"] | None = None
    """System passes the tensors in system shared memory, as a client on the server's own machine can. perf_analyzer
    then runs in the server's pod, from the operator's image. CUDA shared memory is not supported. Default None."""
    output_shared_memory_bytes: Annotated[int, Field(ge=1, le=2**31 - 1)] | None = None
    """With sharedMemory, the room for each output whose size varies, for one row of a request. Default 102400."""
    args: Arguments | None = None
    """Further flags for perf_analyzer. Those that a field of the job sets are refused."""

    @property
    def uses_shared_memory(self) -> bool:
        return self.shared_memory == "System"


class Load(LoadSettings, PodFields):
    """The load generator. Its pods run on the server's node unless nodeSelector or affinity is set, with the
    server's tolerations unless they have their own, and never with a GPU."""
