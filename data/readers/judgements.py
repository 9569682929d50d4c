"""Files about runs: scenarios with their expected behaviour, and judges' grades."""

import re
from collections import defaultdict
from pathlib import PurePath
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from spin_dspy.data.log_summary import Logs
from spin_dspy.data.readers.names import RunIndex
from spin_dspy.data.readers.records import (
    Id,
    Location,
    LoggedRun,
    Record,
    Text,
    has,
    id_text,
    output_text,
)
from spin_dspy.data.splits import question_key

# A scorer that crashed also writes `passed: false`, and says so at the start of its rationale.
_JUDGE_FAILED = re.compile(
    r"\W*(llm[ _])?(judge|scorer|grader)\b[\w ]{0,30}"
    r"(error|exception|crash|fail|raised|unparse?able|timed out)"
    r"|scenario has neither",  # no expected answer, so nothing was judged
    re.IGNORECASE,
)


class _Scenario(Struct):
    text: Text
    characteristic_form: str | None = None
    expected_answer: Any = None
    expected_tools: Any = None


class _Score(Struct):
    passed: bool | None = None
    rationale: str | None = None
    details: Record | None = None


class _Report(Struct):
    score: _Score
    run_id: Id = None
    scenario_id: Id = None


class _JudgeLog(Struct):
    trajectory_file: str
    passed: bool | None = msgspec.field(default=None, name="pass")
    parsed_dims: Any = True  # empty where the judge's reply could not be read


class _Grade(NamedTuple):
    """A judge's verdict on a whole run. `passed` is `None` where the judge itself failed."""

    passed: bool | None
    run_id: str | None = None
    scenario_id: str | None = None
    file: str | None = None


def is_judgement(record: Record) -> bool:
    is_scenario = has(record, "text") and ("characteristic_form" in record or "id" in record)
    return is_scenario or isinstance(record.get("score"), dict) or has(record, "trajectory_file")


def tool_names(expected: object) -> tuple[str, ...]:
    """A scenario's `expected_tools`: a list of names, or one text of them."""
    names = expected if isinstance(expected, list) else [expected]
    return tuple(re.findall(r"[\w.-]+", " ".join(n for n in names if isinstance(n, str))))


class Judgements:
    """Gathers such records, and then gives each run its expected behaviour and its grade."""

    def __init__(self) -> None:
        self.count = 0
        self._expected: dict[str, str] = {}
        self._tools: dict[str, tuple[str, ...]] = {}
        # By folder, which often holds each grade twice: alone, and in a summary of them all.
        self._grades: dict[tuple[str, _Grade], Location] = {}

    def add(self, record: Record, origin: Location) -> None:
        if isinstance(record.get("score"), dict):
            self._grades.setdefault((origin.folder, _report(record)), origin)
        elif has(record, "trajectory_file"):
            log = msgspec.convert(record, _JudgeLog, strict=False)
            grade = _Grade(log.passed if log.parsed_dims else None, file=log.trajectory_file)
            self._grades.setdefault((origin.folder, grade), origin)
        else:
            scenario = msgspec.convert(record, _Scenario)
            if expected := scenario.characteristic_form or output_text(scenario.expected_answer):
                self._expected[question_key(scenario.text)] = expected
            if tools := tool_names(scenario.expected_tools):
                self._tools[question_key(scenario.text)] = tools
        self.count += 1

    def join(self, runs: list[LoggedRun], index: RunIndex, logs: Logs) -> None:
        if self._expected or self._tools:
            for run in (logged.run for logged in runs):
                question = question_key(run.query)
                run.expected = run.expected or self._expected.get(question)
                run.expected_tools = run.expected_tools or self._tools.get(question, ())
        verdicts = defaultdict(set)
        for (_, grade), origin in self._grades.items():
            matches = _nearest(_graded_by(grade, index), origin.path)
            about = grade.file or grade.run_id or grade.scenario_id
            if len(matches) != 1:
                count = f"{len(matches)} runs" if matches else "no run"
                logs.skip(origin.shown, f"the grade of {about} matches {count}")
            elif grade.passed is None:
                logs.warnings.append(
                    f"{origin.shown}: the judge itself failed on {about}, so it is no grade"
                )
            else:
                verdicts[matches[0]].add(grade.passed)
        for logged, passed in verdicts.items():
            if len(passed) == 1:
                logged.run.passed = passed.pop()
            else:
                logs.warnings.append(f"{logged.run.name}: its grades disagree, so none is used")


def _report(record: Record) -> _Grade:
    report = msgspec.convert(record, _Report, strict=False)
    score = report.score
    crashed = not score.passed and (
        _JUDGE_FAILED.match(score.rationale or "") or (score.details or {}).get("error")
    )
    passed = None if crashed else score.passed
    return _Grade(passed, id_text(report.run_id), id_text(report.scenario_id))


def _graded_by(grade: _Grade, index: RunIndex) -> list[LoggedRun]:
    if grade.file:
        return index.by_file_name(grade.file)
    return index.by_ids(grade.run_id, grade.scenario_id)


def _nearest(matches: list[LoggedRun], path: str) -> list[LoggedRun]:
    """Where two experiments reuse names, a grade belongs to the run in the closest folder."""
    if len(matches) < 2:
        return matches
    folders = set(PurePath(path).parents)
    shared = {run: len(folders & set(PurePath(run.origin.path).parents)) for run in matches}
    closest = max(shared.values())
    return [run for run in matches if shared[run] == closest]
