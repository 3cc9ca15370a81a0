"""The pod of one Triton server."""

from tritune.api.pods import Variable, Volume
from tritune.api.spec import Spec
from tritune.runtime.kubernetes.api.children import SERVER, Owner
from tritune.runtime.kubernetes.api.client import Json
from tritune.runtime.kubernetes.manifests import config_files, pod
from tritune.runtime.kubernetes.manifests.generator_sidecar import sidecars
from tritune.runtime.kubernetes.manifests.gpus import PRODUCT, held_gpus, without_gpus
from tritune.runtime.kubernetes.manifests.site import Site
from tritune.tuning.runtime import ServerRequest

CONTAINER = "triton"
PORTS = {"http": 8000, "grpc": 8001, "metrics": 8002}
REPOSITORY = "/models"
CREDENTIALS = "/var/run/tritune/credentials"
KEY_VARIABLE = "TRITUNE_KEY"
KEY_ENTRY = "key"
# How long a GPU can be held if the operator is gone for good. A longer search goes on with a new server.
BASE_LIFETIME_SECONDS = 2 * 3600


def server_args(spec: Spec, request: ServerRequest) -> tuple[str, ...]:
    """Without the locks, which end in the key."""
    repository = spec.repository.uri or spec.repository.path or REPOSITORY
    ports = (f"--{name}-port={port}" for name, port in PORTS.items())
    return (f"--model-repository={repository}", *ports, *request.args)


def server_pod(name: str, site: Site, request: ServerRequest, *, print_configs: bool) -> Json:
    spec, server = site.spec, site.spec.server
    gpus = held_gpus(server.resources, site.defaults.gpu_resource)
    resources = without_gpus(server.resources, site.defaults.gpu_resource)
    volumes = pod.Volumes()
    credentials = spec.repository.credentials
    main = pod.container(
        CONTAINER,
        site.server_image,
        pod.present(resources | {"limits": resources.get("limits", {}) | gpus}),
        imagePullPolicy=server.image_pull_policy,
        # Not `command`, which would skip the entrypoint of NVIDIA's image.
        args=[
            *pod.command("tritonserver", server_args(spec, request)),
            *(f"{pod.literal(lock)}$({KEY_VARIABLE})" for lock in request.locks),
        ],
        env=_variables(name, spec, has_gpu=bool(gpus)),
        envFrom=[{"secretRef": {"name": credentials.secret_name}}] if credentials else None,
        ports=[{"name": port_name, "containerPort": port} for port_name, port in PORTS.items()],
        volumeMounts=_mounts(spec, volumes, resources),
    )
    if print_configs:
        printer = pod.container(
            config_files.CONTAINER,
            site.server_image,
            resources,
            imagePullPolicy=server.image_pull_policy,
            command=pod.command(
                config_files.printing_command(spec.repository.path or REPOSITORY, spec.models, server.args)
            ),
            env=[pod.NO_GPU],
            volumeMounts=main["volumeMounts"],
        )
        volumes.init_containers.append(printer)
    beside = sidecars(site, main, volumes)
    body = pod.pod_spec(main, volumes, server, server, seconds=_lifetime(spec))
    body["containers"] += beside
    product = {PRODUCT: request.gpu_product} if gpus and request.gpu_product else {}
    # Only some clusters add these by themselves.
    gpu_taints = [{"key": resource, "operator": "Exists", "effect": "NoSchedule"} for resource in gpus]
    body |= {
        "runtimeClassName": server.runtime_class_name,
        "serviceAccountName": server.service_account_name,
        "nodeSelector": product | body.get("nodeSelector", {}),
        "tolerations": body.get("tolerations", []) + gpu_taints,
    }
    metadata = site.owner.metadata(name, "server", pod.LABELS | {SERVER: name}) | {"annotations": pod.ANNOTATIONS}
    metadata = pod.with_users_metadata(metadata, server)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod.present(body)}


def key_secret(owner: Owner, server: Json, key: str) -> Json:
    metadata = owner.metadata_under(server, server["metadata"]["name"], "server")
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": metadata,
        "immutable": True,
        "stringData": {KEY_ENTRY: key},
    }


def _lifetime(spec: Spec) -> int:
    """Long enough for the slowest single step, or that step would be interrupted for ever."""
    window = max(spec.load_settings(model).window_milliseconds or 0 for model in spec.models)
    soak = 3 * spec.verification.soak_seconds + 600
    return BASE_LIFETIME_SECONDS + 2 * spec.server.load_timeout_seconds + 50 * window // 1000 + soak


def _variables(name: str, spec: Spec, *, has_gpu: bool) -> list[Json]:
    credentials = spec.repository.credentials
    variables: list[Json] = [pod.HOME]
    if credentials and credentials.file_key:
        variables.append({"name": "GOOGLE_APPLICATION_CREDENTIALS", "value": f"{CREDENTIALS}/{credentials.file_key}"})
    variables += map(_variable, spec.server.env or ())
    variables.append({"name": KEY_VARIABLE, "valueFrom": {"secretKeyRef": {"name": name, "key": KEY_ENTRY}}})
    if not has_gpu:
        variables.append(pod.NO_GPU)
    return list({variable["name"]: variable for variable in variables}.values())


def _variable(variable: Variable) -> Json:
    return variable.to_json() | ({"value": pod.literal(variable.value)} if variable.value else {})


def _mounts(spec: Spec, volumes: pod.Volumes, resources: Json) -> list[Json]:
    mounts = [_mount(volume, volumes) for volume in spec.server.volumes or ()]
    taken = {mount["mountPath"].rstrip("/") for mount in mounts}
    for path, options in (("/tmp", {}), ("/dev/shm", {"medium": "Memory", "sizeLimit": spec.server.shm_size})):
        if path not in taken:
            mounts.append(volumes.scratch(path, options))
    if repository := volumes.files(spec.repository, REPOSITORY, resources):
        mounts.append(repository)
    if (credentials := spec.repository.credentials) and credentials.file_key:
        items = [{"key": credentials.file_key, "path": credentials.file_key}]
        mounts.append(
            volumes.read_only({"secret": {"secretName": credentials.secret_name, "items": items}}, CREDENTIALS)
        )
    return mounts


def _mount(volume: Volume, volumes: pod.Volumes) -> Json:
    if volume.persistent_volume_claim:
        return volumes.claim(volume.persistent_volume_claim, volume.mount_path)
    if volume.config_map:
        return volumes.config_map(volume.config_map, volume.mount_path)
    if volume.secret:
        return volumes.read_only({"secret": volume.secret.to_json()}, volume.mount_path)
    return volumes.scratch(volume.mount_path, volume.empty_dir.to_json() if volume.empty_dir else None)
