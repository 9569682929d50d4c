"""Files about runs: scenarios with their expected behaviour, and judges' grades."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from spin_dspy.data.readers.found import (
    FoundGrade,
    FoundScenario,
    Id,
    Record,
    Text,
    id_text,
    output_text,
)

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


def read_scenario(record: Record) -> FoundScenario:
    scenario = msgspec.convert(record, _Scenario)
    return FoundScenario(
        scenario.text, scenario.characteristic_form or output_text(scenario.expected_answer)
    )


def read_report(record: Record) -> FoundGrade:
    report = msgspec.convert(record, _Report, strict=False)
    score = report.score
    crashed = not score.passed and (
        _JUDGE_FAILED.match(score.rationale or "") or (score.details or {}).get("error")
    )
    passed = None if crashed else score.passed
    return FoundGrade(passed, id_text(report.run_id), id_text(report.scenario_id))


def read_judge_log(record: Record) -> FoundGrade:
    log = msgspec.convert(record, _JudgeLog, strict=False)
    return FoundGrade(log.passed if log.parsed_dims else None, file=log.trajectory_file)
