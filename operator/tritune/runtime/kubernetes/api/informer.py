"""All objects of one kind, kept current by a watch.

kopf does not say when a listing is complete, nor what was deleted between two watches. A policy deletes jobs, so it
has to know both.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing
from http import HTTPStatus
from typing import Generic, TypeVar

from tritune.runtime.kubernetes.api.client import LISTED, SYNCED, Json, KubeClient, Refused, path_of

MAX_PAUSE_SECONDS = 30

Key = tuple[str, str]
"""A namespace, which is empty for a cluster-wide object, and a name."""
View = TypeVar("View")

logger = logging.getLogger(__name__)


def key_of(body: Json) -> Key:
    return body["metadata"].get("namespace", ""), body["metadata"]["name"]


class Informer(Generic[View]):
    def __init__(
        self,
        client: KubeClient,
        plural: str,
        view: Callable[[Json], View],
        changed: Callable[[], None] = lambda: None,
        *,
        optional: bool = False,
        namespace: str | None = None,
        selector: str | None = None,
        bodies: bool = True,
    ) -> None:
        """Only `view` of each object is kept, and `changed` is called only if that has changed.

        An `optional` kind has no objects while its CRD is not installed. Without `bodies`, only metadata is sent.
        """
        self._optional, self._bodies, self._path = optional, bodies, path_of(plural, namespace)
        self._query = {"labelSelector": selector} if selector else {}
        self._client, self._plural, self._view, self._changed = client, plural, view, changed
        self.views: dict[Key, View] = {}
        self.is_complete = False
        self._versions: dict[Key, int] = {}

    def wrote(self, body: Json) -> None:
        """Takes the answer to a write of ours, so that it is not made again while the watch lags."""
        self._take("MODIFIED", body)

    async def run(self) -> None:
        pause, told = 1, ""
        while True:
            listed: dict[Key, View] = {}
            try:
                async with aclosing(self._client.watch(self._path, self._query, bodies=self._bodies)) as events:
                    async for kind, body in events:
                        if kind == LISTED:
                            listed[key_of(body)] = self._view(body)
                        elif kind == SYNCED:
                            self.views, self._versions, self.is_complete = listed, {}, True
                            self._changed()
                        else:
                            self._take(kind, body)
                            pause = 1
            except Exception as error:  # whatever it was, the watch must go on
                if self._optional and isinstance(error, Refused) and error.status == HTTPStatus.NOT_FOUND:
                    if self.views or not self.is_complete:
                        self.views, self.is_complete = {}, True
                        self._changed()
                    await asyncio.sleep(MAX_PAUSE_SECONDS)
                    continue
                if told != (told := str(error)):
                    logger.warning("Work is put off, since %s cannot be watched: %s", self._plural, error)
                pause = min(2 * pause, MAX_PAUSE_SECONDS)
            self.is_complete = False
            await asyncio.sleep(pause / 2)

    def _take(self, kind: str, body: Json) -> None:
        key, version = key_of(body), int(body["metadata"]["resourceVersion"])
        # An event and the answer to a write may pass each other.
        if version < self._versions.get(key, 0):
            return
        if kind == "DELETED":
            self._versions.pop(key, None)
            self.views.pop(key, None)
            self._changed()
            return
        self._versions[key], view = version, self._view(body)
        if key not in self.views or self.views[key] != view:
            self.views[key] = view
            self._changed()
