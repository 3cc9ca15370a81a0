"""Log lines that name the job whose task wrote them."""

import logging
from contextvars import ContextVar

current_job: ContextVar[str] = ContextVar("current_job", default="-")


def _name_the_job(record: logging.LogRecord) -> bool:
    record.job = current_job.get()
    return True


def configure() -> None:
    handler = logging.StreamHandler()
    handler.addFilter(_name_the_job)
    logging.basicConfig(format="%(asctime)s %(levelname)s job=%(job)s %(message)s", handlers=[handler])
    # Not kopf's, which has a line for every event.
    logging.getLogger("tritune").setLevel(logging.INFO)
