"""Logs as JSON lines, each with the job whose task wrote it."""

import logging
from contextvars import ContextVar

from pythonjsonlogger.json import JsonFormatter

current_job: ContextVar[str | None] = ContextVar("current_job", default=None)


def _name_the_job(record: logging.LogRecord) -> bool:
    record.job = current_job.get()
    return True


def configure() -> None:
    handler = logging.StreamHandler()
    handler.addFilter(_name_the_job)
    handler.setFormatter(
        JsonFormatter(["levelname", "job", "message"], rename_fields={"levelname": "level"}, timestamp="time")
    )
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    # Not kopf's, which has a line for every event.
    logging.getLogger("tritune").setLevel(logging.INFO)
