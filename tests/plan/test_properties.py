from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st

from spin_dspy import InvalidPlan, Plan, Step, mend, validate
from spin_dspy.plan.draw import mermaid, svg
from spin_dspy.plan.graph import ancestors, descendants, first_repeat, prerequisites, renumber
from spin_dspy.plan.text import read_steps, render
from support.plans import AGENTS, PLAN, step

LINE = st.text(st.characters(exclude_categories=["Cc", "Cs"]), max_size=20).map(
    lambda text: f"Do {text}".strip()
)
SCRAPS = st.sampled_from(
    [
        *PLAN.splitlines(keepends=True),
        *(
            step(1, "Plot #S2"),
            step(3, "Summarise", "None", "#S1, #S2"),
            step(2, "Plot", needs="1"),
        ),
        *("#Task3:", "#Tool2: none\n", '#Args2: {"a": "{step_1}"}\n', "#Server1: Sensor Desk\n"),
        *("**", "```", "\n", "\r", "- item\n", "</think>", "Corrected plan:\n", "| a | b |", "#"),
        *(
            '{"steps": [',
            '[{"task": "Do", "agent": "Sensor Desk"',
            ', "depends_on": [1]',
            "}]",
            "}",
        ),
    ]
)
REPLIES = st.lists(SCRAPS | st.just(PLAN) | st.text(max_size=8), max_size=12).map("".join)


@st.composite
def plans(draw, words=LINE):
    dialect = draw(st.sampled_from(["spin", "server", "fork", "json"]))
    steps = [
        Step(
            number=number,
            task=f"{draw(words)} ({number})".strip(),
            agent=draw(st.sampled_from(AGENTS)),
            depends_on=sorted(draw(st.sets(st.integers(0, number - 1))) - {0}),
            expected_output=draw(words),
            tool=None if dialect == "spin" else draw(st.sampled_from(["history", "none"])),
            args=None
            if dialect == "spin"
            else draw(st.dictionaries(LINE, st.integers() | LINE, max_size=2)),
        )
        for number in range(1, draw(st.integers(1, 5)) + 1)
    ]
    return Plan(steps=steps, dialect=dialect)


@given(plans())
def test_a_valid_plan_round_trips_unchanged(plan):
    text = render(plan)
    assert validate(text, AGENTS).ok
    mended = mend(text, AGENTS)
    assert (mended.steps, mended.dialect, mended.changes) == (plan.steps, plan.dialect, [])
    assert read_steps(text) == plan.steps


@settings(max_examples=600)
@given(REPLIES)
def test_any_text_gives_a_settled_valid_plan_or_a_cause(text):
    validate(text, AGENTS)
    read_steps(text)
    try:
        plan = mend(text, AGENTS)
    except InvalidPlan as error:
        assert error.problems and all(problem.message for problem in error.problems)
        return
    assert validate(render(plan), AGENTS).ok
    again = mend(render(plan), AGENTS)
    assert (again.steps, again.changes) == (plan.steps, [])


@given(plans(words=REPLIES))
def test_text_in_a_step_stays_text(plan):
    assert validate(render(plan), AGENTS).ok or not all(
        s.expected_output.strip() for s in plan.steps
    )
    assert len(ElementTree.fromstring(svg(plan.steps)).findall("{*}g")) == len(plan.steps)
    assert mermaid(plan.steps).count('"') == 2 * len(plan.steps)


@given(plans())
def test_a_step_with_its_ancestors_is_a_plan(plan):
    last = plan.steps[-1].number
    needed = ancestors(plan.steps, [last])
    assert needed == {s.number for s in plan.steps if last in descendants(plan.steps, [s.number])}
    kept = renumber([s for s in plan.steps if s.number in needed | {last}])
    assert validate(render(Plan(steps=kept)), AGENTS).ok


def test_a_logged_plan_keeps_its_repeats():
    steps = read_steps(PLAN + PLAN)
    assert [s.number for s in steps] == [1, 2, 3, 4]
    assert first_repeat(steps) == 3


def test_skipped_steps_are_marked():
    steps = read_steps(PLAN)
    assert "S1 -.-> S2" in mermaid(steps, [2])
    assert svg(steps, [2]).count("(skipped)") == 1


def test_prerequisites_are_the_earlier_steps_that_a_step_lists_or_refers_to():
    steps = [Step(number=n, task="Fetch", agent="A") for n in range(1, 6)]
    args = {"a": "<GENERATED>-3", "price": "$4", "next": "{step_9}"}
    steps.append(Step(number=6, task="Plot step 2", agent="A", depends_on=[1], args=args))
    assert prerequisites(steps) == {n: set() for n in range(1, 6)} | {6: {1, 2, 3}}
