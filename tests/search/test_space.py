from dataclasses import replace

import pytest

from benchmarks.family import config, doubling, target
from tritune.api.results import FieldSetting
from tritune.search import space
from tritune.search.problem import Axis, Problem

ONE = Axis((1,))


def problem(*configs, **traffic):
    return Problem(configs, (target(path=[each.baseline.name for each in configs], **traffic),))


@pytest.mark.parametrize(
    ("axes", "count"),
    [
        ({}, 40),
        ({"dynamic_batching": Axis((False, True)), "max_queue_delay_microseconds": Axis((0, 10, 100))}, 160),
        ({"dynamic_batching": Axis((False,)), "preferred_batch_sizes": Axis(((), (4,)), listed=True)}, 40),
        ({"preferred_batch_sizes": Axis(((4, 8),))}, 40),
        ({"fields": {"a": Axis(("x", "y", "z"), listed=True)}}, 120),
    ],
)
def test_the_count_is_that_of_the_distinct_candidates(axes, count):
    whole = problem(config(baseline=(3, 1, False), **axes))
    baseline, *others = space.candidates(whole)
    assert baseline == whole.baseline
    assert space.candidate_count(whole) == len(others) == len(set(others)) == count
    assert space.inside(whole, others) == set(others)


def test_a_vast_space_is_counted_without_being_listed():
    assert space.candidate_count(problem(*map(config, "abcdefgh"))) == 40**8


def test_a_candidate_equal_to_the_baseline_is_the_baseline():
    assert len(list(space.candidates(problem(config(baseline=(8, 1, True)))))) == 40


def test_without_configs_the_baseline_is_the_only_candidate():
    assert list(space.candidates(Problem((), (target(),)))) == [()]


def test_a_candidate_keeps_the_users_preferred_sizes_that_fit():
    whole = problem(config(instance_count=ONE, max_batch_size=Axis((2, 4, 8)), preferred_batch_sizes=Axis(((4, 8),))))
    assert [each[0].preferred_batch_sizes for each in space.candidates(whole)][1:] == [(), (4,), (4, 8)]


def test_a_candidate_sets_every_field_in_order():
    whole = problem(config(fields={"z": Axis(("1",)), "a": Axis(("2",))}))
    assert list(space.candidates(whole))[1][0].fields == (
        FieldSetting(path="z", value="1"),
        FieldSetting(path="a", value="2"),
    )


@pytest.mark.parametrize(
    ("changes", "client_batch_sizes", "legal"),
    [
        ({"max_batch_size": 4, "preferred_batch_sizes": (4,)}, (1,), True),
        ({"max_batch_size": 4, "preferred_batch_sizes": (2, 8)}, (1,), False),
        ({"max_batch_size": 0}, (1,), False),
        ({"max_batch_size": 0, "dynamic_batching": False}, (1, 2), True),
        ({"max_batch_size": 0, "dynamic_batching": False}, (2,), False),
        ({"max_batch_size": 4}, (8,), False),
    ],
)
def test_legality(changes, client_batch_sizes, legal):
    whole = problem(config(baseline=(16, 1, True)), client_batch_size=Axis(client_batch_sizes))
    assert space.is_legal(whole, (whole.baseline[0].model_copy(update=changes),)) is legal


def test_the_smallest_member_on_the_path_limits_the_client_batch():
    whole = problem(config("a", (16, 1, True)), config("b", (4, 1, True)), client_batch_size=doubling(64))
    assert space.client_batch_sizes(whole.targets[0], whole.baseline) == (1, 2, 4)
    assert space.client_batch_sizes(replace(whole.targets[0], path=("a",)), whole.baseline) == (1, 2, 4, 8, 16)
