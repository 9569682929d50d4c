import re
from itertools import combinations

import pytest
from rebuild_data import sample_text

from spin_dspy.data.logs import read_logs
from spin_dspy.data.sample import SAMPLE
from spin_dspy.plan.steps import Plan
from spin_dspy.plan.text import render
from spin_dspy.plan.validate import validate


@pytest.fixture(scope="module")
def runs():
    return read_logs([SAMPLE], strict=True).runs


def overlap(first, second):
    first, second = (set(re.findall(r"\w+", text.lower())) for text in (first, second))
    return len(first & second) / len(first | second)


@pytest.mark.slow
def test_the_committed_sample_is_what_a_rebuild_gives():
    same = SAMPLE.read_text(encoding="utf-8") == sample_text()
    assert same, "run: python benchmarks/rebuild_data.py"


def test_every_run_is_labelled_executed_and_called_synthetic(runs):
    assert len(runs) == len(SAMPLE.read_text(encoding="utf-8").splitlines())
    for run in runs:
        assert run.synthetic and run.source == "synthetic sample"
        assert run.label and run.executed
        assert 1 <= len(run.steps) <= 6
        assert validate(render(Plan(steps=run.steps))).ok


def test_it_has_enough_of_each_kind_of_plan(runs):
    covered = [run for run in runs if run.covered_at]
    tight = {run.scenario for run in covered if run.covered_at == len(run.steps)}
    assert len(tight) >= 120
    assert tight == {run.scenario for run in covered}
    assert sum(run.covered_at < len(run.steps) for run in covered) >= 100
    assert len(runs) - len(covered) >= 30
    assert sum(run.answered_at is None for run in covered) >= 10
    assert sum((run.answered_at or 9) < run.covered_at for run in covered) >= 10


def test_no_two_queries_are_near_copies(runs):
    queries = {run.query for run in runs}
    assert len(queries) == len({run.scenario for run in runs})
    assert [pair for pair in combinations(sorted(queries), 2) if overlap(*pair) > 0.6] == []


def test_no_query_is_a_near_copy_of_a_real_one(runs, shared):
    real = {run.query for run in read_logs([shared / "assetopsbench", shared / "smartgrid"]).runs}
    ours = {run.query for run in runs}
    assert [query for query in ours if any(overlap(query, other) > 0.5 for other in real)] == []
