"""A draft in any form gives a plan, and its kept steps come back in that form."""

import json
from dataclasses import dataclass, field

import pytest
from pydantic import BaseModel

from spin_dspy import InputError, InvalidPlan, Plan, Step, mend
from spin_dspy.plan.agents import as_agents
from spin_dspy.plan.drafts import read_draft
from support.plans import AGENTS, FORECASTS, PLAN, SENSORS, step

TASKS = ["Fetch the readings", "Forecast them", "Open an order"]
CHAIN = [[], [1], [2]]


class Checklist(BaseModel):
    title: str = ""
    steps: list[str]


class Job(BaseModel):
    id: int
    description: str
    needs: list[int] = []
    owner: str = "Ops"


@dataclass
class Call:
    step_number: int
    task: str
    server: str
    tool_args: dict = field(default_factory=dict)
    dependencies: list = field(default_factory=list)


def read(value, agents=None):
    draft = read_draft(value, as_agents(agents), named=agents is not None)
    return draft, draft.mend()


def keep(value, numbers, agents=None):
    draft, plan = read(value, agents)
    return draft.kept(plan, [step for step in plan.steps if step.number in numbers])


def listed(form, tasks):
    return "".join(form.format(n=n, task=task) for n, task in enumerate(tasks, 1))


FORMS = {
    "strings": list,
    "a tuple": tuple,
    "a model": lambda tasks: Checklist(title="Kiln", steps=tasks),
    "a dict": lambda tasks: {"goal": "Kiln", "plan": list(tasks)},
    "dicts": lambda tasks: [{"task": task, "note": 1} for task in tasks],
    "a to-do list": lambda tasks: [{"content": task, "needs": None} for task in tasks],
    "models": lambda tasks: [Job(id=n, description=task) for n, task in enumerate(tasks)],
    "steps": lambda tasks: [Step(number=n, task=t, agent="A") for n, t in enumerate(tasks, 1)],
    "numbered": lambda tasks: f"My plan:\n\n{listed(NUMBERED, tasks)}\nShall I start?",
    "bulleted": lambda tasks: listed("* {task}\n", tasks),
    "headed": lambda tasks: listed("**Step {n}:** {task}\n", tasks),
    "thought": lambda tasks: f"<think>\n1. Guess\n</think>\n{listed(NUMBERED, tasks)}",
    "json": lambda tasks: json.dumps({"steps": tasks}, indent=2) + "\n",
}
NUMBERED = "{n}. {task}\n"


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_steps_with_no_dependencies_are_a_chain_and_come_back_as_they_came(form):
    _, plan = read(form(TASKS))
    assert [step.task for step in plan.steps] == TASKS
    assert [step.depends_on for step in plan.steps] == CHAIN
    assert keep(form(TASKS), {1, 2}) == form(TASKS[:2])
    assert keep(form(TASKS), {1, 2, 3}) == form(TASKS)


def test_fenced_json_is_a_chain_too():
    text = json.dumps([{"action": task} for task in TASKS])
    assert [step.depends_on for step in read(f"```json\n{text}\n```")[1].steps] == CHAIN


def test_a_numbered_list_may_name_each_agent_on_a_line_of_its_own():
    first, second = f"1. Fetch\n   Agent: {SENSORS}\n", f"2. Plot\n   Agent: {FORECASTS}\n"
    steps = read(first + second, AGENTS)[1].steps
    assert [(s.agent, s.depends_on) for s in steps] == [(SENSORS, []), (FORECASTS, [1])]
    assert keep(first + second, {1}, AGENTS) == first


def test_a_repeat_in_a_list_is_the_users_to_make():
    assert keep(["Press enter", "Press enter"], {1, 2}) == ["Press enter", "Press enter"]


def test_an_items_own_list_stays_with_it():
    text = "1. Fetch:\n   1. heat\n   2. draught\n2. Plot\n"
    assert [step.task for step in read(text)[1].steps] == [
        "Fetch:\n   1. heat\n   2. draught",
        "Plot",
    ]


def test_two_lists_are_left_for_repair():
    with pytest.raises(InvalidPlan):
        read("I assume:\n1. It is hot\n2. It is May\n\nSo:\n1. Fetch\n2. Plot\n")


def test_only_steps_that_carry_numbers_are_renumbered():
    calls = [
        Call(1, "List the kilns", "A"),
        Call(2, "Fetch the weather", "B"),
        Call(3, "Fetch the readings", "A", dependencies=[1]),
        Call(4, "Plot step 3", "B", {"data": "{step_3}", "fee": "$2"}, [3]),
    ]
    kept = keep(calls, {1, 3, 4})
    assert kept[0] is calls[0]
    assert kept[1:] == [
        Call(2, "Fetch the readings", "A", dependencies=[1]),
        Call(3, "Plot step 2", "B", {"data": "{step_2}", "fee": "$2"}, [2]),
    ]
    named = [{"id": name, "task": name, "after": []} for name in ("fetch", "idle", "plot")]
    named[2]["after"] = ["fetch"]
    assert keep(named, {1, 3}) == [named[0], named[2]]


def test_numbers_keep_their_start_and_their_type():
    rows = [{"id": str(n), "task": task, "dep": []} for n, task in enumerate(TASKS)]
    rows[2]["dep"] = ["1"]
    assert [(row["id"], row["dep"]) for row in keep(rows, {2, 3})] == [("0", []), ("1", ["0"])]


def test_a_plan_comes_back_as_a_plan():
    kept = keep(mend(PLAN + step(3, "Check", needs="#S1"), AGENTS), {1, 3})
    assert isinstance(kept, Plan)
    assert (
        kept.steps
        == mend(step(1, "Fetch the kiln readings") + step(2, "Check", needs="#S1"), AGENTS).steps
    )


def test_what_was_mended_is_handed_back():
    rows = [
        {"task": "Fetch", "agent": "sensor desk", "depends_on": []},
        {"task": "Plot {step_1}", "agent": FORECASTS, "depends_on": []},
    ]
    assert keep(rows, {1, 2}, AGENTS) == [
        rows[0] | {"agent": SENSORS},
        rows[1] | {"depends_on": [1]},
    ]


def test_steps_that_repair_wrote_take_the_drafts_shape():
    draft = read_draft(
        [Job(id=1, description="Fetch the kiln readings", needs=[9], owner="Kiln")],
        as_agents(AGENTS),
    )
    with pytest.raises(InvalidPlan):
        draft.mend()
    repaired = mend(PLAN, AGENTS)
    assert draft.kept(repaired, repaired.steps) == [
        Job(id=1, description="Fetch the kiln readings", owner="Kiln"),
        Job(id=2, description="Forecast the kiln readings", needs=[1]),
    ]


def test_where_no_agents_are_named_a_drafts_own_stand():
    assert [step.agent for step in read(PLAN)[1].steps] == [SENSORS, FORECASTS]
    without = "".join(line for line in PLAN.splitlines(True) if "#Agent" not in line)
    assert keep(without, {1, 2}).strip() == without.strip()
    with pytest.raises(InvalidPlan, match="AGENT_UNKNOWN"):
        read(PLAN, ["Boiler House"])


def test_a_plan_for_the_default_agents_is_still_checked_against_them():
    assert read(step(1, "Fetch", "iot data downlod"))[1].steps[0].agent == "IoT Data Download"
    with pytest.raises(InvalidPlan, match="AGENT_UNKNOWN"):
        read(step(1, "Fetch", "IoT Data Download") + step(2, "Plot", "Plotter"))


def test_a_string_may_name_one_of_the_callers_agents():
    _, plan = read([f"{SENSORS}: fetch", f"Forecast ({FORECASTS})", "Note: rest"], AGENTS)
    assert [step.agent for step in plan.steps] == [SENSORS, FORECASTS, ""]


@pytest.mark.parametrize("value", [7, b"1. Fetch", [7], [{"name": "x"}], {"a": [], "b": []}])
def test_what_is_no_draft_is_said_to_be_none(value):
    with pytest.raises(InputError, match="draft"):
        read(value)


@pytest.mark.parametrize("value", [[], [""], "", Checklist(steps=[])])
def test_an_empty_draft_is_an_invalid_plan(value):
    with pytest.raises(InvalidPlan, match="TASK_LINES_MISSING"):
        read(value)
