"""Every reason that a job, a trial or an event can give. docs/reasons.md explains each."""

from enum import StrEnum

MAX_MESSAGE_LENGTH = 4000


class Reason(StrEnum):
    # Stages
    STARTING = "Starting"
    PREFLIGHT = "Preflight"
    BASELINE = "Baseline"
    SEARCHING = "Searching"
    CONFIRMING = "Confirming"
    VERIFYING = "Verifying"
    COMPARING = "Comparing"
    SIZING = "Sizing"
    PUBLISHED = "Published"
    SUSPENDED = "Suspended"
    # Outcomes
    IMPROVED = "Improved"
    KEPT_BASELINE = "KeptBaseline"
    CONSTRAINTS_NOT_MET = "ConstraintsNotMet"
    REGRESSED = "Regressed"
    INCONCLUSIVE = "Inconclusive"
    RANKED = "Ranked"
    # Checks
    REFUSES_REQUESTS = "RefusesRequests"
    OUTPUT_MISMATCH = "OutputMismatch"
    SLOW_AT_LIGHT_LOAD = "SlowAtLightLoad"
    SLOW_UNDER_OVERLOAD = "SlowUnderOverload"
    DEGRADES = "Degrades"
    REJECTED = "Rejected"
    # Waiting
    QUEUED = "Queued"
    UNSCHEDULABLE = "Unschedulable"
    IMAGE_PULL_FAILED = "ImagePullFailed"
    VOLUME_UNAVAILABLE = "VolumeUnavailable"
    QUOTA_EXCEEDED = "QuotaExceeded"
    POD_STARTING = "PodStarting"
    INTERRUPTED = "Interrupted"
    AWAITING_REFERENCE = "AwaitingReference"
    # The job
    INVALID_SPEC = "InvalidSpec"
    INVALID_INPUT = "InvalidInput"
    INPUT_REJECTED = "InputRejected"
    POD_REJECTED = "PodRejected"
    CONFIG_MAP_CONFLICT = "ConfigMapConflict"
    METRIC_UNAVAILABLE = "MetricUnavailable"
    UNSUPPORTED_VERSION = "UnsupportedVersion"
    NO_REFERENCE = "NoReference"
    TOO_LARGE = "TooLarge"
    INTERNAL_ERROR = "InternalError"
    # The server and the model
    MODEL_NOT_FOUND = "ModelNotFound"
    VERSION_MISSING = "VersionMissing"
    BACKEND_MISSING = "BackendMissing"
    INVALID_CONFIG = "InvalidConfig"
    CONFIG_NOT_APPLIED = "ConfigNotApplied"
    ENGINE_BATCH_LIMIT = "EngineBatchLimit"
    KV_CACHE_TOO_SMALL = "KvCacheTooSmall"
    TOKEN_BUDGET_TOO_SMALL = "TokenBudgetTooSmall"
    GPU_IN_USE = "GpuInUse"
    GPU_OUT_OF_MEMORY = "GpuOutOfMemory"
    HOST_OUT_OF_MEMORY = "HostOutOfMemory"
    SHARED_MEMORY_FULL = "SharedMemoryFull"
    PYTHON_IMPORT_ERROR = "PythonImportError"
    DRIVER_MISMATCH = "DriverMismatch"
    NO_GPU = "NoGpu"
    STORAGE_ACCESS = "StorageAccess"
    MODEL_LOAD_FAILED = "ModelLoadFailed"
    SERVER_CRASHED = "ServerCrashed"
    INFERENCE_FAILED = "InferenceFailed"
    LOAD_GENERATOR_FAILED = "LoadGeneratorFailed"
    RATE_NOT_ACHIEVED = "RateNotAchieved"
    TIMED_OUT = "TimedOut"
    TOO_MANY_ATTEMPTS = "TooManyAttempts"
    # Why a point was not measured, or the search stopped
    PLATEAU = "Plateau"
    PAST_LIMIT = "PastLimit"
    BATCH_TOO_SLOW = "BatchTooSlow"
    ILLEGAL = "Illegal"
    LARGER_THAN_FAILED = "LargerThanFailed"
    BUDGET_SPENT = "BudgetSpent"
    CONVERGED = "Converged"
    SPACE_COVERED = "SpaceCovered"
    # Doubts about a measurement
    UNSTABLE = "Unstable"
    FEW_REQUESTS = "FewRequests"
    FEW_SAMPLES = "FewSamples"
    CLIENT_LIMITED = "ClientLimited"
    COUNT_MISMATCH = "CountMismatch"
    FAILED_REQUESTS = "FailedRequests"
    CACHE_HITS = "CacheHits"
    SHARED_GPU = "SharedGpu"
    GPU_CHANGED = "GpuChanged"
    BASELINE_DRIFT = "BaselineDrift"
    BUSY_NODE = "BusyNode"
    THROTTLED = "Throttled"
    SIDECAR = "Sidecar"
    SHORT_ANSWERS = "ShortAnswers"
    # Other warnings
    COLD_START = "ColdStart"
    FEATURE_MISSING = "FeatureMissing"
    IGNORED = "Ignored"
    DECOUPLED = "Decoupled"
    CAN_BATCH = "CanBatch"
    SERVER_WIDE = "ServerWide"
    NO_CAPACITY = "NoCapacity"
    MADE_UP_INPUTS = "MadeUpInputs"
    CUT_INTO_ROWS = "CutIntoRows"
    UNEQUAL_SHAPES = "UnequalShapes"


class Failure(Exception):
    """Something went wrong for a known reason. The message names the cause and what to change."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = shorten(message)


def shorten(message: str) -> str:
    """Cut from the middle: the cause comes first and the fix last."""
    half = MAX_MESSAGE_LENGTH // 2 - 3
    return message if len(message) <= MAX_MESSAGE_LENGTH else f"{message[:half]} ... {message[-half:]}"
