"""Reading a plan in any dialect, and writing it back in the same one."""

import json
import re

from spin_dspy.plan.dependencies import read_dependencies
from spin_dspy.plan.json_form import read_json, write_json
from spin_dspy.plan.problems import InvalidPlan, Problem
from spin_dspy.plan.scan import continues, scan
from spin_dspy.plan.steps import Dialect, Plan, Step
from spin_dspy.plan.tools import read_arguments, read_tool
from spin_dspy.plan.written import FieldName, Version

_HEADER = re.compile(
    r"\s{0,99}Question:(.*?)^Plan:[ \t]*\n?", re.DOTALL | re.MULTILINE | re.IGNORECASE
)
_END_OF_REASONING = re.compile(r"</think>|assistantfinal|<\|channel\|>final<\|message\|>")
_STARTS_AS_JSON = re.compile(r"\s*(?:\{\s*\"|\[\s*\{)")


def plain_lines(text: str) -> str:
    """The text without a byte order mark, and with one kind of line break."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def split_header(text: str) -> tuple[str, str]:
    """A saved plan file's `Question:` and `Plan:` lines, and the reply after them."""
    text = plain_lines(text)
    match = _HEADER.match(text)
    return (match[0], text[match.end() :]) if match else ("", text)


def read_question(text: str) -> str | None:
    """The question that a saved plan file begins with."""
    match = _HEADER.match(plain_lines(text))
    return match[1].strip() if match else None


def is_json(reply: str) -> bool:
    return bool(_STARTS_AS_JSON.match(reply))


def read_versions(text: str) -> tuple[list[Version], list[Version]]:
    """The drafts in a model's reasoning, and the copies of the plan in its answer."""
    header, reply = split_header(text)
    reasoning_end = 0 if is_json(reply) else _reasoning_end(reply)
    reasoning, answer = reply[:reasoning_end], reply[reasoning_end:]
    # Blank lines stand in for what comes before, so that line numbers stay the file's.
    drafts = scan(("\n" * header.count("\n") + reasoning).split("\n"))
    answer = "\n" * (header + reasoning).count("\n") + answer
    if is_json(answer) and (versions := read_json(answer)):
        return drafts, versions
    versions = scan(answer.split("\n")) or read_json(answer)
    if not reasoning and reply.lstrip().startswith("<think>"):
        message = "the reply was cut off: it ends inside its reasoning; write the whole plan"
        for version in versions:
            version.cut_off = Problem("PLAN_CUT_OFF", message, answer.rstrip().count("\n") + 1)
    return drafts, versions


def _reasoning_end(reply: str) -> int:
    """Where a reasoning model's answer starts. A step that only quotes the marker is not that."""
    if not (marker := _END_OF_REASONING.search(reply)):
        return 0
    in_a_field = reply.startswith("#", reply.rfind("\n", 0, marker.start()) + 1)
    plan_follows = re.compile("#Task<?1>?[:*]").search(reply, marker.end())
    return marker.end() if plan_follows or not in_a_field else 0


def dialect_of(text: str) -> Dialect:
    """The dialect that a plan is written in, however faulty it is."""
    try:
        _, versions = read_versions(text)
    except InvalidPlan:
        return "json"
    return versions[0].dialect if versions else "spin"


def read_steps(text: str) -> list[Step]:
    """Every task of a logged plan, numbered by position. Repeats and unknown agents are kept."""
    try:
        _, versions = read_versions(text)
    except InvalidPlan:
        return []
    written = [step for version in versions for step in version.steps if step.task.text]
    return [
        Step(
            number=number,
            task=step.task.text,
            agent=step.text("agent"),
            depends_on=[
                n for n in read_dependencies(step.text("depends_on")) or () if 0 < n < number
            ],
            expected_output=step.text("expected_output"),
            tool=read_tool(step),
            args=read_arguments(step.text("args")) if "args" in step.fields else None,
        )
        for number, step in enumerate(written, 1)
    ]


def render(plan: Plan) -> str:
    """The plan in its dialect. Steps keep their numbers."""
    if plan.dialect == "json":
        return write_json(plan)
    return "\n".join(_render_step(step, plan.dialect) for step in plan.steps)


def _render_step(step: Step, dialect: Dialect) -> str:
    fields = {
        "Task": _as_field("task", step.task),
        "Server" if dialect == "server" else "Agent": _as_field("agent", step.agent),
        "Tool": step.tool and _as_field("tool", step.tool),
        "Args": None if step.args is None else json.dumps(step.args, ensure_ascii=False),
        "Dependency": ", ".join(f"#S{number}" for number in step.depends_on) or "None",
        "ExpectedOutput": _as_field("expected_output", step.expected_output or step.task),
    }
    return "".join(
        f"#{name}{step.number}: {text}\n" for name, text in fields.items() if text is not None
    )


def _as_field(name: FieldName, text: str) -> str:
    """Keep a line break only where it reads back as one, so that no text can add a field."""
    first, *rest = plain_lines(text).strip().split("\n")
    return first + "".join(("\n" if continues(name, line) else " ") + line for line in rest)
