from collections import Counter
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from spin_dspy.data.runs import Label, Run
from spin_dspy.data.splits import fingerprint, fold_of, question_key, split

RUNS = [Run(f"Q{n}", [], scenario=question_key(f"Q{n % 2000}")) for n in range(4000)]


def test_splits_divide_scenarios_and_stay_put_as_logs_grow():
    parts = [{run.scenario for run in part} for part in split(RUNS)]
    assert sum(map(len, parts)) == 2000
    assert [round(len(part) / 2000, 1) for part in parts] == [0.6, 0.2, 0.2]
    for early, late in zip(split(RUNS[:100]), parts, strict=True):
        assert {run.scenario for run in early} <= late


def test_folds_are_even_and_differ_by_seed():
    folds = [[fold_of(run.scenario, 5, seed) for run in RUNS] for seed in (0, 1)]
    assert all(700 < Counter(folds[0])[fold] < 900 for fold in range(5))
    assert folds[0] != folds[1]


@given(st.text(st.characters(codec="ascii")))
def test_a_question_keeps_its_key_through_case_spacing_and_typographic_marks(text):
    assert question_key(text) == question_key(f"\u201c{text.upper()}\u201d\u00a0?")


def test_other_assets_and_other_scripts_are_other_questions():
    assert len(set(map(question_key, ["pump 1 2", "pump 12", "泵 12", "风机 12"]))) == 4


def test_the_fingerprint_sees_labels_and_not_order():
    runs = RUNS[:5]
    assert fingerprint(runs) == fingerprint(runs[::-1])
    assert fingerprint(runs) != fingerprint([replace(runs[0], label=Label(None)), *runs[1:]])
