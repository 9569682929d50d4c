import dspy
import pytest

from spin_dspy import Agent, Plan, Spin, Step, execute
from spin_dspy.data.plant.agents import ANALYTICS, ORDERS, SENSORS
from spin_dspy.data.plant.toolbox import plant_tools
from spin_dspy.execution.tools import tool_agent
from spin_dspy.lm.embedded.tool_rules import (
    plan_from_tools,
    question_from_tools,
    with_fitting_agents,
)
from spin_dspy.lm.models import choose_model, using
from spin_dspy.lm.tool import Tool
from spin_dspy.modules.answerer import quote
from support.execution import calls, replies, states, steps_of
from support.models import scripted

PLANT = {
    agent: [Tool(t.name, t.description, t.schema, t.call, t.read_only) for t in tools.values()]
    for agent, tools in plant_tools().items()
}


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


async def shout(text: str) -> str:
    return text.upper()


def test_dspy_tools_with_planned_arguments_need_no_model():
    agents = [Agent("kit", "", [dspy.Tool(add), dspy.Tool(shout)])]
    run = execute(calls(("add", {"a": 2}), ("shout", {"text": "x"}), "add", agent="kit"), agents)
    assert [step.output for step in run.steps] == [3, "X", None]
    assert "no model is set" in run.steps[2].error


def test_no_value_is_guessed_for_the_output_of_a_step_that_is_not_a_dependency():
    steps = calls(("add", {"a": 2}), ("add", {"a": "{step_1}"}), agent="kit")
    steps[1] = steps[1].model_copy(update={"depends_on": []})
    run = execute(steps, [Agent("kit", "", [dspy.Tool(add)])])
    assert run.steps[1].error == "its arguments use step 1, which it does not depend on"


def test_faulty_arguments_go_back_to_the_model_with_their_problems():
    def arguments(inputs):
        return {"a": 4} if "is not of type 'integer'" in inputs["problems"] else {"a": "four"}

    with dspy.context(lm=scripted(replies(tool="add", arguments=arguments))):
        (step,) = execute(steps_of("add"), [dspy.Tool(add)]).steps
    assert (step.tool, step.args, step.output) == ("add", {"a": 4}, 5)


@pytest.mark.parametrize(("tool", "cause"), [("add", "add was not called"), ("rm", "no tool 'rm'")])
def test_a_choice_that_stays_faulty_is_never_called(tool, cause):
    with dspy.context(lm=scripted(replies(tool=tool, arguments={"a": "four"}))):
        assert cause in execute(steps_of("add"), [dspy.Tool(add)]).steps[0].error


def test_a_placeholder_is_filled_from_the_earlier_output():
    script = replies(tool="shout", arguments=lambda inputs: {"text": inputs["results"]})
    steps = calls(("add", {"a": 2}), ("shout", {"text": "{step_1}"}, 1), agent="kit")
    with dspy.context(lm=scripted(script)):
        run = execute(steps, [Agent("kit", "", [add, shout])])
    assert run.steps[1].output == "STEP 1: 3"


def test_dspy_modules_get_the_task_and_earlier_outputs():
    class Upper(dspy.Module):
        def forward(self, task, context):
            return dspy.Prediction(text=f"{task}|{context}".upper())

    agents = [Agent("ask", "", dspy.Predict("question -> answer")), Upper()]
    with dspy.context(lm=scripted(replies(answer=lambda inputs: f"re {inputs['question']}"))):
        run = execute(steps_of("ask", ("Upper", 1)), agents)
    assert [step.output for step in run.steps] == ["re task 1", "TASK 2|STEP 1: RE TASK 1"]


def test_a_modules_reasoning_is_not_part_of_its_output():
    agent = Agent("think", "", dspy.ChainOfThought("question -> answer"))
    with dspy.context(lm=scripted(lambda inputs, names: {name: f"my {name}" for name in names})):
        assert execute(steps_of("think"), [agent]).steps[0].output == "my answer"


def on_the_plant(query, *tasks):
    steps = [
        Step(number=n, task=task, agent=agent, depends_on=[n - 1] * (n > 1))
        for n, (agent, task) in enumerate(tasks, 1)
    ]
    with using(choose_model()):
        return execute(steps, [tool_agent(a, "", tools) for a, tools in PLANT.items()], query=query)


def test_with_the_embedded_model_values_come_from_the_task_the_outputs_and_the_query():
    run = on_the_plant(
        "How will the hotter boiler do tomorrow?",
        (SENSORS, "Find the asset with the max temperature today among the boilers"),
        (ANALYTICS, "Forecast the pressure of the asset named in #S1"),
    )
    assert run.steps[1].args == {
        "asset": "East Boiler",
        "sensor": "pressure",
        "horizon": "tomorrow",
    }
    written = quote([step.as_logged() for step in run.steps], [])
    assert written.answer.endswith(f"{run.steps[1].output} [step 2]")


def test_with_the_embedded_model_a_tool_acts_only_when_the_query_asks():
    run = on_the_plant(
        "Is anything open on the Milk Pump?",
        (ORDERS, "Open work orders of the Milk Pump"),
        (ORDERS, "Open a work order on the Milk Pump: leak"),
    )
    assert run.steps[0].tool == "list_work_orders"
    assert run.steps[1].error == "open_work_order was not called: the query asks for no such action"


@pytest.mark.slow
def test_the_embedded_model_writes_the_arguments_that_words_leave_open():
    task = "Create a work order on the Whey Pump with high priority: seal leak"
    run = on_the_plant("Raise a job for the leak.", (ORDERS, task))
    assert states(run) == ["done"]
    assert run.steps[0].output.startswith("Opened WO-")


@pytest.mark.parametrize(
    ("query", "asks"),
    [
        ("What is the temperature?", "Which asset"),
        ("What was the average pressure of the Milk Pump?", "Which period"),
        ("What is the temperature of the Spray Dryer?", None),
        ("Which pump had the lowest flow today, and how can it fail?", None),
    ],
)
def test_questions_come_from_what_the_tools_need(query, asks):
    question = question_from_tools(query, [tool for tools in PLANT.values() for tool in tools])
    assert (question and question.partition(" (")[0]) == asks


def test_with_the_embedded_model_a_conditional_action_is_not_taken():
    run = on_the_plant("If it leaks, raise a job.", (ORDERS, "Open a work order on the Milk Pump"))
    assert "cannot weigh a condition" in run.steps[0].error


def test_a_query_that_fits_the_tools_is_planned_and_answered_from_them():
    query = "Which boiler had the highest temperature today, and what are its failure modes?"
    agents = [tool_agent(name, "", tools) for name, tools in PLANT.items()]
    run = Spin(choose_model()).run(query, agents, stop=False)
    assert [step.tool for step in run.steps] == ["compare_assets", "list_failure_modes"]
    assert run.steps[1].args == {"asset": "East Boiler"}
    assert (run.cites, "tube scaling" in run.answer) == ([1, 2], True)


@pytest.mark.parametrize("query", ["Write me a poem.", "Open a work order on the Milk Pump."])
def test_other_queries_are_left_to_the_planner(query):
    assert plan_from_tools(query, PLANT) is None


def test_a_step_goes_to_the_agent_whose_tool_fits_it():
    step = Step(number=1, task="Forecast the flow of the Milk Pump for tomorrow", agent=ORDERS)
    assert with_fitting_agents(Plan(steps=[step]), "", PLANT).steps[0].agent == ANALYTICS
