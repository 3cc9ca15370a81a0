"""Whole comparisons on simulated servers."""

import base64
import math
from copy import deepcopy
from dataclasses import replace

import pytest

from benchmarks.simulated.jobs import config
from tests.fleet.comparison.scenes import LARGE, MODELS, SMALL, bench, rows, wanted
from tests.models import one_point
from tests.report import views
from tritune.api.trial import Config
from tritune.fleet.comparison.answers import refused
from tritune.loadgen.probe.outputs import read_excerpt
from tritune.report import exports
from tritune.tuning.outputs import sealing

QUICK = {"soakSeconds": 0}


@pytest.fixture(scope="module")
def ran_once():
    (ran := bench()).compare(wanted())
    return ran


@pytest.fixture
def ran(ran_once):
    return replace(ran_once, jobs=dict(ran_once.jobs), stores=deepcopy(ran_once.stores), ran=[])


def test_the_cheapest_pair_with_the_right_answers_wins(ran):
    status = ran.compare(wanted())
    assert (status.phase, status.reason, status.best) == ("Succeeded", "Ranked", status.ranking[0])
    assert [(row.hardware, row.variant, row.reason) for row in status.ranking] == [
        *(("small", "fp16", None), ("small", "fp32", None), ("large", "fp16", None), ("large", "fp32", None)),
        *(("small", "int8", "OutputMismatch"), ("large", "int8", "OutputMismatch")),
    ]
    errors = {row.variant: row.output_error_percent for row in status.ranking}
    assert errors == pytest.approx({"fp32": 0, "fp16": 0.5, "int8": 30}, rel=0.2)
    best = status.best
    assert best.replicas == math.ceil(2000 / best.sustained_rate)
    assert best.monthly_cost == 730 * best.replicas
    assert best.cost_per_million == pytest.approx(best.replicas / 3600 / 2000 * 1e6, rel=1e-3)


def test_a_pair_whose_rate_was_not_settled_may_still_be_cheaper():
    stalling = bench(fp16=replace(MODELS["fp16"], call_ms=30, item_ms=1, pause=(4, 1)))
    status = stalling.compare(wanted([LARGE], ["fp32", "fp16"], models=[one_point("fp32")]))
    assert (status.best.variant, rows(status)["large", "fp16"].reason) == ("fp32", "UnknownCapacity")
    assert "could not be judged" in status.message


def test_a_new_price_or_rate_runs_nothing_and_whole_replicas_count(ran):
    assert ran.compare(wanted([LARGE | {"gpuHourPrice": 1.5}, SMALL])).best.hardware == "large"
    light = ran.compare(wanted([LARGE | {"gpuHourPrice": 1.5}, SMALL], capacity={"targetRate": 1}))
    assert (light.best.hardware, light.best.replicas) == ("small", 1)
    assert "may cost as little" in light.message
    assert ran.ran == []


def test_new_hardware_runs_only_its_pairs_and_a_missed_limit_holds_up_none(ran):
    status = ran.compare(wanted([LARGE, SMALL, {"name": "tiny", "gpuHourPrice": 0.001}], ["fp32", "fp16"]))
    assert ran.ran == ["cheapest-tiny-fp32", "cheapest-tiny-fp16"]
    assert (status.best.hardware, rows(status)["tiny", "fp16"].reason) == ("small", "ConstraintsNotMet")
    assert "could not be judged" not in status.message


def test_a_pair_starts_from_its_sibling_and_spends_nothing_on_explaining(ran):
    assert ran.jobs["cheapest-small-fp16"].status.searches[0].started_from == "cheapest-small-fp32"
    trials = ran.stores["cheapest-small-fp16"].saved.values()
    stages = {(trial.spec.baseline, entry.stage) for trial in trials for entry in trial.status.measurements}
    assert not stages & {(True, "Capacity"), (True, "Compare"), (False, "Compare")}


def test_a_first_variant_that_misses_the_limit_still_gives_the_right_answers():
    status = bench(fp32=replace(MODELS["fp32"], call_ms=900)).compare(wanted([LARGE]))
    assert [(row.variant, row.reason) for row in status.ranking] == [
        *(("fp16", None), ("int8", "OutputMismatch"), ("fp32", "ConstraintsNotMet"))
    ]


def test_no_variant_wins_unchecked_when_the_first_does_not_load():
    broken = replace(MODELS["fp32"], load_error=lambda settings: "no such file")
    status = bench(fp32=broken).compare(wanted([LARGE], ["fp32", "int8"]))
    assert (status.phase, status.best) == ("Failed", None)
    assert [row.reason for row in status.ranking] == ["NoReference", "ModelLoadFailed"]


def test_two_small_errors_do_not_add_up_unseen():
    """The variant is 1.5 % off, and its batches add as much: each within the tolerance of 2 %."""
    drifting = replace(MODELS["fp16"], answer_drift=lambda items: 0.015 if items == 1 else 0.03)
    row = rows(bench(fp16=drifting).compare(wanted([LARGE], ["fp32", "fp16"])))["large", "fp16"]
    assert (row.reason, row.output_error_percent) == ("OutputMismatch", pytest.approx(3, rel=0.2))


@pytest.mark.parametrize(("outputs", "warning"), [("Warn", "OutputMismatch"), ("Off", "Ignored")])
def test_a_user_may_accept_other_answers_and_is_warned(outputs, warning):
    status = bench().compare(wanted([LARGE], ["fp32", "int8"], verify=QUICK | {"outputs": outputs}))
    assert status.best.variant == "int8"
    assert warning in {note.reason for note in status.warnings}


def test_a_server_pays_for_each_of_its_gpus():
    best = bench(gpus=2).compare(wanted([LARGE], ["fp32"])).best
    assert best.monthly_cost == 2 * 6 * 730 * best.replicas


def test_every_report_has_the_ranking_and_the_saving(ran):
    comparison = wanted()
    comparison = comparison.model_copy(update={"status": (status := ran.compare(comparison))})
    share = 1 - status.best.monthly_cost / rows(status)["large", "fp32"].monthly_cost
    for text in (form(comparison) for form in (views.page, views.markdown, views.ending)):
        assert "The cheapest is fp16 on small" in text
        assert "Made-up values" in text
        assert f"{share:.0%} less than fp32 on large" in text
        assert "Its answers differ from those of fp32" in text
    assert views.page(comparison).count('<g class="mark') == 6
    assert exports.pairs(comparison).splitlines()[1].startswith("small,fp16,cheapest-small-fp16,,,")


def test_a_models_error_stays_text_in_every_report():
    broken = replace(MODELS["fp32"], load_error=lambda settings: "<script>x</script> [a](b);=cmd()")
    comparison = wanted([LARGE], ["fp32"])
    comparison = comparison.model_copy(update={"status": bench(fp32=broken).compare(comparison)})
    assert "&lt;script&gt;x" in views.page(comparison)
    assert "<script>" not in views.page(comparison) + views.markdown(comparison)
    assert ";'=cmd" in exports.pairs(comparison)


@pytest.mark.parametrize(
    ("theirs", "words"),
    [(config("fp16", 4), "refuses requests of 5 to 32 rows"), (config("fp16", 32).replace("[4]", "[2]", 1), "shape")],
    ids=["rows", "shapes"],
)
def test_a_variant_that_refuses_what_the_first_takes_cannot_win(theirs, words):
    models = {
        "fp32": replace(MODELS["fp32"], config=config("fp32", 32)),
        "fp16": replace(MODELS["fp16"], config=theirs),
    }
    status = bench(**models).compare(wanted([LARGE], ["fp32", "fp16"]))
    assert (status.best.variant, status.ranking[1].reason) == ("fp32", "RefusesRequests")
    assert words in status.ranking[1].message


@pytest.mark.parametrize(
    ("first", "other", "is_refused"),
    [("INT64", "INT32", True), ("UINT8", "FP32", True), ("FP32 optional: true", "FP32", True), ("FP32", "FP16", False)],
)
def test_a_variant_may_take_floats_of_another_precision_and_nothing_else_new(first, other, is_refused):
    sides = (Config.model_construct(name="m", config=config("m").replace("FP32", each, 1)) for each in (first, other))
    assert any(refused(*sides)) == is_refused


def test_every_warning_of_the_winner_is_the_comparisons():
    ran = bench(fp16=replace(MODELS["fp16"], leak_mib=lambda items: items, first_time_ms=300))
    status = ran.compare(wanted([LARGE], ["fp32", "fp16"], verify={"soakSeconds": 20}))
    own = {note.reason for note in ran.jobs[status.best.job].status.warnings}
    assert {"Degrades", "ColdStart"} <= own <= {note.reason for note in status.warnings}


def test_stored_answers_open_only_with_the_key_and_a_new_key_has_the_pairs_verified_again(ran, monkeypatch):
    stored = [
        trial.status.answers[0] for each in ran.stores.values() for trial in each.saved.values() if trial.status.answers
    ]
    assert len(stored) >= 6
    assert all(read_excerpt(sealing.unseal(each)) for each in stored)
    monkeypatch.setattr(sealing, "_key", lambda: base64.urlsafe_b64encode(bytes(32)))
    assert {sealing.unseal(each) for each in stored} == {None}
    status = ran.compare(wanted([LARGE, {"name": "tiny", "gpuHourPrice": 9}], ["fp32", "fp16"]))
    assert {"cheapest-large-fp32", "cheapest-large-fp16"} <= set(ran.ran)
    assert status.best.variant == "fp16"
