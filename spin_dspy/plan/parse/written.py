"""A plan as its author wrote it, faults and all. The text and JSON readers both yield these."""

from dataclasses import dataclass, field
from typing import Any, Literal

from spin_dspy.plan.parse.values import read_arguments, read_tool
from spin_dspy.plan.problems import Problem
from spin_dspy.plan.steps import Change, Dialect, JsonLayout

FieldName = Literal["task", "agent", "tool", "args", "depends_on", "expected_output"]


@dataclass(slots=True)
class Field:
    text: str
    line: int | None


@dataclass(slots=True)
class WrittenStep:
    """`label` is the number that the task was given. A field may have been written twice."""

    label: int | None
    task: Field
    fields: dict[FieldName, list[Field]] = field(default_factory=dict)
    prose_before: list[str] = field(default_factory=list)
    says_server: bool = False

    def text(self, name: FieldName) -> str:
        return self.fields[name][0].text if name in self.fields else ""

    def texts(self, name: FieldName) -> list[str]:
        return [field.text for field in self.fields.get(name, ())]

    def tool(self) -> str | None:
        return read_tool(self.text("tool")) if "tool" in self.fields else None

    def args(self) -> dict[str, Any] | None:
        return read_arguments(self.text("args")) if "args" in self.fields else None

    def line(self, name: FieldName) -> int | None:
        return self.fields[name][0].line if name in self.fields else self.task.line


@dataclass(slots=True)
class Copy:
    """One copy of the plan. A reply may hold several."""

    steps: list[WrittenStep] = field(default_factory=list)
    dialect: Dialect = "spin"
    layout: JsonLayout = field(default_factory=JsonLayout)
    cut_off: Problem | None = None
    stray: Problem | None = None  # fields that belong to no task that could be read


@dataclass(slots=True)
class Findings:
    """What mending has changed so far, and what it could not."""

    changes: list[Change] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def change(self, code: str, message: str, line: int | None) -> None:
        self.changes.append(Change(code, message, line))

    def problem(self, code: str, message: str, line: int | None) -> None:
        self.problems.append(Problem(code, message, line))
