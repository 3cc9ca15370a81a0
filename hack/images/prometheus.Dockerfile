# Stands in for Prometheus's own image on the test cluster.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}
COPY prometheus /usr/local/bin/
ENTRYPOINT ["prometheus"]
