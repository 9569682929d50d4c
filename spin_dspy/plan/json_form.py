"""Plans as JSON: a list of steps, bare or under a key."""

import json
import re
from typing import Any

from spin_dspy.plan.dependencies import read_dependencies
from spin_dspy.plan.problems import InvalidPlan, Problem
from spin_dspy.plan.steps import JsonLayout, Plan
from spin_dspy.plan.written import Field, FieldName, Version, WrittenStep

# Each field's names, without case, spaces or underscores.
_SPELLINGS = {
    "number": ("number", "stepnumber", "tasknumber", "step", "id", "stepid", "taskid"),
    "task": ("task", "taskdescription", "description"),
    "agent": ("agent", "agentname", "server"),
    "tool": ("tool", "toolname"),
    "args": ("args", "toolargs", "arguments", "parameters", "params", "toolinput"),
    "depends_on": (
        "dependson",
        "dependencies",
        "dependency",
        "deps",
        "depends",
        "requires",
        "prerequisites",
        "after",
    ),
    "expected_output": ("expectedoutput",),
}
_STEP_LISTS = ("steps", "plan", "tasks")
_OPENING = re.compile(r"(?:^|:|```(?:json)?)[ \t]{0,99}(\{\s{0,99}\"|\[\s{0,99}\{)", re.MULTILINE)
_UNFINISHED_TOKEN = re.compile(r"[\w.+\\-]{0,20}\s*(?:```\s*)?")


def read_json(text: str) -> list[Version]:
    """Each JSON plan in a text. Raises `InvalidPlan` if the first one cannot be parsed."""
    versions: list[Version] = []
    position, line = 0, 1
    while opening := _OPENING.search(text, position):
        start = opening.start(1)
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(text, start)
            line += text.count("\n", position, start)
            version = _version(value, text[start:end], line)
        except (ValueError, RecursionError) as error:
            if versions:
                break
            raise InvalidPlan([_syntax_problem(error, text)]) from error
        if version:
            version.introduction = text[position:start].split("\n")
            versions.append(version)
        line += text.count("\n", start, end)
        position = end
    return versions


def _syntax_problem(error: Exception, text: str) -> Problem:
    if not isinstance(error, json.JSONDecodeError):
        return Problem("JSON_INVALID", "the JSON is nested too deeply or has too long a number")
    if error.msg.startswith("Unterminated") or _UNFINISHED_TOKEN.fullmatch(text, error.pos):
        message = "the reply was cut off: its JSON is not closed; write the whole plan"
        return Problem("PLAN_CUT_OFF", message, error.lineno)
    return Problem("JSON_INVALID", f"{error.msg} (column {error.colno})", error.lineno)


def _version(value: Any, source: str, first_line: int) -> Version | None:
    steps_key = None
    if isinstance(value, dict):
        lists = (key for key in value if isinstance(value[key], list))
        steps_key = next((key for key in lists if key.lower() in _STEP_LISTS), None)
        value = value.get(steps_key)
    if not value or not any(isinstance(row, dict) and "task" in _keys(row) for row in value):
        return None
    rows = [row if isinstance(row, dict) else {} for row in value]
    keys = [_keys(row) for row in rows]
    layout = JsonLayout(steps_key=steps_key, keys={k: v for row in keys for k, v in row.items()})
    rows = [
        {name: row[key] for name, key in found.items()}
        for row, found in zip(rows, keys, strict=True)
    ]
    lines = _lines_of(layout.keys["task"], source, first_line)
    ids = [row.get("number") for row in rows]
    named = {
        id_: n for n, id_ in enumerate(ids, 1) if isinstance(id_, str) and _integer(id_) is None
    }
    steps = [
        _step(row, position, named, lines[position - 1] if len(lines) == len(rows) else None)
        for position, row in enumerate(rows, 1)
    ]
    return Version(steps, dialect="json", layout=layout)


def _keys(row: dict[str, Any]) -> dict[str, str]:
    plain = {re.sub("[ _-]", "", key.lower()): key for key in row}
    return {
        name: plain[spelling]
        for name, spellings in _SPELLINGS.items()
        for spelling in reversed(spellings)
        if spelling in plain
    }


def _lines_of(key: str, source: str, line: int) -> list[int]:
    """The line of each use of a key, which the JSON parser does not tell."""
    lines = []
    for piece in re.split(rf'"{re.escape(key)}" ?:', source)[:-1]:
        line += piece.count("\n")
        lines.append(line)
    return lines


def _integer(value: Any) -> int | None:
    return int(value) if re.fullmatch("[0-9]{1,9}", str(value)) else None


def _step(
    row: dict[str, Any], position: int, named: dict[str, int], line: int | None
) -> WrittenStep:
    label = _integer(row.get("number"))
    task = row.get("task")
    step = WrittenStep(
        position if label is None else label,
        Field(task.strip() if isinstance(task, str) else "", line),
    )
    names: tuple[FieldName, ...] = ("agent", "tool", "args", "expected_output")
    for name in names:
        if (value := row.get(name)) is not None:
            step.fields[name] = [
                Field(value if isinstance(value, str) else json.dumps(value), line)
            ]
    needs = row.get("depends_on")
    references = []
    for need in needs if isinstance(needs, list) else [] if needs in (None, "") else [needs]:
        number = named.get(str(need), _integer(need))
        references.append(str(need) if number is None else f"#S{number}")
    # An entry that names no step stands alone, or the sound ones would hide it.
    unknown = [text for text in references if text and read_dependencies(text) is None]
    step.fields["depends_on"] = [Field(", ".join(unknown or references) or "None", line)]
    return step


def write_json(plan: Plan) -> str:
    layout = plan.json_layout
    in_order = all(step.number == position for position, step in enumerate(plan.steps, 1))
    left_out = {"number"} if in_order and layout.keys and "number" not in layout.keys else None
    rows = [
        {
            layout.keys.get(name, name): value
            for name, value in step.model_dump(include=set(_SPELLINGS), exclude=left_out).items()
            if value is not None
        }
        for step in plan.steps
    ]
    return (
        json.dumps(
            {layout.steps_key: rows} if layout.steps_key else rows, indent=2, ensure_ascii=False
        )
        + "\n"
    )
