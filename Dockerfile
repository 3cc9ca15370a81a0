ARG BASE=python:3.11-slim-bookworm

# Build tools are mounted where they are needed, and stay out of the image.
FROM ${BASE} AS tools
RUN python -m venv /tools && /tools/bin/pip install --no-cache-dir 'uv>=0.8,<1' 'hatchling>=1.27,<2'

FROM tools AS build
COPY pyproject.toml uv.lock /src/
RUN /tools/bin/uv export --project /src --frozen --no-dev --no-emit-project --quiet --output-file /requirements.txt

# The build that `tritune run` uses. Later ones need glibc 2.38, and hold more memory for each request.
# It asks by their plain names for two libraries that NVIDIA's server wheel holds under hashed ones.
FROM tools AS analyzer
RUN printf '%s --hash=sha256:%s --hash=sha256:%s\n' \
        tritonclient==2.51.0 \
        c485bb0123bdf310f90bc8b03d3489b28df2ffed55b30c7eee0b795b48113d52 \
        ee6f5a508409f6c95069f4d77d34e97bef84fb4a1aedb5d82ad0ad311ad128d5 \
        nvidia-pytriton==0.7.0 \
        21f063ff93bb426d0c06b7a55e7eb9efcfe62c0dddd9a908e9877e18710128df \
        f99e07ee56fe065337453956afba17d2673e02ec6a632c3de26ce6e7b32a0898 >/x86_64-and-aarch64.txt \
    && /tools/bin/pip install --no-cache-dir --no-deps --no-compile --target /wheels -r /x86_64-and-aarch64.txt \
    && install -D -t /opt/perf_analyzer/bin /wheels/bin/perf_analyzer \
    && install -D -m 644 /wheels/nvidia_pytriton.libs/libb64-* /opt/perf_analyzer/lib/libb64.so.0d \
    && install -D -m 644 /wheels/nvidia_pytriton.libs/libcudart-* /opt/perf_analyzer/lib/libcudart.so.12 \
    && install -m 644 -t /opt/perf_analyzer /wheels/LICENSE.txt \
    && rm -r /wheels

FROM ${BASE}
# USER is for kopf, which looks up its user's name, under an id that the cluster has assigned.
ENV PATH=/opt/tritune/bin:/opt/perf_analyzer/bin:$PATH LD_LIBRARY_PATH=/opt/perf_analyzer/lib \
    PYTHONUNBUFFERED=1 USER=tritune
CMD ["python", "-m", "tritune.controller", "/etc/tritune/settings.json"]

# kopf fails under a user that has no passwd entry.
COPY --from=build /requirements.txt /usr/src/
RUN --mount=type=bind,from=build,source=/tools,target=/tools \
    useradd --uid 65532 --no-log-init --no-create-home --shell /usr/sbin/nologin tritune \
    && python -m venv --without-pip /opt/tritune \
    && /tools/bin/uv pip install --python /opt/tritune --no-cache --no-deps --require-hashes -r /usr/src/requirements.txt \
    && find /opt/tritune/lib/*/site-packages/numpy -name tests -prune -exec rm -r {} + \
    && python -m compileall -q -j 0 /opt/tritune/lib

COPY --from=analyzer /opt/perf_analyzer /opt/perf_analyzer
RUN perf_analyzer --version

# The README is left out of the context, so that editing it rebuilds nothing.
COPY . /usr/src/tritune
RUN --mount=type=bind,from=build,source=/tools,target=/tools \
    cd /usr/src/tritune \
    && touch README.md \
    && /tools/bin/hatchling build --target wheel \
    && /tools/bin/uv pip install --python /opt/tritune --no-cache --no-deps dist/*.whl \
    && python -m compileall -q /opt/tritune/lib/*/site-packages/tritune \
    && rm -r dist README.md
USER 65532:65532
