"""The container that runs perf_analyzer beside Triton. Pod Security `restricted` lets no two pods share /dev/shm."""

from tritune.loadgen.generator import Needs
from tritune.loadgen.shared_memory import users_of
from tritune.runtime.kubernetes.api.client import Json
from tritune.runtime.kubernetes.manifests import pod
from tritune.runtime.kubernetes.manifests.generator_resources import sized
from tritune.runtime.kubernetes.manifests.gpus import without_gpus
from tritune.runtime.kubernetes.manifests.site import Site
from tritune.runtime.sidecar import INPUT_FILES, KEY_VARIABLE, PORT

CONTAINER = "load"


def sidecars(site: Site, triton: Json, volumes: pod.Volumes) -> list[Json]:
    """None for a job that needs none. `triton` is the server's container, and `volumes` gains what they mount."""
    if not users_of(site.spec):
        return []
    resources = without_gpus(site.spec.load.resources, site.defaults.gpu_resource)
    mounts = [mount for mount in triton["volumeMounts"] if mount["mountPath"].rstrip("/") == "/dev/shm"]
    mounts.append(volumes.scratch("/load"))
    if site.spec.input_files:
        others = len(volumes.init_containers)
        mounts += filter(None, [volumes.files(site.spec.input_files, INPUT_FILES, resources)])
        for copy in volumes.init_containers[others:]:  # the repository may have one of this name
            copy["name"] += "-inputs"
    key = [variable for variable in triton["env"] if variable["name"] == KEY_VARIABLE]
    container = pod.container(
        CONTAINER,
        site.operator_image,
        sized(resources, [Needs()]),
        imagePullPolicy=site.operator_image_pull_policy,
        command=["python", "-m", "tritune.runtime.sidecar"],
        env=[*key, {"name": "TMPDIR", "value": "/load"}, pod.NO_GPU],
        ports=[{"name": CONTAINER, "containerPort": PORT}],
        volumeMounts=mounts,
    )
    return [container]
