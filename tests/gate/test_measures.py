from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from spin_dspy.optimizers.measures import (
    Measures,
    auc,
    baselines,
    intervals,
    kept_steps,
    measure,
    paired_intervals,
)
from support.gate_runs import bare_run, record


def test_the_plan_is_cut_at_the_first_score_that_reaches_the_threshold():
    assert kept_steps([0.1, 0.8, 0.9], 0.8) == 2
    assert kept_steps([0.1, 0.2], 0.8) == 3
    assert kept_steps([], 0.8) == 1


def test_each_measure_counts_only_the_runs_that_have_its_label():
    runs = [bare_run(5, 2, 4), bare_run(4, 3), bare_run(3, None), bare_run(4, 1, 1)]
    assert measure(runs, [3, 1, 1, 4]) == Measures(
        steps_saved=7 / 16, waste_removed=3 / 7, premature=1 / 3, answers_lost=1 / 2
    )


def test_a_measure_with_nothing_to_count_is_none():
    assert measure([], []) == Measures(None, None, None, None)
    assert measure([bare_run(2, 2)], [2]) == Measures(0, None, 0, None)
    assert set(intervals([bare_run(2, 2)], [2])) == {"steps_saved", "premature"}
    assert intervals([], []) == {}


@given(st.lists(st.sampled_from([0.0, 0.3, 0.5, 1.0]), min_size=6, max_size=6))
def test_auc_agrees_with_scikit_learn_even_with_ties(scores):
    unlabelled = replace(bare_run(2, 1), label=None)
    runs = [bare_run(5, 3), bare_run(3, None), unlabelled]
    expected = roc_auc_score([0, 0, 1, 1, 0, 0], scores)
    assert auc(runs, [scores[:4], scores[4:], [0.9]]) == pytest.approx(expected)


def test_auc_needs_both_kinds_of_prefix():
    assert auc([bare_run(3, 1)], [[0.5, 0.5]]) is None


def test_more_runs_of_the_same_scenarios_do_not_narrow_an_interval():
    runs = [bare_run(4, 2, scenario=str(number)) for number in range(20)]
    kept = [1] * 5 + [2] * 15
    low, high = intervals(runs, kept)["premature"]
    assert 0 < low < 0.25 < high < 0.5
    assert intervals(runs * 10, kept * 10)["premature"] == pytest.approx((low, high))


def test_pairing_removes_the_spread_that_both_rules_share():
    runs = [bare_run(10, 1, scenario=str(number)) for number in range(9)]
    old = list(range(2, 11))
    new = [kept - 1 for kept in old]
    assert paired_intervals(runs, new, old)["steps_saved"] == pytest.approx((0.1, 0.1))


def test_baselines():
    doubled = replace(bare_run(4, 1), steps=[record(n, task) for n, task in enumerate("abab", 1)])
    rules = baselines([doubled, bare_run(3, None)])
    assert rules["whole plan"] == rules["stop after 4"] == [4, 3]
    assert rules["stop after 2"] == [2, 2]
    assert rules["stop at the first repeat"] == [2, 3]
    assert rules["oracle"] == [1, 3]
