"""Whether the nodes' drivers and GPUs suit the server's image, by the labels of GPU feature discovery."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tritune.doctor.finding import Check, Finding, Result, Unread, some
from tritune.doctor.nodes import TRY_A_GPU, candidates, labels_of, name_of
from tritune.doctor.pod_plan import PodPlan
from tritune.doctor.releases import RELEASES, Releases, releases_of
from tritune.runtime.kubernetes.api.client import Json
from tritune.runtime.kubernetes.manifests.gpus import PRODUCT

_DRIVER_LABELS = ("nvidia.com/cuda.driver-version.full", "nvidia.com/cuda.driver.major")


@dataclass(frozen=True)
class _Gpu:
    driver: int
    compute_capability: tuple[int, int] | None
    is_consumer: bool
    """Such a card has no forward compatibility."""

    @classmethod
    def of(cls, labels: Mapping[str, str]) -> "_Gpu | None":
        if not (driver := re.match("[0-9]+", next((labels[key] for key in _DRIVER_LABELS if labels.get(key)), ""))):
            return None
        major, minor = (labels.get(f"nvidia.com/gpu.compute.{part}", "") for part in ("major", "minor"))
        capability = (int(major), int(minor)) if major.isdecimal() and minor.isdecimal() else None
        return cls(int(driver[0]), capability, bool(re.search("GeForce|TITAN", labels.get(PRODUCT, ""))))

    def is_too_old_for(self, releases: Releases) -> bool:
        return self.compute_capability is not None and self.compute_capability < releases.compute_capability


def judge(nodes: Sequence[Json] | Unread, plan: PodPlan) -> list[Finding]:
    """One finding for each kind of node, since a server may get any."""

    def not_checked(message: str, fix: str | None) -> Finding:
        return Finding(Check.DRIVER, Result.NOT_CHECKED, message, fix)

    if not plan.gpus:
        return [not_checked("The job asks for no GPU.", None)]
    if isinstance(nodes, Unread):
        return [nodes.finding(Check.DRIVER, TRY_A_GPU)]
    kinds: dict[_Gpu | None, list[str]] = defaultdict(list)
    for node in candidates(nodes, plan):
        kinds[_Gpu.of(labels_of(node))].append(name_of(node))
    if not plan.image:
        return [not_checked("The operator's default image is not known.", TRY_A_GPU)]
    if not (releases := releases_of(plan.image)):
        known = f"NVIDIA's releases {RELEASES[0].first} to {RELEASES[-1].last}"
        return [not_checked(f"What {plan.image} needs is not known: this command knows {known}.", TRY_A_GPU)]
    needs = f"{plan.image} has CUDA {releases.cuda}, for driver {releases.driver} or later"
    if not kinds:
        return [not_checked(f"{needs}. There is no GPU node to compare it with.", None)]
    return [
        _compare(gpu, some(names), releases, needs)
        if gpu
        else not_checked(
            f"{needs}. No label gives the driver of {some(names)}.",
            f"Install NVIDIA's GPU feature discovery, or read it from nvidia-smi there. {TRY_A_GPU}",
        )
        for gpu, names in kinds.items()
    ]


def _compare(gpu: _Gpu, names: str, releases: Releases, needs: str) -> Finding:
    suited = [each.last for each in RELEASES if each.driver <= gpu.driver and not gpu.is_too_old_for(each)]
    image = f"NVIDIA's release {suited[-1]} or earlier" if suited else f"a release before {RELEASES[0].first}"
    change = f"set the chart's defaults.serverImage, or spec.server.image, to {image}"
    if gpu.is_too_old_for(releases):
        has, least = (".".join(map(str, each or ())) for each in (gpu.compute_capability, releases.compute_capability))
        message = f"The GPUs of {names} have compute capability {has}, and the image needs {least}."
        return Finding(Check.DRIVER, Result.FAILED, message, f"Choose other nodes, or {change}.")
    message = f"{needs}. On {names} it is {gpu.driver}"
    if gpu.driver >= releases.driver:
        return Finding(Check.DRIVER, Result.PASSED, f"{message}.")
    fix = f"Upgrade the driver, or {change}."
    if gpu.driver >= releases.minor_compatible:
        message += ", which runs it in CUDA's compatibility mode, where newer features may fail."
    elif gpu.driver in releases.forward_compatible and not gpu.is_consumer:
        message += ", which runs it only through forward compatibility, on a data center GPU."
    else:
        return Finding(Check.DRIVER, Result.FAILED, f"{message}, which cannot run it.", fix)
    return Finding(Check.DRIVER, Result.WARNING, message, f"Add --gpu to see whether CUDA starts. If not: {fix}")
