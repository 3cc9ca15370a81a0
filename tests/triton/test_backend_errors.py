"""What real backends say: recorded from ONNX Runtime and the Python backend, and as the others' sources word it."""

import json
from pathlib import Path

import pytest

from tests.triton.test_diagnosis import START_UP, entry
from tritune.api.reasons import Reason
from tritune.triton.diagnosis import diagnose
from tritune.triton.server_flags import unknown_flag
from tritune.triton.symptoms import batch_ceiling

SAMPLES = Path(__file__).parent / "samples"
# Each has the load API's error or perf_analyzer's log, and the server's log. Only their folders were renamed.
RECORDED = json.loads((SAMPLES / "triton-2.51-onnxruntime-1.20.errors.json").read_text())
REPORT = (SAMPLES / "perf_analyzer-2.60.stdout.txt").read_text()
LOADS = {
    "opset": ("ModelLoadFailed", "support for domain ai.onnx is till opset 21.", "later release"),
    "ir_version": ("ModelLoadFailed", "IR version: 13, max supported IR version: 10", "later release"),
    "lfs_pointer": ("ModelLoadFailed", "Git LFS pointer", "git lfs pull"),
    "truncated": ("ModelLoadFailed", "cut short", "copy it again whole"),
    "empty_file": ("ModelLoadFailed", "does not have a graph", "its size"),
    "file_name": ("ModelLoadFailed", "file_name/1/model.onnx", "default_model_filename"),
    "external_data": ("ModelLoadFailed", "model.onnx_data", "external data"),
    "custom_op": ("ModelLoadFailed", "acme:Foo", "library"),
    "no_kernel": ("ModelLoadFailed", "Tanh(13)", "data types"),
    "warmup": ("ModelLoadFailed", "missing required input(s) ['x']", "Check"),
    "input_name": ("InvalidConfig", "'image', allowed inputs are: x", "config.pbtxt"),
    "output_name": ("InvalidConfig", "'logits', allowed outputs are: y", "config.pbtxt"),
    "inputs_count": ("InvalidConfig", "expects 1 inputs, model provides 2", "config.pbtxt"),
    "dims": ("InvalidConfig", "complete shape [-1,5]", "config.pbtxt"),
    "rank": ("InvalidConfig", "complete shape [-1,1,4]", "config.pbtxt"),
    "datatype": ("InvalidConfig", "model provides TYPE_FP32", "config.pbtxt"),
    "sequence_control": ("InvalidConfig", "sequence control 'START'", "config.pbtxt"),
    "parameter": ("InvalidConfig", "'many'", "`parameters`"),
    "execution_mode": ("InvalidConfig", "0 or 1 but got 7", "`parameters`"),
    "accelerator": ("InvalidConfig", "'fast'", "`optimization`"),
    "fixed_batch": ("EngineBatchLimit", "is [1,4]", "dynamic batch dimension"),
    "fixed_batch_bare": ("EngineBatchLimit", "does not support batching", "dynamic batch dimension"),
}
# With whether other inputs may mend it.
REQUESTS = {
    "token_ids": (True, "inclusive range [-10,9]", "vocabulary"),
    "ensemble_ids": (True, "inclusive range [-10,9]", "vocabulary"),
    "reshape_batch": (True, "Input shape:{2,4}, requested shape:{1,4}", "dynamic batch dimension"),
    "ensemble": (True, "ValueError: this is not a picture (at /models/q_step/1/model.py(5)", ""),
    "traceback": (True, "ZeroDivisionError: division by zero", ""),
    "output_batch": (False, "at least 2 in model output, got 1", "max_batch_size"),
    "queue_size": (False, "Exceeds maximum queue size", "default_queue_policy"),
    "queue_timeout": (False, "Request timeout expired", "default_queue_policy"),
    "callee": (False, "Model 'dims' is not ready", "members"),
    "corrid": (False, "input 'ID'", "CONTROL_SEQUENCE_CORRID"),
    "seq_idle": (False, "START flag", "max_sequence_idle_microseconds"),
}


def load(error, log=""):
    return diagnose(error, START_UP + log, fallback=Reason.MODEL_LOAD_FAILED)


def request(error, log=""):
    return diagnose(error, START_UP + log, fallback=Reason.INFERENCE_FAILED)


def lines(failure):
    cause, _, rest = failure.message.partition("\n")
    return cause, rest


@pytest.mark.parametrize("name", LOADS)
def test_a_recorded_load_leads_with_its_cause(name):
    reason, proof, advice = LOADS[name]
    error, log = RECORDED[name]["error"], RECORDED[name]["log"]
    for failure in (load(error, log), load(error), load("", log)):
        cause, rest = lines(failure)
        assert (failure.reason, proof in cause, advice in rest) == (reason, True, True), failure.message
        assert "onnxruntime::" not in failure.message
        assert batch_ceiling(failure.message) == (0 if reason == "EngineBatchLimit" else None)


@pytest.mark.parametrize("name", REQUESTS)
def test_a_recorded_request_leads_with_its_cause_and_blames_inputs_only_if_they_can_be_it(name):
    of_inputs, proof, advice = REQUESTS[name]
    error, log = RECORDED[name]["error"], RECORDED[name]["log"]
    # perf_analyzer's report is on another stream than its errors.
    for output in (error, REPORT + error, error + REPORT, error + REPORT.partition("16\n")[2]):
        failure = request(output, log)
        cause, rest = lines(failure)
        assert (failure.reason, failure.of_inputs) == ("InferenceFailed", of_inputs)
        assert (proof in cause, advice in rest, "\n" in rest) == (True, True, False), failure.message
        assert [w for w in ("CUDA", "count", "UINT64_MAX", "Client", "onnxruntime::") if w in failure.message] == []


@pytest.mark.parametrize(
    ("error", "reason", "advice"),
    [
        ("Serialization assertion failed.Version tag does not match. Note: Current Version: 236", None, "Rebuild"),
        ("Serialization Error in verifyHeader: 0 (Magic tag does not match)", None, "git lfs pull"),
        ("unable to load model 'm', TensorRT backend supports only GPU device", "NoGpu", "KIND_GPU"),
        ("graph spec expects 'batch_size' to be >= 1 and <= 4", "InvalidConfig", "config.pbtxt"),
        ("unable to find '/models/m/1/model.plan' for model instance 'm_0'", None, "default_model_filename"),
        ("PytorchStreamReader failed reading zip archive: failed finding central directory", None, "git lfs pull"),
        ("PytorchStreamReader failed locating file constants.pkl: file not found", None, "torch.jit.save"),
        ("input 'x' does not follow <name>__<index> naming convention.", "InvalidConfig", "config.pbtxt"),
        ("openvino error in reading model : Exception from a.cpp:9:\nUnable to read the model: m.xml", None, "lfs"),
        ("expected the parameter 'NUM_STREAMS' to be either AUTO/NUMA/<int_value>, got x", "InvalidConfig", "param"),
        ("failed to load model: Op type not registered 'DecodeImage' in binary running on a", None, "library"),
        ("parameter 'TF_NUM_INTRA_THREADS' must be non-negative number", "InvalidConfig", "`parameters`"),
        ("PermissionError: [Errno 13] Permission denied: '/models/m/1/weights'", "StorageAccess", "runAsUser"),
    ],
)
def test_a_load_on_another_backend(error, reason, advice):
    frames = "".join(f"\nframe #{n}: c10::Error::Error() + 0xae (0x7f in libc10.so)" for n in range(40))
    failure = load(f"load failed for model 'm': version 1 is at UNAVAILABLE state: Internal: {error}{frames}\n;\n")
    cause, rest = lines(failure)
    assert (failure.reason, advice in rest) == (reason or "ModelLoadFailed", True), failure.message
    assert cause.endswith(error.rpartition("\n")[2].replace("'m_0'", "'m'"))


def test_a_cause_that_only_the_log_has_leads_and_the_error_follows():
    error = "unable to create TensorRT engine: Error Code 4: Internal Error (Engine deserialization failed.)"
    cause, rest = lines(load(error, entry("Version tag does not match. Note: Current Version: 236") + entry(error)))
    assert "Version tag does not match" in cause
    assert rest.startswith(error)


@pytest.mark.parametrize(
    "error",
    [
        "Request JSON size exceeds the maximum allowed value. Use --http-max-input-size to increase the limit.",
        "This protocol is restricted, expecting header 'triton-grpc-protocol-a'",
        "sequence batching control 'ID' data-type is 'UINT64', but model 'm' expects 'BYTES'",
        "HTTP end point doesn't support models with decoupled transaction policy",
        "expected requests with batch size '8', got '1'... this error can be avoided",
        "Failed to process the request(s) for model 'm_0_0', message: NameError: name 'np' is not defined",
    ],
)
def test_what_no_input_can_mend_has_advice_of_its_own(error):
    failure = request(error)
    assert (failure.reason, failure.of_inputs) == ("InferenceFailed", False)
    assert "inputs" not in lines(failure)[1] != ""


def test_the_requests_own_error_leads_whatever_the_log_holds():
    loaded = "I0102 03:04:05.678901 1 model_lifecycle.cc:839] \"successfully loaded 'm'\"\n"
    recovered = entry("CUDA out of memory, so the cache is off")
    assert request("ValueError: no picture", recovered + loaded).message == "ValueError: no picture"
    failure = request("ValueError: no picture", loaded + recovered)
    assert (failure.reason, lines(failure)[0]) == ("InferenceFailed", "ValueError: no picture")
    assert "CUDA out of memory" in lines(failure)[1]


def test_the_log_explains_an_error_that_says_only_that_it_failed():
    error = "Thread [0] had error: unable to enqueue for inference m_0"
    assert request(error, entry("Error Code 1: Cuda Runtime (out of memory)")).reason == "GpuOutOfMemory"


def test_torchscripts_tracebacks_give_way_to_their_exception():
    frames = '  File "code/__torch__/net.py", line 9, in forward\n    x = y\n        ~~~~ <--- HERE\n' * 50
    error = (
        "PyTorch execute failure: The following operation failed in the TorchScript interpreter.\n"
        f"Traceback of TorchScript, serialized code (most recent call last):\n{frames}\n"
        "Traceback of TorchScript, original code (most recent call last):\n/src/net.py(3): forward\n"
        "RuntimeError: Expected 3 channels, but got 1\n"
    )
    message = request(f"Thread [0] had error: {error}\n").message
    assert "interpreter. RuntimeError: Expected 3 channels, but got 1 (at " in message
    assert "HERE" not in message


@pytest.mark.parametrize("size", [100, 3000, 300_000])
def test_a_cause_before_or_after_a_mass_of_data_is_never_cut(size):
    for failure in (request, load):
        cause = lines(failure(f"ValueError: cannot read [{'0.5, ' * size}]: it has no header"))[0]
        assert "ValueError: cannot read" in cause
        assert cause.endswith("it has no header")


def test_a_crash_leads_with_what_was_thrown():
    thrown = "terminate called after throwing an instance of 'std::logic_error'\n  what():  no weights\n"
    stack = "Signal (6) received.\n" + "".join(f"{n:2}# 0x00007F in /usr/lib/libc.so.6\n" for n in range(30))
    error = "Thread [0] had error: Socket closed"
    failure = diagnose(error, f"warming\n{thrown}{stack}", fallback=Reason.SERVER_CRASHED, exit_code=134)
    assert lines(failure)[0] == "The server stopped (the server was ended by SIGABRT): what(): no weights"


@pytest.mark.parametrize("said", ["unrecognized option '--turbo'", "Error: Invalid long option '--turbo=1'"])
def test_an_unknown_flag_in_the_words_of_each_release(said):
    assert unknown_flag(said) == "--turbo"
