import json
import shutil
from pathlib import Path

import pytest

from spin_dspy.data.bundled_labels import BUNDLED, bundle
from spin_dspy.data.logs import read_logs
from support.logs import write


@pytest.fixture(scope="module")
def artifact(shared):
    return read_logs(shared / "assetopsbench").runs


def labels(shared, name):
    return list(map(json.loads, (shared / "labels" / name).read_text().splitlines()))


def test_the_bundled_labels_are_exactly_the_artifacts(shared, artifact):
    read = {
        run.name: (len(run.steps), run.covered_at, run.answered_at) for run in artifact if run.label
    }
    assert len(read) == 689
    assert sum(name.startswith("[BASE]") for name in read) == 380
    assert read == {
        row["run"]: (row["steps"], row["covered_at"], row.get("answered_at"))
        for row in labels(shared, "assetopsbench.jsonl")
    }
    assert bundle(shared / "labels/assetopsbench.jsonl", artifact) == BUNDLED.read_text()


def test_scenarios_match_the_artifacts_ids_one_to_one(shared, artifact):
    scenario = {run.name: run.scenario for run in artifact}
    pairs = {(r["scenario"], scenario[r["run"]]) for r in labels(shared, "assetopsbench.jsonl")}
    assert len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs}) == 105


def test_a_rerun_under_the_same_name_gets_only_the_labels_that_still_hold(shared, artifact):
    name = next(run.name for run in artifact if run.answered_at)
    path = Path("trajectory", name)
    path.parent.mkdir(parents=True)
    shutil.copy(shared / "assetopsbench" / path, path)
    assert read_logs(path).runs[0].answered_at
    log = json.loads(path.read_text())
    log["trajectory"][0]["response"] = "another output"
    (run,) = read_logs(write(path, log)).runs
    assert run.covered_at and run.answered_at is None and not run.answer_judged
    log["trajectory"][0]["task_description"] = "Another task"
    assert read_logs(write(path, log)).runs[0].label is None


def test_the_paper_critics_plans_take_their_labels(shared):
    logs = read_logs(shared / "assetopsbench/plan", shared / "labels/paper_critic.jsonl")
    judged = [run for run in logs.runs if run.source == "plan/[SPIN]Model_16"]
    assert (len(judged), logs.warnings) == (112, [])
    assert all(run.label and run.already_cut for run in judged)


def test_all_of_smartgrid_reads(shared):
    logs = read_logs(shared / "smartgrid", shared / "labels/smartgrid.jsonl", strict=True)
    planned = [run for run in logs.runs if run.source == "plan_execute"]
    assert (len(logs.runs), len(planned), len(logs.empty), logs.warnings) == (46, 41, 1, [])
    assert all(run.label and run.passed is not None and run.expected for run in planned)
    steps = [step for run in logs.runs for step in run.steps]
    hidden = [s for s in steps if (s.output or "").startswith(("Error executing", '{\n  "error"'))]
    assert len(hidden) > 30
    assert hidden == [step for step in steps if step.state == "failed"]
