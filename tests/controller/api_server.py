"""The API server in memory, in place of the library's ApiClient. It has only what a job's reconciler uses."""

import asyncio
import copy
import json
from contextlib import nullcontext, suppress
from datetime import UTC, datetime
from types import SimpleNamespace


class ApiServer:
    def __init__(self):
        self.objects = {}
        """By plural and name, since the tests have one namespace."""
        self.events = []
        """Each is a plural and a watch's event. An event's resourceVersion is its place here, from 1."""
        self._changed = asyncio.Event()

    def all(self, plural, selector=""):
        return [body for (kind, _), body in self.objects.items() if kind == plural and _selects(selector, body)]

    def put(self, plural, body):
        name, version = body["metadata"]["name"], str(len(self.events) + 1)
        last = self.objects.get((plural, name))
        new = {"uid": f"uid-{version}", "namespace": "team", "creationTimestamp": datetime.now(UTC).isoformat()}
        metadata = (last["metadata"] if last else new) | body["metadata"] | {"resourceVersion": version}
        metadata["generation"] = last["metadata"]["generation"] + (last.get("spec") != body.get("spec")) if last else 1
        self.objects[plural, name] = copy.deepcopy(body | {"metadata": metadata})
        return self._tell(plural, "MODIFIED" if last else "ADDED", self.objects[plural, name])

    def delete(self, plural, name):
        """With no garbage collector, so that whatever goes was deleted by the operator."""
        body = self.objects.pop((plural, name))
        metadata = body["metadata"] | {"resourceVersion": str(len(self.events) + 1)}
        return self._tell(plural, "DELETED", body | {"metadata": metadata})

    async def follow(self, plural, version=0):
        while True:
            while version == len(self.events):
                await self._changed.wait()
            (kind, event), version = self.events[version], version + 1
            if kind == plural:
                yield event

    def connect(self, fault=lambda method, path: None):
        """`fault` gives None, or a status to answer with and whether the request has taken effect all the same."""

        async def param_serialize(method, path, *, query_params, body, **_):
            return method, path, dict(query_params), body

        async def call_api(method, path, query, body, **_):
            await asyncio.sleep(0.01)
            failure, takes_effect = fault(method, path) or (None, True)
            plural, *rest = path.partition("/namespaces/")[2].split("/")[1:] or path.split("/")[-1:]
            status, answer = self._answer(method, plural, rest, query, body) if takes_effect else (None, None)
            status, answer = (failure, {"message": "injected"}) if failure else (status, answer)

            async def text(errors=None):
                return json.dumps(answer)

            content = SimpleNamespace(iter_any=lambda: self._stream(plural, query))
            response = SimpleNamespace(ok=status < 400, status=status, text=text, read=text, content=content)
            return SimpleNamespace(response=nullcontext(response))

        return SimpleNamespace(param_serialize=param_serialize, call_api=call_api)

    def _answer(self, method, plural, rest, query, body):
        if method == "POST":
            exists = (plural, body["metadata"]["name"]) in self.objects and plural != "events"
            return (409, {"message": "exists"}) if exists else (201, self.put(plural, body))
        if not rest:
            found = self.all(plural, query.get("labelSelector", ""))
            for item in found if method == "DELETE" else ():
                self.delete(plural, item["metadata"]["name"])
            return 200, {"items": found, "metadata": {"resourceVersion": str(len(self.events))}}
        stored = self.objects.get((plural, rest[0]))
        if method == "PATCH" and rest[1:] != ["status"]:
            return 200, self.put(plural, body)
        if stored is None:
            return 404, {"message": "not found"}
        if method == "PATCH":
            uid, status = (step["value"] for step in body)
            if uid != stored["metadata"]["uid"]:
                return 422, {"message": "the test failed"}
            return 200, self.put(plural, stored | {"status": status})
        if method == "PUT":
            return 200, self.put(plural, body)
        return 200, self.delete(plural, rest[0]) if method == "DELETE" else stored

    async def _stream(self, plural, query):
        events = self.follow(plural, int(query["resourceVersion"]))
        end = asyncio.get_running_loop().time() + query["timeoutSeconds"]
        with suppress(TimeoutError):
            while True:
                async with asyncio.timeout_at(end):
                    event = await anext(events)
                if _selects(query.get("labelSelector", ""), event["object"]):
                    yield json.dumps(event).encode() + b"\n"

    def _tell(self, plural, kind, body):
        self.events.append((plural, {"type": kind, "object": body}))
        self._changed.set()
        self._changed = asyncio.Event()
        return body


def _selects(selector, body):
    wanted = dict(term.split("=") for term in selector.split(",") if term)
    return wanted.items() <= body["metadata"].get("labels", {}).items()
