"""`python -m tests.upgrade.record COMMIT` stores what that release writes, in `samples/COMMIT`."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.simulated.api_server import ApiServer
from benchmarks.simulated.clock import in_virtual_time
from tests.earlier import unpack_source
from tests.upgrade import scenes
from tritune.runtime.local import toolchain

# By name, the stage that has just taken its second measurement when the run is killed.
MOMENTS = {"searching": "Search", "confirming": "Confirm"}


class Snapshots(dict):
    def __init__(self, scene, read):
        self._run, self._read = 2 if scene.edit else 1, read

    def look(self):
        stored = self._read()
        stages = [entry["stage"] for _, entry in scenes.measurements(stored) if entry["run"] == self._run]
        for moment, stage in MOMENTS.items():
            if stages.count(stage) >= 2:
                self[moment] = self.get(moment) or deepcopy(stored)

    def finished(self):
        return self | {"finished": self._read()}


async def on_a_cluster(scene):
    api, triton = ApiServer(), scene.triton()
    snapshots = Snapshots(scene, lambda: scenes.in_cluster(api))
    triton.faults.when = lambda number, name: snapshots.look()
    async with scenes.operator(api, triton, "tritune:old"):
        for edited in (False, True) if scene.edit else (False,):
            last = api.objects.get((plural := f"{scene.kind.lower()}s", "job"), {})
            api.put(plural, last | scene.resource(local=False, edited=edited))
            status = await scenes.until_finished(api, scene.kind)
            assert status["phase"] == "Succeeded", status["message"]
    return snapshots.finished()


async def in_a_folder(scene, home):
    triton, snapshots = scene.triton(), Snapshots(scene, lambda: scenes.in_folder(home))
    triton.faults.when = lambda number, name: snapshots.look()
    for edited in (False, True) if scene.edit else (False,):
        assert (await scenes.run_here(scene.resource(local=True, edited=edited), home, triton)).phase == "Succeeded"
    return snapshots.finished()


def on_real_triton(scene, home):
    if not (link := Path(scenes.CACHE, "tritune")).exists():
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(toolchain.cache_folder().parent)
    (home / "job.yaml").write_text(json.dumps(scene.resource(local=True)))
    command = [sys.executable, "-c", "from tritune.cli.main import app; app()", "run", "job.yaml"]
    env = os.environ | {"XDG_CACHE_HOME": scenes.CACHE}
    with subprocess.Popen(command, cwd=home, env=env) as process:
        while sum(path.read_text().count('"stage"') for path in home.glob(".tritune/job/trials/*.json")) < 2:
            assert process.poll() is None
            time.sleep(0.2)
        process.send_signal(signal.SIGINT)
    searching = scenes.in_folder(home)
    subprocess.run(command, cwd=home, env=env, check=True)
    return {"searching": searching, "finished": scenes.in_folder(home)}


def record(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or scenes.SCENES:
        scene = scenes.SCENES[name]
        with TemporaryDirectory() as temporary:
            scenes.write_models(home := Path(temporary))
            if name == "real":
                forms = {"local": on_real_triton(scene, home)}
            else:
                forms = {"cluster": in_virtual_time(on_a_cluster(scene))}
                forms["local"] = in_virtual_time(in_a_folder(scene, home))
        for form, snapshots in forms.items():
            for moment, stored in snapshots.items():
                text = "".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in stored.items())
                text = re.sub(rf'(?<=[" ]){re.escape(socket.gethostname())}(?=[" .,:])', "node", text)
                text = text.replace(str(home), "/project")
                (folder / f"{form}-{name}-{moment}.jsonl").write_text(text)


def main(commit, *names):
    if os.environ.get("RECORDING"):
        record(scenes.SAMPLES / commit, names)
        return
    with TemporaryDirectory() as temporary:
        source = unpack_source(commit, Path(temporary))
        # All else comes from the release.
        for name in ("tests/earlier.py", "tests/upgrade", "benchmarks/simulated/api_server.py"):
            subprocess.run(["rm", "-rf", source / name], check=True)
            (source / name).symlink_to(Path(__file__).parents[2] / name)
        env = os.environ | {"PYTHONPATH": str(source / "operator"), "RECORDING": "1"}
        subprocess.run([sys.executable, "-m", __spec__.name, commit, *names], cwd=source, env=env, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
