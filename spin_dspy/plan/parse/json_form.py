"""Plans as JSON: a list of steps, bare or under a key."""

import json
import re
from typing import Any

from spin_dspy.plan.parse.values import read_dependencies
from spin_dspy.plan.parse.written import Copy, Field, FieldName, WrittenStep
from spin_dspy.plan.problems import InvalidPlan, Problem
from spin_dspy.plan.steps import JsonLayout, Plan

# Each field's names, without case, spaces or underscores.
_SPELLINGS = {
    "number": "number stepnumber tasknumber step id stepid taskid",
    "task": "task taskdescription description",
    "agent": "agent agentname server",
    "tool": "tool toolname",
    "args": "args toolargs arguments parameters params toolinput",
    "depends_on": "dependson dependencies dependency deps depends requires prerequisites after",
    "expected_output": "expectedoutput",
}
_STEP_LISTS = ("steps", "plan", "tasks")
_OPENING = re.compile(r"(?:^|:|```(?:json)?)[ \t]{0,99}(\{\s{0,99}\"|\[\s{0,99}\{)", re.MULTILINE)
_UNFINISHED_TOKEN = re.compile(r"[\w.+\\-]{0,20}\s*(?:```\s*)?")


def read_json(text: str) -> list[Copy]:
    """Each JSON plan in a text. Raises `InvalidPlan` if the first one cannot be parsed."""
    copies: list[Copy] = []
    position, line = 0, 1
    while opening := _OPENING.search(text, position):
        start = opening.start(1)
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(text, start)
            line += text.count("\n", position, start)
            copy = _copy(value, text[start:end], line)
        except (ValueError, RecursionError) as error:
            if copies:
                break
            raise InvalidPlan([_syntax_problem(error, text)]) from error
        if copy:
            copy.steps[0].prose_before = text[position:start].split("\n")
            copies.append(copy)
        line += text.count("\n", start, end)
        position = end
    return copies


def _syntax_problem(error: Exception, text: str) -> Problem:
    if not isinstance(error, json.JSONDecodeError):
        return Problem("JSON_INVALID", "the JSON is nested too deeply or has too long a number")
    if error.msg.startswith("Unterminated") or _UNFINISHED_TOKEN.fullmatch(text, error.pos):
        message = "the reply was cut off: its JSON is not closed; write the whole plan"
        return Problem("PLAN_CUT_OFF", message, error.lineno)
    return Problem("JSON_INVALID", f"{error.msg} (column {error.colno})", error.lineno)


def _copy(value: Any, source: str, first_line: int) -> Copy | None:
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
    return Copy(steps, dialect="json", layout=layout)


def _keys(row: dict[str, Any]) -> dict[str, str]:
    plain = {re.sub("[ _-]", "", key.lower()): key for key in row}
    return {
        name: plain[spelling]
        for name, spellings in _SPELLINGS.items()
        for spelling in reversed(spellings.split())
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
    label, task = _integer(row.get("number")), row.get("task")
    task = task.strip() if isinstance(task, str) else ""
    step = WrittenStep(position if label is None else label, Field(task, line))
    names: tuple[FieldName, ...] = ("agent", "tool", "args", "expected_output")
    for name in names:
        if (value := row.get(name)) is not None:
            text = value if isinstance(value, str) else json.dumps(value)
            step.fields[name] = [Field(text, line)]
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
    value = {layout.steps_key: rows} if layout.steps_key else rows
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"
