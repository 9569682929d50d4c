from functools import cache
from itertools import product

import pytest
from sample_source.scenarios import written_plans

from spin_dspy.data.plant.assets import PlantError
from spin_dspy.data.plant.checking import Figure, Question
from spin_dspy.data.plant.questions import QUESTIONS
from spin_dspy.data.plant.toolbox import plant_tools

# For each question, the calls that answer it: the tool, then its arguments in order.
SOLUTIONS = """\
list_assets, Utilities
list_sensors, Sifter Fan
latest_reading, West Boiler, pressure
latest_reading, Milk Pump, power
reading_statistic, Screw Compressor, temperature, last week, average
reading_statistic, Cream Separator, flow, last month, highest
compare_assets, all, temperature, this month, lowest
forecast, Exhaust Fan, temperature, next week
forecast, Cream Separator, speed, tomorrow
detect_anomalies, Exhaust Fan, last week
measure_trend, Whey Pump, flow, last month
correlate, Sifter Fan, power, speed, last month
list_failure_modes, Whey Pump
sensors_for_failure, roller seizure
failures_for_sensor, Spray Dryer, moisture
find_remedy, tube scaling
list_work_orders, East Boiler, open
get_work_order, 712
maintenance_totals, Spray Dryer, last month
open_work_order, Screw Compressor, oil smell, high
latest_reading, Bag Conveyor, temperature; latest_reading, Sifter Fan, temperature
latest_reading, Milk Pump, flow; forecast, Milk Pump, flow, tomorrow
reading_statistic, Spray Dryer, pressure, last week, lowest; \
reading_statistic, Spray Dryer, pressure, last week, highest
detect_anomalies, Screw Compressor, this week; list_work_orders, Screw Compressor, open
list_failure_modes, East Boiler; reading_statistic, East Boiler, flow, this week, average
compare_assets, boilers, temperature, yesterday, highest; latest_reading, East Boiler, pressure
compare_assets, pumps, power, last week, lowest; list_work_orders, Whey Pump, open
get_work_order, 707; find_remedy, wall caking
failures_for_sensor, West Boiler, pressure; find_remedy, steam leak
detect_anomalies, Bag Conveyor, this month; maintenance_totals, Bag Conveyor, this month; \
forecast, Bag Conveyor, power, next week""".splitlines()
SOLVED = pytest.mark.parametrize(
    ("question", "solution"), list(zip(QUESTIONS, SOLUTIONS, strict=True)), ids=range(1, 31)
)


def tools():
    return {name: tool for listed in plant_tools().values() for name, tool in listed.items()}


def outputs_of(solution):
    outputs = []
    for call in solution.split("; "):
        name, *values = call.split(", ")
        tool = tools()[name]
        outputs.append(tool.call(dict(zip(tool.schema["properties"], values, strict=True))))
    return outputs


@cache
def every_output(name):
    tool, outputs = tools()[name], []
    arguments = tool.schema["properties"]
    free = {"integer": range(701, 741), "string": ["noise"]}
    for values in product(*(s.get("enum", free[s["type"]]) for s in arguments.values())):
        try:
            outputs.append(tool.call(dict(zip(arguments, values, strict=True))))
        except PlantError:
            continue
    return outputs


def test_there_are_thirty_new_questions_for_all_agents_and_a_third_need_several_steps():
    queries = {question.query for question in QUESTIONS}
    assert len(queries) == 30
    assert not queries & {plan.query for plan in written_plans()}
    assert sum(";" in solution for solution in SOLUTIONS) == 10
    used = {call.split(",")[0] for solution in SOLUTIONS for call in solution.split("; ")}
    assert all(used & listed.keys() for listed in plant_tools().values())


@SOLVED
def test_the_tools_outputs_are_right_with_or_without_citations(question, solution):
    outputs = outputs_of(solution)
    assert question.is_right(" ".join(outputs))
    assert question.is_right(" ".join(f"{text} [{n}]" for n, text in enumerate(outputs, 1)).upper())


@SOLVED
def test_an_echo_or_half_an_answer_is_wrong(question, solution):
    assert not any(map(question.is_right, [question.query, "", None, "No answer was found."]))
    outputs = outputs_of(solution)
    if len(outputs) > 1:
        assert not question.is_right(" ".join(outputs[:-1]))


@SOLVED
def test_the_right_output_inside_a_dump_is_wrong(question, solution):
    dump = [text for call in solution.split("; ") for text in every_output(call.split(",")[0])]
    assert not question.is_right(" ".join(outputs_of(solution) + dump))


@pytest.mark.parametrize(
    ("answer", "right"),
    [
        ("Two anomalies, costing 1,250 euros (step 3).", True),
        ("Anomalies: 2. Cost: 1250.00", True),
        ("2 work orders, costing 1250 euros.", False),
        ("3 anomalies [2], costing 1250 euros.", False),
        ("2 anomalies, costing 11250 euros.", False),
        ("2 anomalies, costing -1250 euros.", False),
    ],
)
def test_figures_are_read_as_people_write_them(answer, right):
    assert Question("?", (Figure(2, "anomal"), Figure(1250))).is_right(answer) is right


def test_the_right_figure_for_another_asset_or_period_is_wrong():
    question = Question("Anomalies on the Exhaust Fan last week?", (Figure(2, "anomal"),))
    assert question.is_right("It had 2 anomalies.")
    assert not question.is_right("The Spray Dryer had 2 anomalies last week.")
    assert not question.is_right("The Exhaust Fan had 2 anomalies this month.")
