"""The contract of `Memory`, on both stores."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from spin_dspy.data.logs import read_logs
from spin_dspy.data.runs import Run, StepRecord
from spin_dspy.data.sample import SAMPLE
from spin_dspy.lm.embeddings import embed
from spin_dspy.memory.store import (
    EmbeddedMemory,
    LoggedStep,
    logged_steps,
    open_memory,
    search_text,
)

FLOW = LoggedStep("Read the flow of the pump", "sensors", "42 t/h", "accomplished", "a")
ORDER = LoggedStep("Open a work order", "orders", "Error: refused", "not accomplished", "b")
FAULTS = LoggedStep("List the failure modes of the fan", "failures", "belt slip", None, "c")


@pytest.fixture(params=["embedded", "postgres"])
def memory(request):
    if request.param == "embedded":
        yield open_memory(None)
    else:
        store = open_memory(request.getfixturevalue("database_url"))
        yield store
        store.close()


def test_an_empty_memory_finds_nothing(memory):
    memory.add([])
    assert len(memory) == 0
    assert memory.nearest("Read the flow", "sensors") == []


def test_the_most_similar_step_comes_first_and_later_additions_are_found(memory):
    memory.add([ORDER, FLOW])
    assert memory.nearest("Get the pump's flow rate", "sensors") == [FLOW, ORDER]
    memory.add(iter([FAULTS]))
    assert memory.nearest("How can a fan fail?", "failures", k=1) == [FAULTS]
    assert memory.nearest("How can a fan fail?", "failures", k=0) == []


def test_adding_twice_stores_once(memory):
    memory.add([FLOW, FLOW, ORDER])
    memory.add([ORDER, replace(FLOW, outcome="41 t/h")])
    assert len(memory) == 3


def test_ties_do_not_depend_on_the_order_of_adding(memory):
    tied = [replace(FLOW, scenario=str(number)) for number in range(30)]
    memory.add(reversed(tied))
    assert memory.nearest(FLOW.task, FLOW.agent) == sorted(tied, key=LoggedStep.digest)[:5]


def test_an_excluded_scenario_does_not_crowd_out_the_rest(memory):
    memory.add([replace(FLOW, task=f"{FLOW.task} {number}") for number in range(60)])
    memory.add([ORDER, FAULTS])
    assert set(memory.nearest(FLOW.task, FLOW.agent, exclude_scenario="a")) == {ORDER, FAULTS}


def test_any_text_comes_back_as_it_went_in(memory):
    text = "'); DROP TABLE spin_memories; -- %s {steps} \\N \t\n \x00 \ud83d °C 泵"
    step = LoggedStep(text, text, text, None, text)
    memory.add([step])
    assert memory.nearest(text, text) == [step]
    assert memory.nearest(text, text, exclude_scenario=text) == []


def test_it_finds_the_exact_neighbours_in_the_sample(memory):
    steps = logged_steps(read_logs([SAMPLE]).runs[:80])
    memory.add(steps)
    vectors = embed([search_text(step.task, step.agent) for step in steps])
    for probe, vector in list(zip(steps, vectors, strict=True))[::10]:
        scores = dict(zip(steps, vectors @ vector, strict=True))
        others = [scores[step] for step in steps if step.scenario != probe.scenario]
        found = memory.nearest(probe.task, probe.agent, exclude_scenario=probe.scenario)
        best = sorted(others, reverse=True)[:5]
        assert [scores[step] for step in found] == pytest.approx(best, abs=1e-5)


def test_threads_and_deep_copies_share_one_store(memory):
    def add_and_find(number):
        step = replace(FLOW, task=f"Read meter {number % 12}")
        copy.deepcopy(memory).add([ORDER, step])
        return memory.nearest(step.task, step.agent, k=1) == [step]

    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(add_and_find, range(36)))
    assert len(memory) == 13


def test_the_embedded_store_embeds_nothing_until_it_is_searched(monkeypatch):
    monkeypatch.setattr("spin_dspy.memory.store.embed", None)
    assert EmbeddedMemory([FLOW, ORDER, FLOW]).steps == [FLOW, ORDER]


def test_only_executed_steps_are_remembered_and_their_outcomes_are_clipped():
    step = StepRecord(number=1, task="Read", agent="a")
    done = step.model_copy(update={"state": "done", "output": "long\n" * 10_000})
    failed = step.model_copy(update={"state": "failed", "error": "offline"})
    long, error = logged_steps([Run("q", [step, done, done, failed], scenario="s")])
    assert len(long.outcome) == 200
    assert long.outcome.startswith("long long")
    assert error == LoggedStep("Read", "a", "Error: offline", "not accomplished", "s")
