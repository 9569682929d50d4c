"""Files about runs: scenarios with their expected behaviour, and judges' grades."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from spin_dspy.data.readers.collect import Reader
from spin_dspy.data.readers.found import (
    FoundGrade,
    FoundScenario,
    Id,
    Origin,
    Record,
    Text,
    has,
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


def _is_scenario(record: Record) -> bool:
    return has(record, "text") and ("characteristic_form" in record or "id" in record)


def _read_scenario(record: Record, _: Origin) -> list[FoundScenario]:
    scenario = msgspec.convert(record, _Scenario)
    expected = scenario.characteristic_form or output_text(scenario.expected_answer)
    return [FoundScenario(scenario.text, expected)]


def _read_report(record: Record, _: Origin) -> list[FoundGrade]:
    report = msgspec.convert(record, _Report, strict=False)
    score = report.score
    crashed = not score.passed and (
        _JUDGE_FAILED.match(score.rationale or "") or (score.details or {}).get("error")
    )
    passed = None if crashed else score.passed
    return [FoundGrade(passed, id_text(report.run_id), id_text(report.scenario_id))]


def _read_judge_log(record: Record, _: Origin) -> list[FoundGrade]:
    log = msgspec.convert(record, _JudgeLog, strict=False)
    return [FoundGrade(log.passed if log.parsed_dims else None, file=log.trajectory_file)]


SCENARIOS = Reader(_is_scenario, _read_scenario)
REPORTS = Reader(lambda record: isinstance(record.get("score"), dict), _read_report)
JUDGE_LOGS = Reader(lambda record: has(record, "trajectory_file"), _read_judge_log)
