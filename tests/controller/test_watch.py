"""List-then-watch, under answers that a cluster gives only by chance."""

import asyncio
import json
from contextlib import aclosing, nullcontext
from types import SimpleNamespace

import pytest

from tritune.runtime.kubernetes.api.client import KubeClient, Refused
from tritune.runtime.kubernetes.api.informer import Informer


def pod(name, version=1):
    return {"metadata": {"name": name, "uid": name, "resourceVersion": str(version)}}


def page(*names, version, more=""):
    return {"items": [pod(name) for name in names], "metadata": {"resourceVersion": str(version), "continue": more}}


def event(kind, body):
    return {"type": kind, "object": body}


EXPIRED = event("ERROR", {"code": 410, "message": "too old"})


class Script:
    """Answers each request with the next of a page, a watch's events or a status, and then with silence."""

    def __init__(self, *answers):
        self.answers, self.queries, self.ended = list(answers), [], asyncio.Event()

    async def param_serialize(self, method, path, *, query_params, **_):
        return (dict(query_params),)

    async def call_api(self, query, **_):
        self.queries.append(query)
        if not self.answers:
            self.ended.set()
            await asyncio.Future()
        answer = self.answers.pop(0)
        status = answer if isinstance(answer, int) else 200

        async def text(errors=None):
            return json.dumps(answer if status == 200 else {"message": "no"})

        async def chunks():
            stream = "".join(json.dumps(entry) + "\n" for entry in answer).encode() + b'{"type": "cut'
            for start in range(0, len(stream), 7):
                yield stream[start : start + 7]

        content = SimpleNamespace(iter_any=chunks)
        response = SimpleNamespace(ok=status == 200, status=status, text=text, read=text, content=content)
        return SimpleNamespace(response=nullcontext(response))


async def test_an_informer_resumes_a_broken_watch_and_lists_again_only_after_a_gap():
    script = Script(
        page("a", version=5, more="next"),
        page("b", version=5),
        [event("DELETED", pod("a", 6)), event("BOOKMARK", {"metadata": {"resourceVersion": "7"}})],
        503,
        [EXPIRED],
        page("c", version=9),
    )
    seen = []
    informer = Informer(KubeClient(script), "pods", dict, lambda: seen.append([name for _, name in informer.views]))
    running = asyncio.create_task(informer.run())
    await asyncio.wait_for(script.ended.wait(), 60)
    running.cancel()
    assert (seen, informer.is_complete) == ([["a", "b"], ["b"], ["c"]], True)
    asked = [query.get("resourceVersion") or query.get("continue") for query in script.queries]
    assert asked == [None, "next", "5", "7", "7", None, "9"]


async def test_states_come_at_each_change_and_after_each_quiet_spell_until_a_refusal():
    changes = [event("ADDED", pod("b", 2)), event("DELETED", pod("a", 3))]
    script = Script(page("a", version=1), changes, page("b", version=3), [EXPIRED], page(version=9), 403)
    async with aclosing(KubeClient(script).states("/pods", {})) as states:
        for expected in (["a"], ["a", "b"], ["b"], ["b"], []):
            assert [body["metadata"]["name"] for body in await anext(states)] == expected
        with pytest.raises(Refused):
            await anext(states)
    assert [query["timeoutSeconds"] for query in script.queries if "watch" in query] == [2, 3, 4]
