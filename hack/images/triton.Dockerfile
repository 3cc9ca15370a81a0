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
