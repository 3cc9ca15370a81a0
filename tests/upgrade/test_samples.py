"""What releases stored must open whole, run nothing again, and have its trials reused."""

import asyncio
import json

import pytest

from benchmarks.simulated.api_server import ApiServer
from benchmarks.simulated.clock import in_virtual_time
from tests.api.test_crds import SCHEMAS
from tests.api.test_stored import leaves
from tests.upgrade import scenes
from tritune.api.comparison import ProfileComparison
from tritune.api.job import ProfileJob
from tritune.api.trial import ProfileTrial

KINDS = {kind.__name__: kind for kind in (ProfileJob, ProfileTrial, ProfileComparison)}
NEW_ANALYZER = f"{scenes.CACHE}/tritune/later/perf_analyzer"


def samples(*patterns):
    paths = sorted(path for pattern in patterns for path in scenes.SAMPLES.glob(f"*/{pattern}.jsonl"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}-{path.stem}")


def read(path):
    return dict(map(json.loads, path.read_text().splitlines()))


def go_on(path, stored, home, *, image="tritune:new", analyzer=NEW_ANALYZER):
    """Runs today's code on what is stored. Gives the phase, what is stored then, and how many servers it started."""
    form, name, _ = path.stem.split("-")
    scene = scenes.SCENES[name]
    triton = scene.triton()

    async def on_a_cluster():
        api = ApiServer()
        api.restore({tuple(key.split("/")): body for key, body in stored.items()})
        async with scenes.operator(api, triton, image):
            await asyncio.sleep(60)
            return (await scenes.until_finished(api, scene.kind))["phase"], scenes.in_cluster(api)

    async def in_a_folder():
        scenes.write_models(home)
        for file, content in stored.items():
            (target := home / ".tritune/job" / file).parent.mkdir(parents=True, exist_ok=True)
            target.write_text(content if isinstance(content, str) else json.dumps(content))
        body = scene.resource(local=True, edited=bool(scene.edit))
        return (await scenes.run_here(body, home, triton, analyzer=analyzer)).phase, scenes.in_folder(home)

    return *in_virtual_time(on_a_cluster() if form == "cluster" else in_a_folder()), triton.started


def bases(stored):
    return {(trial["spec"]["job"], trial["spec"]["basis"]) for trial in scenes.of_kind(stored, "ProfileTrial")}


def mistakes(value, schema, path=""):
    """What the API server would prune or refuse, apart from its CEL rules."""
    if schema.get("x-kubernetes-preserve-unknown-fields") or schema.get("x-kubernetes-int-or-string"):
        return
    types = {"object": dict, "array": list, "string": str, "boolean": bool, "integer": int, "number": int | float}
    if not isinstance(value, types[schema["type"]]) or value not in schema.get("enum", [value]):
        yield path
    elif isinstance(value, dict):
        yield from (f"{path}.{key}" for key in schema.get("required", ()) if key not in value)
        for key, item in value.items():
            inner = schema.get("properties", {}).get(key) or schema.get("additionalProperties")
            yield from mistakes(item, inner, f"{path}.{key}") if inner else [f"{path}.{key}"]
    elif isinstance(value, list):
        for item in value:
            yield from mistakes(item, schema["items"], f"{path}[]")


@samples("*")
def test_every_resource_opens_whole_and_fits_todays_crds(path):
    bodies = [body for kind in KINDS for body in scenes.of_kind(read(path), kind)]
    assert len(bodies) >= 2
    for body in bodies:
        stored = body | {"metadata": {}}
        assert leaves(stored) <= leaves(KINDS[body["kind"]].model_validate(body).to_json())
        assert list(mistakes(stored, SCHEMAS[body["kind"]])) == []


@samples("*-finished")
def test_what_has_finished_runs_nothing_and_stays_as_it_is(path, tmp_path):
    assert go_on(path, stored := read(path), tmp_path) == ("Succeeded", stored, 0)


@samples("*-searching", "*-confirming")
def test_what_is_half_done_goes_on_from_its_trials(path, tmp_path):
    phase, after, _ = go_on(path, stored := read(path), tmp_path)
    jobs = {job["metadata"]["name"]: job["status"]["run"] for job in scenes.of_kind(stored, "ProfileJob")}
    before, now = scenes.measurements(stored), scenes.measurements(after)

    def searched(entries):
        loads = ((name, entry["models"][0]) for name, entry in entries if entry["stage"] == "Search")
        return [(name, load.get("concurrency"), load.get("requestRate")) for name, load in loads]

    assert phase == "Succeeded"
    assert {(job, basis) for job, basis in bases(after) if job in jobs} == bases(stored)
    assert [entry for entry in before if entry not in now] == []
    for job in scenes.of_kind(after, "ProfileJob"):
        assert job["status"]["run"].items() >= jobs.get(job["metadata"]["name"], {}).items()
    if "priors" not in path.stem and "llm" not in path.stem:  # Auto may measure a point twice
        assert len(set(searched(now))) == len(searched(now))


@samples("cluster-llm-searching", "cluster-job-searching")
def test_trials_outlast_a_second_upgrade_but_not_a_load_image_that_the_user_names(path, tmp_path):
    def edited(stored, **spec):
        job = stored["profilejobs/job"]
        metadata = job["metadata"] | {"generation": job["metadata"]["generation"] + 1}
        return stored | {"profilejobs/job": job | {"metadata": metadata, "spec": job["spec"] | spec}}

    _, first, _ = go_on(path, edited(stored := read(path), verify={"soakSeconds": 2}), tmp_path)
    for trial in scenes.of_kind(first, "ProfileTrial"):  # as once each has been measured again
        trial["status"].get("server", {})["loadImage"] = "tritune:new"
    _, second, started = go_on(path, edited(first, verify={"soakSeconds": 1}), tmp_path, image="tritune:newer")
    assert (bases(second), started > 0) == (bases(stored), True)
    assert bases(go_on(path, edited(second, load={"image": "mine"}), tmp_path)[1]) > bases(stored)


@samples("local-job-finished")
def test_the_users_own_perf_analyzer_starts_a_new_run(path, tmp_path):
    assert bases(go_on(path, stored := read(path), tmp_path, analyzer="/opt/perf_analyzer")[1]) > bases(stored)


@samples("cluster-*-finished")
def test_trials_from_a_later_release_do_not_end_an_idle_operator(path, tmp_path):
    for trial in scenes.of_kind(stored := read(path), "ProfileTrial"):
        trial["status"]["fromALaterRelease"] = 1
    _, after, started = go_on(path, stored, tmp_path)
    assert (scenes.of_kind(after, "ProfileJob"), started) == (scenes.of_kind(stored, "ProfileJob"), 0)
