# Stands in for NVIDIA's server and SDK images on the test cluster: Triton 2.51 with the Python backend, and
# perf_analyzer. The context is the folder of wheels that `tritune run` unpacks.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}
# Under NumPy 2 this Triton silently corrupts every input.
RUN python -m venv /opt/python \
    && /opt/python/bin/pip install --no-cache-dir 'numpy<2' \
    && useradd --uid 1000 triton-server
COPY . /opt/wheels
RUN ln -s /opt/wheels/pytriton/tritonserver /opt/tritonserver \
    && cp /opt/tritonserver/python_backend_stubs/3.11/* /opt/tritonserver/backends/python/
ENV PATH=/opt/python/bin:/opt/tritonserver/bin:/opt/wheels/bin:$PATH LD_LIBRARY_PATH=/opt/wheels/lib
# For the test of a repository that comes from an image.
RUN mkdir -p /opt/test-models/echo/1 && cd /opt/test-models/echo \
    && printf '%s\n' 'backend: "python" max_batch_size: 1 version_policy { latest { num_versions: 1 } }' \
        'input { name: "x" data_type: TYPE_FP32 dims: 4 } output { name: "y" data_type: TYPE_FP32 dims: 4 }' >config.pbtxt \
    && printf '%s\n' 'import os, time, triton_python_backend_utils as pb' \
        'assert os.environ["TEXT"].encode().hex() == os.environ["TEXT_AS_HEX"]' \
        'class TritonPythonModel:' \
        '    def execute(self, requests):' \
        '        time.sleep(0.03)' \
        '        return [pb.InferenceResponse([pb.Tensor("y", r.inputs()[0].as_numpy())]) for r in requests]' >1/model.py
