import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spin_dspy import Spin
from spin_dspy.data.logs import read_logs
from spin_dspy.data.readers.minimal import as_minimal
from spin_dspy.data.runs import Label, StepRecord
from spin_dspy.data.tool_errors import hidden_error
from spin_dspy.errors import InputError
from spin_dspy.execution.executor import execute
from spin_dspy.plan.agents import Agent
from spin_dspy.plan.mend import mend
from support.logs import QUERY, TASKS, minimal, plan_file, saved_run, trajectory, write

BASE = "trajectory/[BASE]Model_1/Q_1_trajectory.json"


def only_run(record):
    (run,) = read_logs(write("logs/run.json", record)).runs
    return run


def test_a_mixed_folder_reads_as_one_scenario():
    write("logs/a.json", saved_run(scenario_id=12))
    write("logs/b.jsonl", [minimal("is PUMP 7  running hot")])
    write("logs/deep/c.txt", plan_file())
    write("logs/deep/d.JSON", trajectory())
    write("logs/e.jsonl", [{"planner": "p", "query": QUERY, "reply": plan_file()}])
    logs = read_logs("logs", strict=True)
    assert len(logs.runs) == 5
    assert len({run.scenario for run in logs.runs}) == 1


def test_a_trajectory_takes_its_plan_and_timing_and_the_plan_is_no_second_run():
    write(f"art/{BASE}", trajectory(statuses=("Not Accomplished", "Error", "Shrug")))
    write("art/plan/[BASE]Model_1/Model_1_Q_1_plan.txt", plan_file())
    timing = {"elapsed_seconds": 9, "total_input_tokens": 5, "total_generated_tokens": 1}
    write("art/exp/[BASE]Model_1/Model_1_Q_1_time_token.txt", timing)
    write("art/all_utterance.jsonl", [{"id": 1, "text": QUERY, "characteristic_form": "says yes"}])
    (run,) = read_logs("art", strict=True).runs
    assert (run.name, run.source) == ("[BASE]Model_1/Q_1_trajectory.json", BASE.rpartition("/")[0])
    assert [step.depends_on for step in run.steps] == [[], [1], [2]]
    assert [step.grade for step in run.steps] == ["not accomplished", None, None]
    assert [step.state for step in run.steps] == ["done", "failed", "done"]
    assert run.expected == "says yes"
    counts = {"tool_calls": 3, "api_calls": 6, "tokens_sent": 305, "tokens_received": 31}
    assert run.effort == counts | {"seconds": 9}
    assert read_logs("art/trajectory/[BASE]Model_1").runs == [run]


def test_a_plan_that_is_not_the_one_that_ran_stays_a_run_of_its_own():
    write(f"art/{BASE}", trajectory())
    write("art/plan/[BASE]Model_1/Model_1_Q_1_plan.txt", plan_file(tasks=TASKS[::-1]))
    assert [run.executed for run in read_logs("art").runs] == [False, True]


def test_plan_and_history_pair_by_step_number():
    plan = [
        {"step": 1, "task": "a", "server": "iot", "tool": "x", "dependencies": []},
        {"step": 3, "task": "b", "server": "iot", "tool": "none", "expected_output": "A summary"},
        {"step": 4, "task": "c", "server": "wo", "tool": "y", "dependencies": [1, 3]},
    ]
    history = [plan[1] | {"response": "A summary"}, plan[0] | {"response": '{"error": "no pump"}'}]
    first, echo, unrun = only_run({"question": QUERY, "plan": plan, "history": history}).steps
    assert (first.state, first.error) == ("failed", "no pump")
    assert (echo.state, echo.output) == ("done", None)
    assert (unrun.number, unrun.state, unrun.depends_on) == (3, "planned", [1, 2])


def test_an_agents_tool_calls_become_steps_in_both_forms():
    output = [{"type": "text", "text": '{"error": "unknown"}'}]
    call = {"name": "mcp__iot__read", "output": output}
    turns = {"turns": [{"index": 0, "tool_calls": [call | {"input": {"pump": 7}}]}]}
    history = [{"turn": 1, "tool_calls": [call | {"arguments": '{"pump": 7}'}]}]
    (step,) = only_run({"question": QUERY, "trajectory": turns}).steps
    assert (step.task, step.agent, step.error) == ("Call read with pump=7", "iot", "unknown")
    assert only_run({"question": QUERY, "history": history}).steps == [step]


def test_the_minimal_form_round_trips():
    step = {"task": "a", "args": {"n": 2**70}, "output": {"v": 1}, "grade": "Accomplished"}
    rows = [
        {"id": 7.0, "query": QUERY, "steps": [step], "covered_at": None, "already_cut": True},
        minimal(id="b", would_keep=1),
        minimal(id="c", covered_at="2", answered_at=1),
        minimal(id="d", needed=[1, 3], unscored=[2]),
        minimal(id="e", goals=[2], complete=False),
    ]
    runs = read_logs(write("logs/runs.jsonl", rows), strict=True).runs
    assert [run.name for run in runs] == ["7", "b", "c", "d", "e"]
    assert [run.label for run in runs] == [
        Label(None, answer_judged=False),
        None,
        Label(2, 1),
        Label(3, needed={1, 3}, unscored={2}),
        Label(needed={1, 2}, goals={2}, complete=False),
    ]
    assert [run.needed for run in runs] == [None, None, {1, 2}, {1, 3}, None]
    assert read_logs(write("again/runs.jsonl", list(map(as_minimal, runs)))).runs == runs


def test_a_minimal_runs_label_is_written_as_in_an_outcomes_file():
    rows = [minimal(id=1, needed="1, 3"), minimal(id=2, needed=float("nan"))]
    runs = read_logs(write("logs/runs.jsonl", rows), strict=True).runs
    assert [run.label for run in runs] == [Label(3, needed={1, 3}), None]


def test_steps_counted_from_zero_are_not_read_as_other_steps():
    steps = [{"task": "a"}, {"task": "b", "depends_on": [0]}, {"task": "c", "depends_on": [1]}]
    logs = read_logs(write("logs/runs.jsonl", [minimal(), minimal(steps=steps)]))
    assert logs.skipped[0].reason == "row 2: step 2 depends on step 0; count from 1"


def test_a_journal_is_a_log():
    plan = mend(plan_file(), ["iot"])
    execute(
        plan, [Agent("iot", call=lambda step, inputs: "81 C")], query=QUERY, journals="journals"
    )
    (run,) = read_logs("journals").runs
    assert (run.query, [step.output for step in run.steps]) == (QUERY, ["81 C"] * 3)


@pytest.mark.slow
def test_tables_give_the_same_runs_as_json_lines():
    from datasets import Dataset, DatasetDict

    executed = [{"task": "a", "args": {"pump": 7}, "output": "81 C"}, {"task": "b"}]
    rows = [minimal(id="a", covered_at=2), {"id": "b", "query": "Other?", "steps": executed}]
    expected = read_logs(write("logs/runs.jsonl", rows)).runs
    rows = [{"covered_at": None, "answered_at": None} | as_minimal(run) for run in expected]
    dataset = Dataset.from_list(rows)
    dataset.to_parquet("runs.parquet")
    dataset.to_json("lines.json")
    DatasetDict(train=dataset).save_to_disk("saved")
    for source in (
        dataset,
        [dataset],
        DatasetDict(a=dataset),
        "runs.parquet",
        "lines.json",
        "saved",
    ):
        logs = read_logs(source, strict=True)
        assert (logs.runs, logs.warnings) == (expected, [])
    assert (
        "dataset#2: an empty covered_at"
        in read_logs(dataset.remove_columns("labelled")).warnings[0]
    )
    assert len(read_logs(Dataset.from_list([saved_run(), saved_run("Other?")])).runs) == 2


@pytest.mark.parametrize(
    ("output", "error"),
    [
        (' {"error": "no pump"}', "no pump"),
        ('[{"error": {"message": "no pump"}}]', "no pump"),
        ({"isError": True, "content": "no pump"}, "no pump"),
        ("Error executing tool read: bad", "Error executing tool read: bad"),
        ('{"error": null}', None),
        ('{"error": 0.03}', None),
        ('{"alarms": [{"error": "E4"}]}', None),
        ("Error codes of pump 7: none", None),
        ("[" * 100_000 + '"error"', None),
    ],
    ids=range(9),
)
def test_hidden_errors(output, error):
    assert hidden_error(output) == error


KEYS = "query steps task question trajectory history plan turns tool_calls name text score logs"
KEYS += " trajectory_file reply task_description output response error step scenario covered_at"
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner)
    ),
    max_leaves=6,
)


@given(st.sampled_from([minimal(), saved_run(), trajectory()]), st.data())
def test_a_damaged_record_is_read_or_refused_and_never_crashes(record, data):
    record = json.loads(json.dumps(record))
    target = data.draw(st.sampled_from([record, (record.get("steps") or record["trajectory"])[0]]))
    target[data.draw(st.sampled_from([*target, *KEYS.split()]))] = data.draw(VALUES)
    path = write("logs/damaged.json", record)
    try:
        runs = read_logs(path).runs
    except InputError as error:
        assert "no runs were found" in str(error)
    else:
        assert all(StepRecord(**vars(step)).task == step.task for step in runs[0].steps)


@pytest.mark.parametrize(
    "steps",
    [
        [{"task": "a", "server": "iot"}, {"task": "b", "server": "wo", "dependencies": [1]}],
        [{"Task": "a", "Agent": "iot"}, {"Task": "b", "Agent": "wo", "Depends On": "#S1"}],
        [
            {"id": 0, "description": "a", "agent_name": "iot", "blocked_by": None},
            {"id": 1, "description": "b", "agent_name": "wo", "blocked_by": [0]},
        ],
        [
            {"id": "fetch", "task": "a", "agent": "iot", "needs": "None"},
            {"id": "judge", "task": "b", "agent": "wo", "needs": "fetch"},
        ],
    ],
    ids=range(4),
)
@pytest.mark.parametrize(("query", "listed"), [("query", "steps"), ("Question", "tasks")])
def test_the_usual_other_names_of_a_key_are_read(steps, query, listed):
    logs = read_logs({query: QUERY, listed: steps}, strict=True)
    read = [(step.task, step.agent, step.depends_on) for step in logs.runs[0].steps]
    assert (read, logs.warnings) == ([("a", "iot", []), ("b", "wo", [1])], [])


def test_a_key_that_is_not_read_is_named_once():
    steps = [{"task": "a", "note": ""}, {"task": "b", "remark": "slow", "tokens": {"in": 3}}]
    logs = read_logs([minimal(id=n, steps=steps, edges=[[1, 2]]) for n in range(5)])
    assert [warning.split("`")[1] for warning in logs.warnings] == ["edges", "tokens", "remark"]
    assert logs.warnings[0].startswith("dataset#1, dataset#2, dataset#3 and 2 more")


@pytest.mark.parametrize(
    ("named", "kept", "cause"), [([7], [], "step 7"), ([2], [], "step 2,"), ([1, 3], [1], "step 3")]
)
def test_an_impossible_dependency_gets_a_warning(named, kept, cause):
    steps = [{"task": "a"}, {"task": "b", "dependencies": named}, {"task": "c"}]
    for record in (minimal(steps=steps), {"question": QUERY, "plan": steps}):
        logs = read_logs(record)
        (warning,) = logs.warnings
        assert (logs.runs[0].steps[1].depends_on, cause in warning) == (kept, True)


@pytest.mark.parametrize("record", [minimal(), saved_run(), trajectory()])
def test_trials_that_differ_only_in_their_timing_are_not_copies(record):
    for trial in (1, 2):
        write(f"logs/{trial}.json", record | {"wall_clock": trial})
    write("logs/copy.json", dict(reversed((record | {"wall_clock": 2}).items())))
    logs = read_logs("logs")
    assert (len(logs.runs), logs.copies) == (2, ["logs/copy.json"])


def test_a_logged_plans_dependencies_go_by_its_own_numbers():
    draft = "#Task0: a\n#Task1: b\n#Dependency1: #S0\n#Task2: c\n#Dependency2: #S1, #S9\n"
    logs = read_logs({"query": QUERY, "draft": draft})
    assert [step.depends_on for step in logs.runs[0].steps] == [[], [1], [2]]
    assert "step 9" in logs.warnings[0]


def test_a_question_with_a_plan_keeps_its_dependencies_and_its_label():
    plan = [{"task": "a"}, {"task": "b", "needs": [1]}]
    [run] = read_logs({"question": QUERY, "plan": plan, "coveredAt": 1}).runs
    assert (run.steps[1].depends_on, run.covered_at) == ([1], 1)
    plan.append({"task": "c", "needs": [1]})
    [run] = read_logs({"question": QUERY, "trajectory": plan}).runs
    assert [step.depends_on for step in run.steps] == [[], [1], [1]]


@pytest.mark.parametrize(
    "plan",
    [
        TASKS,
        [{"description": task, "depends_on": None} for task in TASKS],
        [{"task": task, "depends_on": []} for task in TASKS],
        [
            {"title": task, "assignee": "iot", "after": [1] if n else []}
            for n, task in enumerate(TASKS)
        ],
        "".join(f"{number}. {task}\n" for number, task in enumerate(TASKS, 1)),
        plan_file().partition("Plan:\n")[2],
    ],
    ids=range(6),
)
def test_a_logged_plan_is_the_plan_that_a_call_would_see(plan):
    [run] = read_logs({"query": QUERY, "plan": plan}, strict=True).runs
    spin = Spin()
    spin.settings = spin.settings.model_copy(update={"criticise": False})
    called = spin(query=QUERY, draft=plan).steps
    assert [(s.task, s.depends_on) for s in run.steps] == [(s.task, s.depends_on) for s in called]


@pytest.mark.parametrize("record", [minimal(), saved_run(responses="abc"), trajectory()])
def test_a_plan_with_no_dependencies_is_a_chain(record):
    logs = read_logs(record)
    assert [step.depends_on for step in logs.runs[0].steps] == [[], [1], [2]]
    assert "dependencies are inferred for 1 run" in "\n".join(logs.summary())


def test_the_minimal_forms_context_is_text_or_messages():
    messages = [{"role": "user", "content": "Pump 3?"}, {"role": "assistant", "content": "Cool."}]
    rows = [minimal(context=messages), minimal(context="About pumps"), minimal(context=7)]
    logs = read_logs(rows)
    assert [run.context for run in logs.runs] == ["User: Pump 3?\nAssistant: Cool.", "About pumps"]
    assert "context must be text" in logs.skipped[0].reason


def test_a_time_may_be_text_but_not_infinite():
    steps = [{"task": "a", "seconds": "1.5"}, {"task": "b", "seconds": float("inf")}]
    write("run.json", minimal(steps=steps))
    logs = read_logs("run.json")
    assert [step.seconds for step in logs.runs[0].steps] == [1.5, None]
    assert "`seconds`" in logs.warnings[0]


def test_a_step_that_a_logged_plan_loses_is_named():
    draft = "#Task1: a\n#Agent1: iot\n\n#Taks2: b\n#Agent2: iot\n"
    assert "step 2 is not written as" in read_logs({"query": QUERY, "draft": draft}).warnings[0]


def test_arguments_that_the_runner_filled_in_later_are_no_part_of_the_plan_that_is_judged():
    step = {"step": 1, "task": "Fetch", "server": "iot", "tool": "history"}
    ran = {**step, "tool_args": {"asset": "Kiln 2"}, "response": "41"}

    def planned_args(**logged):
        [run] = read_logs({"question": "How hot?", "trajectory": [ran], **logged}).runs
        assert run.steps[0].args == {"asset": "Kiln 2"}
        return run.planned[0].args

    assert planned_args() is None
    assert planned_args(plan=[step]) is None
    assert planned_args(plan=[{**step, "tool_args": {"asset": "Kiln 2"}}]) == {"asset": "Kiln 2"}
