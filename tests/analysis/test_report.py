import csv
import json
from pathlib import Path

import pytest

from spin_dspy import InputError, ModelError
from spin_dspy.analysis.arms import arms_of
from spin_dspy.analysis.failure_labelling import label_failure_modes
from spin_dspy.analysis.failure_modes import ModeLabels
from spin_dspy.cli.main import main
from spin_dspy.data.logs import read_logs
from support.logs import saved_run
from support.models import scripted

PAPER_COLUMNS = {
    "Acc": "accomplished",
    "PartialPlus": "at_least_partly",
    "Not": "not_accomplished",
    "Error": "error",
    "Unknown": "ungraded",
    "AvgTasksPerRun": "steps_per_run",
    "AvgToolCallsPerTask": "tool_calls_per_step",
    "AvgApiCallsPerTask": "api_calls_per_step",
    "AvgTokSentPerTask": "tokens_sent_per_step",
    "AvgTokRecvPerTask": "tokens_received_per_step",
    "AvgToolCallsPerRun": "tool_calls",
    "AvgApiCallsPerRun": "api_calls",
    "AvgTokSentPerRun": "tokens_sent",
    "AvgTokRecvPerRun": "tokens_received",
    "AvgElapsedSPerRun": "seconds",
}


def rows_of(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


def report(capsys, *arguments):
    assert main(["report", "--json", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def logs():
    """The whole arm fetches twice and always answers. The cut one misses its first query."""
    arms = {"whole": (range(4), ["Fetch", "Fetch", "Plot"]), "=cut$_$": (range(3), ["Fetch"])}
    lines = [
        json.dumps(
            {
                "query": f"Plot kiln {kiln}",
                "source": source,
                "steps": [{"task": task, "agent": "Desk", "output": "Done"} for task in tasks],
                "covered_at": len(tasks) if kiln or source == "whole" else None,
                "answered_at": len(tasks) if kiln or source == "whole" else None,
            }
        )
        for source, (kilns, tasks) in arms.items()
        for kiln in kilns
    ]
    Path("runs.jsonl").write_text("\n".join(lines))
    return "runs.jsonl"


def test_the_papers_tables_to_the_printed_digits(shared, capsys):
    arms = {Path(arm["source"]).name: arm for arm in report(capsys, str(shared / "assetopsbench"))}
    assert len(arms) == 4
    for row in rows_of(shared / "expected/arms.csv"):
        arm = arms[f"{row['Method']}Model_16"]
        assert (arm["runs"], arm["steps"]) == (int(row["Runs"]), int(row["Tasks"]))
        for column, key in PAPER_COLUMNS.items():
            digits = len(row[column].split()[0].partition(".")[2])
            assert f"{arm[key]:.{digits}f} ({arm['deviations'][key]:.3f})" == row[column]
    for row in rows_of(shared / "expected/arms_vs_base.csv"):
        found = arms[f"{row.pop('Method')}Model_16"]["against_baseline"]
        keys = ("scenarios", "empty_runs", "baseline_longer", "arm_longer", "ties")
        assert [found[key] for key in keys] == list(map(int, row.values()))


def test_arms_are_compared_on_matched_scenarios(logs, capsys):
    whole, cut = report(capsys, logs, "--baseline", "WHOLE")
    assert (whole["runs"], whole["with_repeats"], whole["accomplished"]) == (4, 1, None)
    answered = cut["against_baseline"]["paired"]["answered"]
    assert (answered["scenarios"], answered["difference"]) == (3, pytest.approx(-1 / 3))
    assert answered["low"] < answered["difference"] < answered["high"] == 0


def trace_of(run_id, tokens):
    """As AssetOpsBench writes it to `OTEL_TRACES_FILE`."""
    attributes = [
        {"key": "agent.run_id", "value": {"stringValue": run_id}},
        {"key": "gen_ai.usage.input_tokens", "value": {"intValue": str(tokens)}},
    ]
    span = {"traceId": f"{run_id}{tokens}", "spanId": "1", "startTimeUnixNano": "1"}
    return {"resourceSpans": [{"scopeSpans": [{"spans": [span | {"attributes": attributes}]}]}]}


def test_graded_arms_are_paired_on_tasks_tool_calls_tokens_and_passes(capsys):
    """Both arms use the same ids. The second makes one call fewer, and fails on one kiln."""
    for arm, responses, tokens in (("off", ("81 C", "Hot"), 500), ("on", ("81 C",), 400)):
        Path(arm, "reports").mkdir(parents=True)
        for kiln in "ABCD":
            run = saved_run(f"Is kiln {kiln} hot?", responses, run_id=kiln)
            grade = {"run_id": kiln, "score": {"passed": (arm, kiln) != ("on", "D")}}
            Path(arm, f"{kiln}.json").write_text(json.dumps(run))
            Path(arm, f"reports/{kiln}.json").write_text(json.dumps(grade))
        traces = (json.dumps(trace_of(kiln, tokens)) for kiln in "ABCD")
        Path(arm, "traces.jsonl").write_text("\n".join(traces))
    off, on = report(capsys, "off", "on", "--strict")
    assert (off["runs"], off["passed"], on["passed"]) == (4, 1, 0.75)
    paired = on["against_baseline"]["paired"]
    differences = {name: pair["difference"] for name, pair in paired.items()}
    assert differences == {"steps": -1, "tool_calls": -1, "tokens": -100, "passed": -0.25}
    assert paired["passed"]["low"] < -0.25 < paired["passed"]["high"]
    assert main(["report", "off", "on"]) == 0
    assert "-25.0% (" in capsys.readouterr().out


def test_labels_with_no_answered_at_do_not_count_as_unanswered(logs, capsys):
    rows = [json.loads(line) for line in Path(logs).read_text().splitlines()]
    for row in rows:
        del row["answered_at"]
    Path(logs).write_text(json.dumps(rows))
    Path("labels.csv").write_text("run,covered_at\nruns.jsonl#1,3\nruns.jsonl#5,1\n")
    _, other = report(capsys, logs, "--outcomes", "labels.csv")
    assert list(other["against_baseline"]["paired"]) == ["steps", "covered"]


@pytest.mark.slow
def test_labels_resume_and_then_rebuild_everything_with_no_model(logs, capsys):
    arms, path, calls = arms_of(read_logs(logs).runs), Path("modes.jsonl"), []

    def judge(inputs, _):
        return {
            "rationale": "Seen.",
            "modes": ["1.3"] if "2." in inputs["tasks"] else ["3.1", "3.2"],
        }

    def fails_at_the_third(inputs, names):
        calls.append(inputs)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return judge(inputs, names)

    with pytest.raises(KeyboardInterrupt):
        label_failure_modes(arms, ModeLabels(path), scripted(fails_at_the_third))
    label_failure_modes(arms, ModeLabels(path), scripted(fails_at_the_third))
    assert len(calls) == 6 + 1

    options = [logs, "--baseline", "whole", "--failure-modes", str(path)]
    whole, cut = (arm["failure_modes"] for arm in report(capsys, *options, "--out", "out"))
    assert (whole["scenarios"], whole["shares"]["1.3"], cut["modes_per_run"]) == (3, 1, 2)
    assert len(list(Path("out").glob("*.png"))) == 3
    assert rows_of("out/arms.csv")[1]["source"] == "'=cut$_$"
    assert main(["report", *options]) == 0
    assert "labelled by scripted/model" in capsys.readouterr().out


def test_a_judge_that_makes_no_sense_labels_nothing(logs):
    lm = scripted(lambda *_: {"rationale": "", "modes": ["9.9"]})
    with pytest.raises(ModelError):
        label_failure_modes(arms_of(read_logs(logs).runs), ModeLabels(Path("modes.jsonl")), lm)
    assert not Path("modes.jsonl").exists()


@pytest.mark.parametrize(("line", "cause"), [('{"version": 2}', "newer"), ("run,modes", "line 1")])
def test_a_foreign_labels_file_is_refused(line, cause):
    Path("modes.jsonl").write_text(line)
    with pytest.raises(InputError, match=cause):
        ModeLabels(Path("modes.jsonl"))


@pytest.mark.parametrize("option", ["--baseline=absent", "--failure-modes=absent", "--lm=embedded"])
def test_bad_options(logs, option):
    assert main(["report", logs, option]) == 2
