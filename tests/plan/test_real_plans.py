import csv
import json
import re

import pytest

from spin_dspy import InvalidPlan, mend, validate
from spin_dspy.plan.text import read_steps, render


@pytest.fixture(scope="module")
def verdicts(shared):
    with (shared / "expected/plan_verdicts.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [(row, (shared / "assetopsbench/plan" / row["file"]).read_text("utf-8")) for row in rows]


def test_the_validator_agrees_with_the_papers(verdicts):
    assert len(verdicts) == 665
    for row, text in verdicts:
        report = validate(text)
        assert report.ok == (row["valid"] == "true"), row["file"]
        assert {problem.code for problem in report.problems} == set(row["codes"].split())


def test_nearly_all_are_mended_with_no_invented_task(verdicts):
    mended = 0
    for row, text in verdicts:
        try:
            plan = mend(text)
        except InvalidPlan:
            assert row["valid"] == "false", row["file"]
            continue
        mended += 1
        assert all(step.task in text for step in plan.steps), row["file"]
        assert validate(render(plan)).ok
        assert mend(render(plan)).steps == plan.steps
        # The strict rules can pass a draft in a model's reasoning, and overlook its answer.
        codes = {change.code for change in plan.changes}
        assert row["valid"] == "false" or not codes or "WRITTEN_AGAIN" in codes, row["file"]
    assert mended >= 0.97 * len(verdicts)


@pytest.mark.parametrize("labels", ["assetopsbench", "paper_critic"])
def test_logged_plans_have_the_labelled_length(shared, labels):
    rows = map(json.loads, (shared / f"labels/{labels}.jsonl").read_text().splitlines())
    for row in rows:
        if row["run"].endswith(".txt"):
            text = (shared / "assetopsbench/plan" / row["run"]).read_text("utf-8")
            assert len(read_steps(text)) == row["steps"], row["run"]


def test_each_fork_reply_gives_a_plan_or_a_cause(shared):
    agents = ["IoTAgent", "TSFMAgent", "FMSRAgent", "Utilities"]
    mended = 0
    for line in (shared / "planner-replies/replies.jsonl").read_text("utf-8").splitlines():
        try:
            plan = mend(json.loads(line)["reply"], agents)
        except InvalidPlan as error:
            assert error.problems[0].message
        else:
            mended += 1
            assert plan.dialect == "fork"
            for step in plan.steps:
                named = re.findall(r"step_(\d+)", json.dumps(step.args))
                assert set(map(int, named)) <= set(step.depends_on)
            assert mend(render(plan), agents).steps == plan.steps
    assert mended >= 157  # of 210; most of the others were cut off
