"""What NVIDIA's Triton images need of a node.

The CUDA versions and drivers are from docs/introduction/compatibility.md in Triton's source, and the compute
capabilities from the containers' release notes. For the oldest drivers, the release notes repeat the text of earlier
releases, so those are from NVIDIA_REQUIRE_CUDA in NVIDIA's CUDA images.
"""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Releases:
    """A run of releases with one version of CUDA."""

    first: str
    last: str
    cuda: str
    driver: int
    """The branch that came with that CUDA. Later ones do as well."""
    compute_capability: tuple[int, int]
    forward_compatible: tuple[int, ...]
    """Branches of an earlier major CUDA that a data center GPU may keep, thanks to the image's cuda-compat package."""

    @property
    def minor_compatible(self) -> int:
        """The first branch of its major CUDA. From there on any GPU runs it, but for newer features such as PTX."""
        return {"12": 525, "13": 580}[self.cuda.partition(".")[0]]


# Those of CUDA 13.0. A later minor version may have dropped some, so they only ever give a warning.
_BEFORE_13 = (535, 550, 565, 570, 575)
RELEASES = (
    Releases("24.04", "24.05", "12.4", 550, (6, 0), (470,)),
    Releases("24.06", "24.07", "12.5", 555, (6, 0), (470,)),
    Releases("24.08", "24.12", "12.6", 560, (6, 0), (470,)),
    Releases("25.01", "25.03", "12.8", 570, (7, 5), (470,)),
    Releases("25.04", "25.07", "12.9", 575, (7, 5), ()),
    Releases("25.08", "25.11", "13.0", 580, (7, 5), _BEFORE_13),
    Releases("25.12", "26.02", "13.1", 590, (7, 5), _BEFORE_13),
    Releases("26.03", "26.05", "13.2", 595, (7, 5), _BEFORE_13),
    Releases("26.06", "26.07", "13.3", 610, (7, 5), _BEFORE_13),
    Releases("26.08", "26.09", "13.4", 615, (7, 5), _BEFORE_13),
)
# In any registry, since many clusters mirror it. The TensorRT-LLM and Jetson images have another CUDA.
_IMAGE = re.compile(r"(?:.*/)?tritonserver:(\d\d\.\d\d)-(?:(?:vllm|pyt|tf2)-python-)?py3(?:-min)?(?:@.+)?")


def releases_of(image: str) -> Releases | None:
    match = _IMAGE.fullmatch(image)
    return next((each for each in RELEASES if match and each.first <= match[1] <= each.last), None)
