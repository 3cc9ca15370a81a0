"""The failures that any step may have, as a line tells them, in the order in which they are looked for."""

import re
from dataclasses import dataclass

from tritune.api.reasons import Reason


@dataclass(frozen=True)
class Symptom:
    reason: Reason
    cause: str
    advice: str
    pattern: re.Pattern[str]
    of_inputs: bool = False
    """Whether other inputs may mend it."""


def any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


_SMALLER = "lower space.maxBatchSize or space.instanceCount"

# TensorRT's, on completing a config and on checking a shape against a profile.
_MAX_BATCH = re.compile(r"only supports max-batch (\d{1,10})")
_FIRST_DIMENSION = re.compile(r"shape of dimension 0 to be between \d+ and (\d{1,10}) but received (\d{1,10})")
_NO_BATCHING = any_of(
    "model does not support batching while non-zero max_batch_size",
    "model signature does not support batching",
    "underlying engine doesn't support batching",
    "for the model to support batching the shape should have",
)


def batch_ceiling(message: str) -> int | None:
    """The largest batch that a failure says the model's file takes: 0 if it cannot batch, None if it does not say."""
    if match := _MAX_BATCH.search(message):
        return int(match[1])
    # A batch below the profile's least is refused in the same words.
    if (match := _FIRST_DIMENSION.search(message)) and int(match[2]) > int(match[1]):
        return int(match[1])
    return 0 if _NO_BATCHING.search(message) else None


SHARED_MEMORY_FULL = Symptom(
    Reason.SHARED_MEMORY_FULL,
    "/dev/shm is full",
    f"Raise spec.server.shmSize (for `tritune run`, the machine's /dev/shm), or {_SMALLER}.",
    any_of(
        "Failed to increase the shared memory pool size",
        "Unable to initialize shared memory key",
        "Failed to create new mapped region for the grown shared memory",
    ),
)
HOST_OUT_OF_MEMORY = Symptom(
    Reason.HOST_OUT_OF_MEMORY,
    "The server ran out of host memory",
    f"Raise the memory limit in spec.server.resources, or {_SMALLER}.",
    any_of(
        r"\b(?:_Array)?MemoryError\b",
        "std::bad_alloc",
        "Cannot allocate memory",
        "DefaultCPUAllocator: (?:can't allocate|not enough) memory",
        "OOM when allocating tensor.{0,200}device:CPU",
    ),
)
GARBLED_STUB_ARGUMENTS = Symptom(
    Reason.MODEL_LOAD_FAILED,
    "The Python backend could not start the model's process, since it passes the model's path through a shell",
    "Rename the model's folder, or spec.repository.path, without spaces, quotes or any of ( ) < > & | ; $.",
    any_of(
        r"what\(\): +stol\b",
        r"Expected \d+ arguments, found \d+ arguments",
        r"bash: .*line \d+: .*(?:triton_python_backend_stub|/\d+/model\.py: )",
    ),
)
DRIVER_MISMATCH = Symptom(
    Reason.DRIVER_MISMATCH,
    "The node's NVIDIA driver does not suit the server's CUDA",
    "Set spec.server.image to a release that the driver supports, or choose nodes with a newer driver "
    "in spec.server.nodeSelector.",
    any_of(
        "CUDA driver version is insufficient",
        "NVIDIA driver on your system is too old",
        "unsupported display driver / cuda driver combination",
        "forward compatibility was attempted on non supported HW",
    ),
)
NO_GPU = Symptom(
    Reason.NO_GPU,
    "The model needs a GPU that the server does not have",
    "Ask for nvidia.com/gpu in spec.server.resources. If it has one, check spec.server.runtimeClassName and the "
    "node's driver. To tune on the CPU, use KIND_CPU in spec.models[].baseConfig and space.instanceKind.",
    any_of(
        "has kind KIND_GPU but no GPUs are available",
        "specifies invalid or unsupported gpu id",
        "(?i:no CUDA-capable device is detected)",
        "Found no NVIDIA driver on your system",
    ),
)
# Looked for last, as the log may say what killed it.
PYTHON_PROCESS_DIED = Symptom(
    Reason.SERVER_CRASHED,
    "The model's Python process died",
    "Most often it was killed for lack of memory: raise the memory limit in spec.server.resources or "
    f"spec.server.shmSize, or {_SMALLER}. Otherwise native code in the model crashed.",
    any_of("Stub process.{0,300} is not healthy"),
)

# A cause comes before what it leads to: a failed download also fails the poll, and a bad driver fails an import.
SYMPTOMS = (
    GARBLED_STUB_ARGUMENTS,
    Symptom(
        Reason.STORAGE_ACCESS,
        "This build of Triton cannot read that kind of storage",
        "Set spec.server.image to a build that can, or copy the repository to a volume.",
        any_of(":// file-system not supported"),
    ),
    Symptom(
        Reason.STORAGE_ACCESS,
        "The server cannot read the repository's storage",
        "Check spec.repository.uri, and that spec.repository.credentials or spec.server.serviceAccountName "
        "may list and read it.",
        any_of(
            "Unable to create (?:S3 filesystem|GCS|Azure filesystem) client",
            "Could not get MetaData for (?:bucket|object)",
            "Cannot match credential for path",
            "No bucket name found in path",
            "Invalid bucket name",
            "Invalid azure storage path",
            "(?:Could not|Failed to|Unable to|does not exist).{0,80} (?:s3|gs|as)://",
        ),
    ),
    SHARED_MEMORY_FULL,
    HOST_OUT_OF_MEMORY,
    Symptom(
        Reason.GPU_OUT_OF_MEMORY,
        "The GPU ran out of memory",
        f"Choose a GPU with more memory in spec.server.nodeSelector, or {_SMALLER}. "
        "For an LLM, lower the engine's share of memory, its sequences or its token budget.",
        any_of(
            "(?i:cuda).{0,40}out of memory",
            "CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED",
            "Requested amount of GPU memory.{0,40}could not be",
            "OOM when allocating tensor",
            r"Error Code 2: OutOfMemory",
            # ONNX Runtime does not name the device. On the host, the kernel kills the process before this.
            "Failed to allocate memory for requested buffer of size",
        ),
    ),
    DRIVER_MISMATCH,
    NO_GPU,
    Symptom(
        Reason.ENGINE_BATCH_LIMIT,
        "The model's file does not take this batch size",
        "Keep space.maxBatchSize, and max_batch_size in spec.models[].baseConfig, within its limit, "
        "or export the model again with a larger, dynamic batch dimension.",
        any_of(_MAX_BATCH.pattern, _FIRST_DIMENSION.pattern, _NO_BATCHING.pattern),
    ),
    Symptom(
        Reason.PYTHON_IMPORT_ERROR,
        "The model's Python code cannot import a package",
        "Set spec.server.image to an image that has it (for `tritune run`, install it in the server's Python), "
        "or give the model an environment with EXECUTION_ENV_PATH.",
        # As Triton reports it, and not as a library prints one that it has caught.
        any_of("(?:Internal|message|instance|stub|auto-complete): (?:ModuleNotFound|Import)Error: "),
    ),
)
