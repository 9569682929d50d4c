from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from spin_dspy.data.runs import Label
from spin_dspy.optimizers.measures import (
    Measures,
    auc,
    baselines,
    intervals,
    measure,
)
from support.gate_runs import bare_run, record


def first(*counts):
    return [range(1, count + 1) for count in counts]


def test_steps_count_wherever_they_stand_and_unscored_ones_not_at_all():
    label = Label(needed=frozenset({1, 4}), unscored=frozenset({5}))
    run = replace(bare_run(5, 1), label=label)
    assert measure([run], [{1, 3, 4}]) == Measures(2 / 5, 1 / 2, 0, None)
    assert measure([run], [{1, 2, 3, 5}]) == Measures(1 / 5, 0, 1, None)


def test_each_measure_counts_only_the_runs_that_have_its_label():
    runs = [bare_run(5, 2, 4), bare_run(4, 3), bare_run(3, None), bare_run(4, 1, 1)]
    assert measure(runs, first(3, 1, 1, 4)) == Measures(
        steps_saved=7 / 16, waste_removed=3 / 7, premature=1 / 3, answers_lost=1 / 2
    )


def test_a_measure_with_nothing_to_count_is_none():
    assert measure([], []) == Measures(None, None, None, None)
    assert measure([bare_run(2, 2)], first(2)) == Measures(0, None, 0, None)
    assert set(intervals([bare_run(2, 2, scenario=name) for name in "ab"], first(2, 2))) == {
        "steps_saved",
        "premature",
    }
    assert intervals([], []) == {}


@given(st.lists(st.sampled_from([0.0, 0.3, 0.5, 1.0]), min_size=6, max_size=6))
def test_auc_agrees_with_scikit_learn_even_with_ties(scores):
    unlabelled = replace(bare_run(2, 1), label=None)
    runs = [bare_run(5, 3), bare_run(3, None), unlabelled]
    expected = roc_auc_score([1, 1, 0, 0], scores[:4])
    assert auc(runs, [[1, *scores[:4]], [1, *scores[4:]], [1, 0.9]]) == pytest.approx(expected)


def test_auc_needs_both_kinds_of_step():
    assert auc([bare_run(3, 1)], [[1, 0.5, 0.5]]) is None


def test_more_runs_of_the_same_scenarios_do_not_narrow_an_interval():
    runs = [bare_run(4, 2, scenario=str(number)) for number in range(20)]
    kept = first(*[1] * 5, *[2] * 15)
    low, high = intervals(runs, kept)["premature"]
    assert 0 < low < 0.25 < high < 0.5
    assert intervals(runs * 10, kept * 10)["premature"] == pytest.approx((low, high))


def test_pairing_removes_the_spread_that_both_rules_share():
    runs = [bare_run(10, 1, scenario=str(number)) for number in range(9)]
    old = list(range(2, 11))
    new = [kept - 1 for kept in old]
    assert intervals(runs, first(*new), minus=first(*old))["steps_saved"] == pytest.approx(
        (0.1, 0.1)
    )


def test_baselines():
    doubled = replace(bare_run(4, 1), steps=[record(n, task) for n, task in enumerate("abab", 1)])
    rules = baselines([doubled, bare_run(3, None)])
    assert rules["whole plan"] == rules["stop after 4"] == first(4, 3)
    assert rules["stop after 2"] == first(2, 2)
    assert rules["stop at the first repeat"] == first(2, 3)
    assert rules["oracle"] == [{1}, range(1, 4)]
