"""The shipped program, with a capable model and without. The model here is scripted."""

import dspy
import pytest

import spin_dspy
from spin_dspy.lm.usage import metered
from spin_dspy.scorers.general import GeneralGate
from spin_dspy.selection import Scores
from support.critics import ORDERS, SENSORS, answering, plan_text
from support.models import scripted

QUERY = "How hot was the kiln in May?"
DRAFT = plan_text("Find the kiln", ("Open a work order", ORDERS), ("Get its heat", SENSORS, "#S1"))
THIRD = scripted(answering(lambda inputs: [3]))
SURE, UNSURE = Scores([1, 0, 1], "gate"), Scores([1, 0.5, 1], "gate")
ABSTAINS = Scores([1, 1, 1], "unfamiliar", "Too long.")


def cut(spin, **inputs):
    with metered() as meter:
        result = spin(query=QUERY, draft=DRAFT, **inputs)
    return [step.number for step in result.steps], meter.usage.calls


@pytest.fixture
def gate_says(monkeypatch):
    return lambda scores: monkeypatch.setattr(GeneralGate, "__call__", lambda *_: scores)


@pytest.mark.parametrize(
    ("scores", "wish", "expected"),
    [
        (SURE, "unsure", ([1, 3], 0)),
        (UNSURE, "unsure", ([1, 3], 1)),
        (ABSTAINS, "unsure", ([1, 3], 1)),
        (SURE, "always", ([1, 3], 1)),
        (UNSURE, "never", ([1, 2, 3], 0)),
        (SURE, "never", ([1, 3], 0)),
    ],
)
def test_the_critic_is_asked_at_most_once_and_as_the_setting_says(
    gate_says, scores, wish, expected
):
    gate_says(scores)
    assert cut(spin_dspy.load(lm=THIRD).with_settings(ask_critic=wish)) == expected
    with dspy.context(lm=THIRD):
        assert cut(spin_dspy.load().with_settings(ask_critic=wish)) == expected


@pytest.mark.parametrize("wish", ["unsure", "always"])
def test_with_no_model_there_is_no_call(gate_says, wish):
    gate_says(UNSURE)
    assert cut(spin_dspy.load().with_settings(ask_critic=wish)) == ([1, 2, 3], 0)


@pytest.mark.parametrize("goals", [[], [7], [0]])
def test_goals_that_are_not_of_the_plan_keep_it_whole(gate_says, goals):
    gate_says(UNSURE)
    result = spin_dspy.load(lm=scripted(answering(lambda inputs: goals)))(query=QUERY, draft=DRAFT)
    assert not result.skipped
    assert result.verdicts[0].by == "failure"


def test_a_run_asks_the_critic_once_however_many_steps_finish(gate_says):
    gate_says(UNSURE)
    spin = spin_dspy.load(lm=THIRD)
    with metered() as meter:
        result = spin(query=QUERY, draft=DRAFT)
        assert not spin.should_stop(QUERY, result, {1: "Kiln 2"})
        assert spin.should_stop(QUERY, result, {1: "Kiln 2", 3: "It averaged 900 C in May."})
    assert meter.usage.calls == 1
    assert "Because." in result.reasons[2]


def test_without_the_gate_the_simulator_runs():
    seen = []

    def script(inputs, names):
        seen.append(inputs)
        return answering(lambda inputs: [3])(inputs, names)

    assert cut(spin_dspy.load(lm=scripted(script)).with_settings(use_gate=False)) == ([1, 3], 4)
    assert "3. some outcome" in seen[-1]["predictions"]


def test_a_program_from_other_gate_weights_falls_back_to_the_shipped_threshold(caplog):
    state = spin_dspy.load().dump_state()
    state["gate"]["fingerprint"] = "other"
    state["rule"] |= {"decider": "gate", "threshold": 0.8, "risk": 0.02}
    spin = spin_dspy.Spin()
    spin.load_state(state)
    assert (spin.rule.threshold, spin.rule.risk) == (spin.gate.encoder.threshold, None)
    assert "other gate weights" in caplog.text
