"""Each failure that this Triton can be made to have, diagnosed from what it really prints."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.local.programs import serving, write_model
from tritune.api.reasons import Reason
from tritune.triton.diagnosis import diagnose, is_hopeless

TENSORS = 'input [{name: "x" data_type: TYPE_FP32 dims: [4]}] output [{name: "y" data_type: TYPE_FP32 dims: [-1]}] '
CONFIG = f'backend: "python" max_batch_size: 4 {TENSORS} instance_group [{{kind: KIND_CPU}}] '
# More than any /dev/shm holds, so that the first growth fails without filling it.
HUGE_GROWTH = f"--backend-config=python,shm-growth-byte-size={2**50}"


def code(initialize="pass", execute="pass", outputs=1):
    return f"""
import os
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def initialize(self, args):
        {initialize}

    def execute(self, requests):
        {execute}
        return [pb.InferenceResponse([pb.Tensor("y", np.zeros((1, {outputs}), np.float32))]) for _ in requests]
"""


def ensemble(member):
    maps = 'input_map {key: "x" value: "x"} output_map {key: "y" value: "y"}'
    step = f'{{model_name: "{member}" model_version: -1 {maps}}}'
    return f'platform: "ensemble" max_batch_size: 4 {TENSORS} ensemble_scheduling {{step [{step}]}}'


TENSORFLOW = CONFIG.replace('backend: "python"', 'platform: "tensorflow_savedmodel"')
CAUGHT_IMPORT = "print('ModuleNotFoundError: No module named apex', flush=True)"
LOADS = {
    "no_version": (CONFIG, None, "VersionMissing", "at least one version"),
    "policy": (CONFIG + "version_policy {specific {versions: [7]}}", code(), "VersionMissing", "version_policy"),
    "onnx": (CONFIG.replace("python", "onnxruntime"), code(), "BackendMissing", "'onnxruntime'"),
    "saved_model": (TENSORFLOW, code(), "BackendMissing", "after 25.02"),
    "typo": (CONFIG + "max_batch: 3", code(), "InvalidConfig", 'no field named "max_batch"'),
    "preferred": (CONFIG + "dynamic_batching {preferred_batch_size: [9]}", code(), "InvalidConfig", "preferred size"),
    "misnamed": (CONFIG + 'name: "other"', code(), "InvalidConfig", "must equal model name"),
    "bare": (None, None, "InvalidConfig", "numbered folder"),
    "gpu": (CONFIG.replace("CPU", "GPU"), code(), "NoGpu", "no GPUs are available"),
    "imports": (CONFIG, "import absent_package", "PythonImportError", "'absent_package'"),
    "outer": (ensemble("imports"), "", "PythonImportError", "'absent_package'"),
    "gap": (ensemble("gone"), "", "ModelNotFound", "'gone'"),
    "greedy": (CONFIG, code("bytearray(2**60)"), "HostOutOfMemory", "MemoryError"),
    "odd": (CONFIG, code("raise ValueError('no wéights')"), "ModelLoadFailed", "ValueError: no wéights (at "),
}
REQUESTS = {
    "picky": (code(CAUGHT_IMPORT, "raise IndexError('no such id')"), "InferenceFailed", "IndexError: no such id"),
    "wordy": (code(outputs=2**20), "SharedMemoryFull", "spec.server.shmSize"),
    "dying": (code(execute="os._exit(3)"), "ServerCrashed", "Python process died"),
}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    for name, (config, text, *_) in LOADS.items():
        write_model(repository, name, config, text)
    for name, (text, *_) in REQUESTS.items():
        write_model(repository, name, CONFIG, text)
    with serving(repository, tmp_path_factory.mktemp("server") / "log", HUGE_GROWTH) as server:
        server.start_up = server.log()
        yield server


@pytest.fixture
def log(triton):
    """The start-up lines, which must never be blamed, and those of this test."""
    before = len(triton.log())
    return lambda: triton.start_up + triton.log()[before:]


@pytest.mark.parametrize("name", LOADS)
def test_a_failed_load_gets_its_reason_and_its_proof(triton, log, name):
    *_, reason, proof = LOADS[name]
    failure = diagnose(triton.load(name), log(), fallback=Reason.MODEL_LOAD_FAILED)
    assert (failure.reason, failure.message.count(proof)) == (reason, 1), failure.message
    assert "CUDA driver" not in failure.message
    assert not is_hopeless(log())


def test_an_override_that_triton_refuses_is_an_invalid_config(triton, log):
    failure = diagnose(triton.load("odd", {"colour": 1}), log(), fallback=Reason.MODEL_LOAD_FAILED)
    assert failure.reason == "InvalidConfig"
    assert "colour" in failure.message


@pytest.mark.parametrize("name", REQUESTS)
def test_a_failed_request_gets_its_reason_and_is_quoted_once(triton, log, name):
    _, reason, proof = REQUESTS[name]
    assert not triton.load(name)
    output = triton.analyze(name, "--concurrency-range", 3, "-p", 200).stdout
    failure = diagnose(output, log(), fallback=Reason.INFERENCE_FAILED)
    assert (failure.reason, failure.message.count(proof)) == (reason, 1), failure.message
    assert "Measurement" not in failure.message


@pytest.mark.parametrize(
    ("flags", "proof"),
    [(["--colour"], "unrecognized option '--colour'"), (["-b", "0"], "batch size"), ([], "unknown model: 'absent'")],
)
def test_perf_analyzers_own_error_comes_without_its_usage(triton, log, flags, proof):
    failure = diagnose(triton.analyze("absent", *flags).stdout, log(), fallback=Reason.LOAD_GENERATOR_FAILED)
    assert failure.reason == "LoadGeneratorFailed"
    assert proof in failure.message
    assert len(failure.message.splitlines()) == 2, failure.message


@pytest.mark.parametrize(
    ("name", "source", "proof"),
    [("hollow", "", "hollow/1/model.py"), *((name, code(), "through a shell") for name in ("it's", "a(b)", "a<b"))],
    ids=lambda value: value[:8],
)
def test_a_load_that_will_never_answer_is_told_from_the_log(tmp_path, name, source, proof):
    write_model(tmp_path / "models", name, CONFIG, source)
    with ThreadPoolExecutor() as pool, serving(tmp_path / "models", tmp_path / "log") as server:
        loading = pool.submit(server.load, name)
        while not is_hopeless(server.log()):
            assert not loading.done()
            time.sleep(0.05)
        failure = diagnose("Loading took too long.", server.log(), fallback=Reason.TIMED_OUT)
    assert failure.reason == "ModelLoadFailed"
    assert proof in failure.message


def ended(repository, tmp_path, *flags, env=None):
    with serving(repository, tmp_path / "log", *flags, env=env) as server:
        return diagnose("", server.log(), fallback=Reason.SERVER_CRASHED, exit_code=server.process.wait(60))


def test_a_missing_repository_is_storage_access(tmp_path):
    failure = ended(tmp_path / "absent", tmp_path)
    assert failure.reason == "StorageAccess"
    assert "absent" in failure.message


def test_a_bad_server_flag_is_quoted_without_the_usage_or_the_key(tmp_path):
    failure = ended(tmp_path, tmp_path, "--grpc-restricted-protocol=colour:tritune-key=0123abcd")
    assert failure.reason == "ServerCrashed"
    assert "colour" in failure.message
    assert "0123abcd" not in failure.message
    assert len(failure.message.splitlines()) == 3, failure.message


class Forbidden(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_error(403)


def test_a_bucket_that_refuses_is_storage_access(tmp_path):
    env = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "wrong", "AWS_EC2_METADATA_DISABLED": "true"}
    with ThreadingHTTPServer(("127.0.0.1", 0), Forbidden) as bucket:
        threading.Thread(target=bucket.serve_forever, daemon=True).start()
        try:
            failure = ended(f"s3://127.0.0.1:{bucket.server_port}/models", tmp_path, env=env)
        finally:
            bucket.shutdown()
    assert failure.reason == "StorageAccess"
    assert "spec.repository.credentials" in failure.message
