"""The test cluster as a user sees it: through kubectl and helm."""

import json
import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
KUBECONFIG = ROOT / ".cluster/kubeconfig"
RELEASE, OPERATOR_NAMESPACE = "tritune", "tritune-system"
OPERATOR = "app.kubernetes.io/component=operator"
TRITON_IMAGE = "localhost/tritune-triton:test"
ON_CPU = {"resources": {"limits": {"nvidia.com/gpu": 0}}}
# Only stops a hang; it is no speed target.
PATIENCE_SECONDS = 300


class Refusal(Exception):
    pass


def tool(program, *words, given=None):
    """Runs one of the checkout's own programs against the checkout's own cluster."""
    environment = os.environ | {"KUBECONFIG": str(KUBECONFIG), "KUBECACHEDIR": str(ROOT / ".cluster/kubectl-cache")}
    command = [ROOT / ".tools/bin" / program, *words]
    text = None if given is None else json.dumps(given)
    done = subprocess.run(
        command, input=text, env=environment, capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )
    if done.returncode != 0:
        raise Refusal(done.stderr)
    return done.stdout


def eventually(look, what):
    """The first true value that `look` gives."""
    give_up = time.monotonic() + PATIENCE_SECONDS
    while not (found := look()):
        assert time.monotonic() < give_up, f"gave up waiting for {what}"
        time.sleep(0.5)
    return found


def profile_job(name, spec):
    return {"apiVersion": "tritune.dev/v1alpha1", "kind": "ProfileJob", "metadata": {"name": name}, "spec": spec}


@dataclass(frozen=True)
class Namespace:
    name: str

    def kubectl(self, *words, given=None):
        return tool("kubectl", "--namespace", self.name, *words, given=given)

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output=json"))

    def items(self, kinds, selector=""):
        return self.get(kinds, f"--selector={selector}")["items"]

    def apply(self, body, *flags):
        return self.kubectl("apply", "--filename=-", *flags, given=body)

    def files(self, name, files, *, create=True):
        """A source for a job that holds {path: text}."""
        data = {f"file{index}": text for index, text in enumerate(files.values())}
        if create:
            self.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data})
        items = [{"key": key, "path": path} for key, path in zip(data, files, strict=True)]
        return {"configMap": {"name": name, "items": items}}

    def start(self, name, **spec):
        self.apply(profile_job(name, {"server": ON_CPU, "search": {"strategy": "Brute"}} | spec))
        return Job(self, name, self.get(f"profilejob/{name}")["metadata"]["uid"])


@dataclass(frozen=True)
class Job:
    namespace: Namespace
    name: str
    uid: str

    def edit(self, **spec):
        self.namespace.kubectl(
            "patch", f"profilejob/{self.name}", "--type=merge", "--patch", json.dumps({"spec": spec})
        )

    def status(self):
        """Empty until it speaks of the current spec."""
        job = self.namespace.get(f"profilejob/{self.name}")
        return job["status"] if job["status"]["observedGeneration"] == job["metadata"]["generation"] else {}

    def until(self, **fields):
        """The status once it has these fields. Fails at once if the job ends otherwise."""

        def look():
            status = self.status()
            if fields.items() <= status.items():
                return status
            assert status.get("phase") not in ("Succeeded", "ConstraintsNotMet", "Failed"), status
            return None

        return eventually(look, f"{self.name} to have {fields}")

    def children(self, kinds, component=None):
        selector = f"tritune.dev/job-uid={self.uid}"
        return self.namespace.items(
            kinds, selector + (f",app.kubernetes.io/component={component}" if component else "")
        )

    def measurements(self):
        found = [entry for trial in self.children("profiletrials") for entry in trial["status"]["measurements"]]
        return sorted(found, key=lambda entry: entry["index"])

    def events(self):
        return self.namespace.get("events", f"--field-selector=involvedObject.uid={self.uid}")["items"]
