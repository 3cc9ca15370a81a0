"""The Job that runs perf_analyzer, or the probe, against one server."""

import math
from collections.abc import Sequence

from tritune.api.reasons import Failure, Reason
from tritune.api.spec import Spec
from tritune.loadgen import shared_memory
from tritune.loadgen.generator import INPUT_FILE, LoadCall
from tritune.runtime.kubernetes.api.children import LOAD, SERVER
from tritune.runtime.kubernetes.api.client import Json
from tritune.runtime.kubernetes.manifests import pod
from tritune.runtime.kubernetes.manifests.generator_inputs import PLAN_FILE, StagedInputs
from tritune.runtime.kubernetes.manifests.generator_resources import sized
from tritune.runtime.kubernetes.manifests.generator_script import load_command
from tritune.runtime.kubernetes.manifests.gpus import named_gpus, without_gpus
from tritune.runtime.kubernetes.manifests.site import Site

CONTAINER = "perf-analyzer"
RENDER_CONTAINER = "render"
FILES = "/input-files"
# A pod's deadline also covers pulling its images and rendering its inputs.
START_SECONDS = 3600
# The operator deletes a finished Job at once. This is for when there is no operator.
KEEP_SECONDS = 600


def check_load(spec: Spec, gpu_resource: str) -> None:
    """Refuse what no load pod could do, before a server takes a GPU."""
    for name, amount in named_gpus(spec.load.resources, gpu_resource).items():
        if str(amount) != "0":
            raise Failure(Reason.INVALID_SPEC, f"perf_analyzer needs no GPU: remove {name} from spec.load.resources.")
    load = spec.load
    if shared_memory.is_for_all(spec) and (load.image or load.node_selector or load.affinity):
        where = "With load.sharedMemory, perf_analyzer runs in the server's pod, from the operator's image"
        raise Failure(Reason.INVALID_SPEC, f"{where}: remove image, nodeSelector and affinity from spec.load.")
    sources = "a persistentVolumeClaim, a configMap or an image"
    if spec.input_files and spec.input_files.path:
        raise Failure(Reason.INVALID_SPEC, f"spec.inputFiles.path is for `tritune run`. On a cluster, use {sources}.")
    for index, model in enumerate(spec.models):
        if not spec.input_files and spec.files_of(model):
            raise Failure(
                Reason.INVALID_SPEC,
                f"spec.models[{index}] names a file, but nothing says where it is. Set spec.inputFiles to {sources}.",
            )


def load_job(
    name: str,
    site: Site,
    server: Json,
    calls: Sequence[LoadCall],
    inputs: Sequence[StagedInputs],
    deadline: float,
    *,
    with_needs: bool = True,
) -> Json:
    """`server` is the running pod, with its node and the tolerations that the cluster gave it.

    Without `with_needs`, its resources are the job's own alone.
    """
    load = site.spec.load
    resources = without_gpus(load.resources, site.defaults.gpu_resource)
    volumes = pod.Volumes()
    scratch = volumes.scratch("/tmp")
    mounts, paths, files = [scratch], [], None
    if site.spec.input_files and any(staged.needs_files for staged in inputs):
        files = volumes.files(site.spec.input_files, FILES, resources)
    for number, staged in enumerate(inputs):
        folder = f"/inputs/{number}"
        mount = volumes.read_only({"configMap": {"name": staged.config_map}}, folder)
        if staged.rendered:
            mounts.append(mount)
            paths.append(f"{folder}/{INPUT_FILE}")
            continue
        paths.append(f"/tmp/{number}-{INPUT_FILE}")
        render = pod.container(
            f"{RENDER_CONTAINER}-{number}",
            site.operator_image,
            resources,
            imagePullPolicy=site.operator_image_pull_policy,
            command=["python", "-m", "tritune.triton.inputs", f"{folder}/{PLAN_FILE}", paths[-1]]
            + ([FILES] if files else []),
            env=[pod.NO_GPU],
            volumeMounts=[scratch, mount] + ([files] if files else []),
        )
        volumes.init_containers.append(render)
    is_ours = any(call.module for call in calls)
    image = site.operator_image if is_ours else site.load_image
    own_policy = None if is_ours else load.image_pull_policy
    main = pod.container(
        CONTAINER,
        image,
        sized(resources, [call.needs for call in calls]) if with_needs else resources,
        imagePullPolicy=own_policy or (site.operator_image_pull_policy if image == site.operator_image else None),
        command=pod.command(load_command(calls, paths, deadline)),
        workingDir="/tmp",
        env=[pod.HOME, pod.NO_GPU],
        volumeMounts=mounts,
    )
    body = pod.pod_spec(main, volumes, load, site.spec.server, seconds=math.ceil(deadline) + START_SECONDS)
    if load.node_selector is None and load.affinity is None:
        body["affinity"] = _on_node(server["spec"]["nodeName"])
    if load.tolerations is None:
        body["tolerations"] = server["spec"].get("tolerations", [])
    metadata = site.owner.metadata(name, "load", {SERVER: server["metadata"]["name"], LOAD: name})
    pod_metadata = {"labels": metadata["labels"] | pod.LABELS, "annotations": pod.ANNOTATIONS}
    template = {"metadata": pod.with_users_metadata(pod_metadata, load), "spec": body}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": pod.with_users_metadata(metadata, load),
        "spec": {"backoffLimit": 0, "ttlSecondsAfterFinished": KEEP_SECONDS, "template": template},
    }


def pod_of(job: Json) -> Json:
    """The pod that the Job would make, for a dry run."""
    template = job["spec"]["template"]
    metadata = template["metadata"] | {"name": job["metadata"]["name"]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def _on_node(node: str) -> Json:
    # Not nodeName, which would skip the scheduler and fail on a full node instead of waiting.
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
