"""Resources as Argo CD sees them: its marks, and the shipped health check in a real Lua 5.1."""

import json
import os
import subprocess
from contextlib import contextmanager
from functools import cache

from tests.cluster.cluster import KUBECONFIG, ROOT, Refusal, eventually, tool

PATCH = ROOT / "examples/gitops/argocd/health.yaml"
# What Argo CD, Flux and Helm know their objects by.
TRACKING = {
    "labels": {
        "app.kubernetes.io/instance": "app",
        "app.kubernetes.io/managed-by": "Helm",
        "kustomize.toolkit.fluxcd.io/name": "app",
        "kustomize.toolkit.fluxcd.io/namespace": "flux-system",
    },
    "annotations": {
        "argocd.argoproj.io/tracking-id": "app:tritune.dev/ProfileJob:serving/job",
        "meta.helm.sh/release-name": "app",
    },
}
# Argo CD opens the base, package and table libraries and two functions of os, and stops a script after a second.
# A count of instructions stands in for the second.
SANDBOX = """
assert(_VERSION == "Lua 5.1", "Argo CD runs Lua 5.1, and this is " .. _VERSION)
local write = io.write
debug.sethook(function() error("the script runs too long") end, "", 100000)
debug.setmetatable("", nil)
for _, name in ipairs({"string", "math", "io", "debug", "coroutine"}) do _G[name], package.loaded[name] = nil, nil end
os = {date = os.date, time = os.time}
package.loaded.os = os
"""


def is_tracked(resource):
    return any(marks.items() & resource["metadata"].get(part, {}).items() for part, marks in TRACKING.items())


def literal(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"[{literal(key)}]={literal(entry)}" for key, entry in value.items()) + "}"
    if isinstance(value, list):
        return "{" + ",".join(map(literal, value)) + "}"
    if isinstance(value, str):
        return '"' + "".join(f"\\{byte:03}" for byte in value.encode()) + '"'
    return "nil" if value is None else json.dumps(value)


@cache
def interpreter():
    subprocess.run([ROOT / "hack/programs.sh", "lua"], check=True)
    return ROOT / ".tools/bin/lua"


@cache
def settings():
    """The data of argocd-cm, once kubectl has patched it."""
    before = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "argocd-cm"}}
    after = tool("kubectl", "patch", "--local", "--filename=-", f"--patch-file={PATCH}", "--output=json", given=before)
    return json.loads(after)["data"]


def run(script, resource):
    program = f"""{SANDBOX}
        obj = {literal(resource)}
        local result = (function() {script} end)()
        write(result.status, " ", result.message)"""
    done = subprocess.run([interpreter(), "-"], input=program, capture_output=True, text=True, timeout=60)
    if done.returncode != 0:
        raise Refusal(done.stderr)
    return tuple(done.stdout.split(" ", 1))


def health(resource):
    """Its status and message, as Argo CD would show them."""
    return run(settings()[f"resource.customizations.health.tritune.dev_{resource['kind']}"], resource)


def check(seen, moment, words, *moments):
    """Checks every version that a resource has had against `words`, once it has been through the given moments."""
    eventually(lambda: set(moments) <= set(map(moment, seen())), f"the watch to show {moments}")
    for body in seen():
        status, (word, message) = body["status"], health(body)
        assert word == words[moment(body)], body
        assert health({key: body[key] for key in body.keys() - {"status"}})[0] == "Progressing"
        tells_the_status = message == f"{status.get('reason')}: {status.get('message')}"
        assert tells_the_status == (moment(body) in (status.get("phase"), status.get("reason"))), message


@contextmanager
def watching(collection, file):
    """Gives a function that lists every version of the collection's objects from now on."""
    path = f"/apis/tritune.dev/v1alpha1/{collection}"
    start = json.loads(tool("kubectl", "get", f"--raw={path}"))["metadata"]["resourceVersion"]
    command = [ROOT / ".tools/bin/kubectl", "get", f"--raw={path}?watch=true&resourceVersion={start}"]

    def seen():
        *whole_lines, _ = file.read_bytes().split(b"\n")
        return [json.loads(line)["object"] for line in whole_lines]

    environment = os.environ | {"KUBECONFIG": str(KUBECONFIG)}
    with file.open("w") as events, subprocess.Popen(command, env=environment, stdout=events) as watch:
        try:
            yield seen
        finally:
            watch.terminate()
