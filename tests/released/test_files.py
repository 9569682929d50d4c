"""Journals, outcomes files and minimal runs that version 1 wrote still open whole."""

import shutil

import pytest

import spin_dspy
from spin_dspy import Agent
from spin_dspy.data.logs import read_logs
from support.execution import replies, states
from support.models import scripted
from support.released import V1, stored_runs

QUERY = "Refill the tank"


@pytest.fixture
def called():
    return []


@pytest.fixture
def resume(called):
    def call(step, inputs):
        called.append((step.number, inputs))
        return f"output {step.number}"

    agents = [
        Agent(name, "", call, side_effects=name == "Orders")
        for name in ("Gauge", "Orders", "Advisor")
    ]

    def run(name, **options):
        journal = shutil.copy(V1 / f"journal-{name}.jsonl", ".")
        return spin_dspy.Spin(scripted(replies())).run(QUERY, agents, resume=journal, **options)

    return run


def test_a_finished_journal_gives_its_answer_again(resume, called):
    run = resume("finished")
    assert not called
    assert (run.answer, run.cites) == ("It holds 320 litres [step 1].", [1])
    assert states(run) == ["done", "done", "failed", "skipped", "done", "done"]
    assert [step.output for step in run.steps[:2]] == [{"litres": 320}, "Order 7"]
    assert run.steps[2].error == "ConnectionError: the gauge is offline"


def test_an_interrupted_journal_resumes(resume, called):
    with pytest.raises(spin_dspy.InputError, match="step 2"):
        resume("interrupted")
    assert states(resume("interrupted", confirm=lambda step: False))[1:] == ["failed", "skipped"]
    assert 2 not in dict(called)
    called.clear()
    run = resume("interrupted", confirm=lambda step: True)
    assert run.found
    assert called == [(2, {1: {"litres": 320}}), (3, {1: {"litres": 320}, 2: "output 2"})]
    assert states(read_logs([run.journal]).runs[0]) == ["done"] * 3


def test_a_journal_is_read_as_a_log():
    [run] = read_logs([V1 / "journal-finished.jsonl"]).runs
    assert (run.query, run.answer) == (QUERY, "It holds 320 litres [step 1].")
    assert run.synthetic and run.already_cut
    assert [list(step.depends_on) for step in run.steps] == [[], [1], [], [3], [], [5]]
    assert [step.output for step in run.steps[:2]] == ['{"litres": 320}', "Order 7"]


@pytest.mark.parametrize("name", ["outcomes.jsonl", "outcomes.csv"])
def test_an_outcomes_file_labels_its_runs(name):
    logs = read_logs([V1 / "unlabelled.jsonl"], outcomes=[V1 / name])
    assert not logs.warnings
    assert [(run.covered_at, run.answered_at) for run in logs.runs] == [(2, 3)] * 4


def test_minimal_runs_keep_every_field():
    logs = read_logs([V1 / "runs.jsonl"])
    assert not logs.warnings and not logs.skipped
    for run, stored in zip(logs.runs, stored_runs(), strict=True):
        for key in ("query", "source", "synthetic", "already_cut", "covered_at", "answered_at"):
            assert getattr(run, key) == stored[key]
        for step, fields in zip(run.steps, stored["steps"], strict=True):
            assert {key: getattr(step, key) for key in fields} == fields
