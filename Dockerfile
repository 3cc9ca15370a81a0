ARG BASE=python:3.11-slim-bookworm

# Build tools are mounted where they are needed, and stay out of the image.
FROM ${BASE} AS tools
RUN python -m venv /tools && /tools/bin/pip install --no-cache-dir 'uv>=0.8,<1' 'hatchling>=1.27,<2'

FROM tools AS build
COPY pyproject.toml uv.lock /src/
RUN /tools/bin/uv export --project /src --frozen --no-dev --no-emit-project --quiet --output-file /requirements.txt

FROM ${BASE}
ENV PATH=/opt/tritune/bin:$PATH PYTHONUNBUFFERED=1
CMD ["python", "-m", "tritune.controller", "/etc/tritune/settings.json"]

# kopf fails under a user that has no passwd entry.
COPY --from=build /requirements.txt /usr/src/
RUN --mount=type=bind,from=build,source=/tools,target=/tools \
    useradd --uid 65532 --no-log-init --no-create-home --shell /usr/sbin/nologin tritune \
    && python -m venv --without-pip /opt/tritune \
    && /tools/bin/uv pip install --python /opt/tritune --no-cache --no-deps --require-hashes -r /usr/src/requirements.txt \
    && find /opt/tritune/lib/*/site-packages/numpy -name tests -prune -exec rm -r {} + \
    && python -m compileall -q -j 0 /opt/tritune/lib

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
