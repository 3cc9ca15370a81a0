"""docs/model-analyzer.md, held to the code."""

import re
from pathlib import Path

import pytest

from tritune.analyzer import goals, keys

PAGE = (Path(__file__).parents[2] / "docs/model-analyzer.md").read_text("utf-8")


def rows(heading):
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"(?m)^\| (`.*?) \| (.*?) \|", section)


@pytest.mark.parametrize(
    ("heading", "known"),
    [
        ("Top level", keys.TOP),
        ("A model's settings", keys.MODEL),
        ("A model's parameters", keys.PARAMETERS),
        ("perf_analyzer flags", keys.PERF),
    ],
)
def test_each_key_is_in_its_table_once_with_its_fate(heading, known):
    listed = [(key, fate) for names, fate in rows(heading) for key in re.findall("`(.*?)`", names)]
    fates = {"honoured": known.honoured, "warning": known.ignored, "refused": known.refused}
    assert sorted(listed) == sorted((key, fate) for fate, names in fates.items() for key in names)


def test_the_table_of_metrics_is_the_codes():
    assert {tag.strip("`†"): metric.strip("`") for tag, metric in rows("Metrics")} == goals.TAGS
