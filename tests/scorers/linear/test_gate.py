import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from spin_dspy.scorers.linear.gate import Gate
from spin_dspy.selection import select
from support.gate_runs import plant_run, record

SOUP = [record(1, "Find a recipe for leek soup"), record(2, "Write a shopping list")]


@pytest.mark.parametrize("covered_at", [1, 2, 3])
def test_the_same_plan_is_cut_by_what_the_query_asks_of_a_new_asset(gate, covered_at):
    run = plant_run("feed valve", "speed", covered_at)
    assert len(select(run.steps, gate(run.query, run.steps), 0.5).kept) == covered_at
    assert gate.unfamiliar(run.query, run.steps) is None


def test_other_agent_names_alone_do_not_make_a_plan_unfamiliar(gate):
    run = plant_run("feed pump", "speed", 2)
    steps = [record(step.number, step.task, agent=f"mine {step.number}") for step in run.steps]
    assert gate.unfamiliar(run.query, steps) is None
    assert len(select(steps, gate(run.query, steps), 0.5).kept) == 2


def test_another_subject_is_unfamiliar(gate):
    assert "unlike the training data" in gate.unfamiliar("What shall I cook tonight?", SOUP)


def test_new_agents_lower_the_limit(gate):
    check = gate.familiarity.model_copy(update={"limit": 10.0})
    known = [step.model_copy(update={"agent": "Sensors"}) for step in SOUP]
    assert check.objection("What shall I cook tonight?", known) is None
    assert "its agents" in check.objection("What shall I cook tonight?", SOUP)


@pytest.mark.parametrize("items", [("pump 6", "pump 9"), ("the east fan", "the west fan")])
def test_no_item_of_a_list_is_skipped_as_a_repeat(gate, items):
    query = f"Fetch yesterday's readings of the speed of {items[0]} and {items[1]}."
    tasks = [f"Fetch yesterday's readings of the speed of {item}" for item in items]
    steps = [record(n, task) for n, task in enumerate([*tasks, "Open a repair order"], 1)]
    first, second = gate.scores(query, steps)
    assert first == 0 < second


def test_a_last_request_that_no_step_seems_to_mention_keeps_the_whole_plan(gate):
    run = plant_run("feed pump", "speed", 2)
    assert gate.scores(f"{run.query} Send a technician.", run.steps) == [0, 0]


def test_a_very_long_plan_is_left_whole(gate):
    steps = [record(number, f"Fetch reading {number}") for number in range(1, 1001)]
    assert gate.scores("Fetch the readings", steps) == [0.0] * 999
    assert "1,000 steps" in gate.unfamiliar("Fetch the readings", steps)


@settings(max_examples=25)
@given(st.text(), st.lists(st.text(), max_size=4))
def test_any_text_gives_rising_probabilities(gate, query, tasks):
    steps = [record(number, task, agent=task) for number, task in enumerate(tasks, 1)]
    scores = gate.scores(query, steps)
    assert len(scores) == max(len(steps) - 1, 0)
    assert [0, *scores, 1] == sorted([0, *scores, 1])
    if len(steps) > 1:
        judged = gate(query, steps)
        assert judged.abstained == (gate.unfamiliar(query, steps) is not None)
        assert judged.needed == (
            [1] * len(steps) if judged.abstained else [1, *(1 - s for s in scores)]
        )


def test_saved_gates_hold_numbers_only_and_score_the_same(gate, output_gate):
    for saved in (gate.model_dump_json(), output_gate.model_dump_json()):
        assert '"' not in re.sub(r'"[a-z_]+":', "", saved)
        assert len(saved) < 500_000
    run = replace(plant_run("air dryer", "speed", 2), label=None)
    loaded = Gate.model_validate_json(gate.model_dump_json())
    assert loaded.scores(run.query, run.steps) == gate.scores(run.query, run.steps)


def test_a_damaged_or_newer_gate_is_refused(gate):
    saved = json.loads(gate.model_dump_json())
    with pytest.raises(ValidationError, match="version"):
        Gate.model_validate(saved | {"version": 2})
    saved["scorer"]["best_stop"]["kept"].pop()
    with pytest.raises(ValidationError, match="kept"):
        Gate.model_validate(saved)
