"""Failures that need a GPU, another backend or a cloud, in the words of the programs that report them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tritune.api.reasons import MAX_MESSAGE_LENGTH, Reason
from tritune.triton.diagnosis import diagnose
from tritune.triton.symptoms import batch_ceiling

# Recorded from Triton 2.51 on a machine without a GPU.
START_UP = """\
W1225 21:39:35.490613 22065 pinned_memory_manager.cc:273] "Unable to allocate pinned system memory, pinned memory \
pool will not be available: CUDA driver version is insufficient for CUDA runtime version"
I1225 21:39:35.490866 22065 cuda_memory_manager.cc:117] "CUDA memory pool disabled"
E1225 21:39:35.490990 22065 server.cc:241] "CudaDriverHelper has not been initialized."
I1225 21:39:35.491762 22065 server.cc:604]
+------------------+------+
| Repository Agent | Path |
+------------------+------+
"""
BANNER = "\n=============================\n== Triton Inference Server ==\n=============================\n\n"
OLD_DRIVER = """\
ERROR: This container was built for NVIDIA Driver Release 525.85 or later, but
       version 470.199.02 was detected and compatibility mode is UNAVAILABLE.

       [[CUDA Driver UNAVAILABLE (cuInit(0) returned 804)]]
"""
NO_GPUS = "instance group m_0 of model m has kind KIND_GPU but no GPUs are available"
POLL_FAILED = "failed to load 'm', failed to poll from model repository"
WORDINGS = {
    ("GpuOutOfMemory", "space.maxBatchSize"): [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.90 GiB",
        "[resizingAllocator.cpp::allocate::78] Error Code 1: Cuda Runtime (out of memory)",
        "onnxruntime::CudaCall CUDA failure 2: out of memory ; GPU=0",
        "BFCArena::AllocateRawInternal(size_t, bool) Failed to allocate memory for requested buffer of size 2830172160",
        "OOM when allocating tensor with shape[32,64] and type float on /job:localhost/task:0/device:GPU:0",
    ],
    ("HostOutOfMemory", "spec.server.resources"): [
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 1073741824 bytes.",
        "OOM when allocating tensor with shape[32,64] and type float on /job:localhost/task:0/device:CPU:0",
        "std::bad_alloc",
    ],
    ("SharedMemoryFull", "spec.server.shmSize"): [
        "Unable to initialize shared memory key 'region_2' to requested size (67108864 bytes).",
    ],
    ("EngineBatchLimit", "space.maxBatchSize"): [
        "autofill failed for model 'm': configuration specified max-batch 16 but TensorRT engine only supports "
        "max-batch 8",
        "model configuration specified invalid shape for input 'x' for model m. Error details: model expected the "
        "shape of dimension 0 to be between 1 and 8 but received 16",
        "autofill failed for model 'm': model does not support batching while non-zero max_batch_size is specified",
    ],
    ("InvalidConfig", "spec.models[].baseConfig"): [
        "the model expects data-type TYPE_INT64 but the model configuration specifies data-type TYPE_INT32",
        "unexpected inference input 'image', allowed inputs are: images",
        "ensemble e allows maximum batch size 8, but it contains model m which only allows maximum batch size to be 4",
        "ensemble input 'x' for ensemble e' is not used",
    ],
    ("DriverMismatch", "spec.server.image"): [
        "RuntimeError: The NVIDIA driver on your system is too old (found version 12060).",
        "Error 803: system has unsupported display driver / cuda driver combination",
        "CUDA driver version is insufficient for CUDA runtime version",
    ],
    ("NoGpu", "spec.server.resources"): ["RuntimeError: Found no NVIDIA driver on your system.", NO_GPUS],
    ("BackendMissing", "spec.server.image"): ["unable to find backend library 'libtriton_fil.so' for model 'm'"],
    ("ModelLoadFailed", "Rebuild"): [
        "The engine plan file is generated on an incompatible device, expecting compute 8.9 got compute 7.5",
    ],
    ("StorageAccess", "spec.repository.credentials"): [
        "Unable to create GCS client. Check account credentials.",
        "Unable to create Azure filesystem client. Check account credentials.",
        "Poll failed for model directory 'm': Failed to get object at s3://bucket/m/1/model.onnx due to exception: ",
    ],
    ("StorageAccess", "spec.server.image"): ["gs:// file-system not supported. To enable, build with"],
    ("StorageAccess", "readable"): [
        "Poll failed for model directory 'm': failed to open text file for read /m/config.pbtxt: Permission denied",
    ],
}
FORMATS = {
    "quoted": lambda text: f"E0102 03:04:05.678901 1 model_lifecycle.cc:642] {json.dumps(text)}\n",
    "plain": lambda text: f"E0102 03:04:05.678901 1 model_lifecycle.cc:642] {text}\r\n",
    "iso8601": lambda text: f"2025-01-02T03:04:05Z E 1 model_lifecycle.cc:642] {text}\n",
}
entry = FORMATS["quoted"]


def load_failure(error, log):
    return diagnose(error, log, fallback=Reason.MODEL_LOAD_FAILED)


@pytest.mark.parametrize(("reason", "advice", "line"), [(*key, line) for key in WORDINGS for line in WORDINGS[key]])
def test_a_known_line_gives_its_reason_wherever_it_is(reason, advice, line):
    in_logs = [load_failure("it did not load", write(line)) for write in FORMATS.values()]
    for failure in (load_failure(line, ""), *in_logs):
        assert failure.reason == reason
        assert line.strip() in failure.message
        assert advice in failure.message


@pytest.mark.parametrize(
    ("error", "log", "reason", "proof"),
    [
        (NO_GPUS, START_UP, "NoGpu", NO_GPUS),
        ("CUDA driver version is insufficient", START_UP, "NoGpu", "insufficient"),
        (NO_GPUS, BANNER + OLD_DRIVER + START_UP, "DriverMismatch", "525.85 or later, but version 470.199.02"),
        (
            "ValueError: no weights",
            BANNER + OLD_DRIVER + START_UP,
            "ModelLoadFailed",
            "load: ValueError: no weights\nC",
        ),
        ("no weights", "CUDA out of memory, retrying with less\n", "ModelLoadFailed", "no weights"),
        ("", "ImportError: flash_attn is optional\n", "ModelLoadFailed", "flash_attn"),
        ("Stub process 'm_0' is not healthy.", "what():  std::bad_alloc\n", "HostOutOfMemory", "bad_alloc"),
        (POLL_FAILED, START_UP + entry("something new"), "ModelLoadFailed", "load: something new\nCheck"),
    ],
)
def test_the_cause_is_blamed_and_not_what_stands_near_it(error, log, reason, proof):
    failure = load_failure(error, log)
    assert failure.reason == reason
    assert proof in failure.message


@pytest.mark.parametrize(
    ("ending", "reason", "words"),
    [
        ({"exit_code": 137, "out_of_memory": True}, "HostOutOfMemory", "memory limit"),
        ({"exit_code": 135}, "SharedMemoryFull", "SIGBUS"),
        ({"exit_code": -7}, "SharedMemoryFull", "SIGBUS"),
        ({"exit_code": 139}, "ServerCrashed", "SIGSEGV"),
        ({"exit_code": 137}, "ServerCrashed", "SIGKILL"),
        ({"exit_code": 1}, "ServerCrashed", "exit code was 1"),
    ],
)
def test_how_the_server_ended_is_said(ending, reason, words):
    failure = diagnose("", BANNER + START_UP, fallback=Reason.SERVER_CRASHED, **ending)
    assert failure.reason == reason
    assert words in failure.message
    assert "CUDA" not in failure.message


def test_an_unknown_failure_shows_the_last_lines():
    message = load_failure("", "".join(entry(f"trouble {number}.") for number in range(100))).message
    assert "trouble 99." in message
    assert "trouble 90." not in message


@pytest.mark.parametrize("fallback", [Reason.INPUT_REJECTED, Reason.INFERENCE_FAILED])
def test_a_refused_request_gives_the_models_words_alone(fallback):
    threads = (f"Thread [{n}] had error: failed for model 'm_0_{n}', message: bad id\n\n" for n in range(64))
    output = "Request concurrency: 64\nFailed to retrieve results from inference request.\n" + "".join(threads)
    failure = diagnose(output, START_UP, fallback=fallback)
    assert (failure.reason, failure.message) == (fallback, "failed for model 'm', message: bad id")


def test_a_timeout_keeps_the_callers_sentence():
    failure = diagnose("Loading took more than 9 s.", START_UP + "Downloading 3%\n", fallback=Reason.TIMED_OUT)
    assert failure.message == "Loading took more than 9 s.\nThe server's log ends: Downloading 3%"


def test_the_proof_is_kept_from_the_middle_of_a_long_line():
    assert "CUDA out of memory" in load_failure("a " * 3000 + "CUDA out of memory" + " b" * 3000, "").message


@pytest.mark.parametrize(
    "text",
    [
        "--http-restricted-api=model-repository,trace:tritune-key=SENSITIVE",
        "header tritune-key: SENSITIVE",
        "AWS_SECRET_ACCESS_KEY=abc/SENSITIVE+",
        "{'AWS_SESSION_TOKEN': 'SENSITIVE'}",
        '{"private_key": "-----BEGIN PRIVATE KEY-----\\nSENSITIVE\\n-----END PRIVATE KEY-----"}',
        '{"password": "a SENSITIVE phrase"}',
        "AccountName=a;AccountKey=SENSITIVE==;",
        "https://user:SENSITIVE@example.com/x",
        "https://example.com/x?sv=1&sig=SENSITIVE&X-Amz-Signature=SENSITIVE",
        "Authorization: Bearer SENSITIVE",
        "key id AKIASENSITIVE0000000 is unknown",
    ],
)
def test_no_credential_is_quoted(text):
    for error, log in [(text, ""), (f"std::bad_alloc {text}", ""), ("", text), ("", entry(text))]:
        message = load_failure(error, log).message
        assert "SENSITIVE" not in message
        assert "[hidden]" in message


PIECES = st.sampled_from([START_UP, BANNER, OLD_DRIVER, NO_GPUS, "E0102 1 1 a] ", '"', "\\ud800", "\ud800", "\n", "\0"])
TEXTS = st.lists(PIECES | st.text(), max_size=8).map("".join)


@given(TEXTS, TEXTS, st.sampled_from(Reason), st.none() | st.integers(-300, 300))
def test_any_text_gives_a_message_that_can_be_stored(error, log, fallback, exit_code):
    message = diagnose(error, log, fallback=fallback, exit_code=exit_code).message
    assert 0 < len(message) <= MAX_MESSAGE_LENGTH
    assert b"\0" not in message.encode()


@pytest.mark.parametrize(
    ("error", "ceiling"),
    [
        ("configuration specified max-batch 16 but TensorRT engine only supports max-batch 12", 12),
        ("model expected the shape of dimension 0 to be between 1 and 8 but received 16", 8),
        ("model expected the shape of dimension 0 to be between 4 and 8 but received 1", None),
        ("model expected the shape of dimension 1 to be between 1 and 128 but received 512", None),
        ("model does not support batching while non-zero max_batch_size is specified", 0),
        ("configuration specified max-batch 8 but model signature does not support batching", 0),
        ("hints for dynamic batching but the underlying engine doesn't support batching.", 0),
        # These are limits of a config, which another config does not have.
        ("inference request batch-size must be <= 4 for 'm'", None),
        ("batch size 16 for 'm', max allowed is 8", None),
    ],
)
def test_the_ceiling_of_a_models_file_is_read_from_the_stored_message(error, ceiling):
    for before in ("", "a long signature " * 500):
        assert batch_ceiling(load_failure(before + error, "").message) == ceiling
