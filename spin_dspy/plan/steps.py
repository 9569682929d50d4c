"""The plan type."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

Dialect = Literal["spin", "server", "fork", "json"]


class Step(BaseModel):
    """One task for one agent. `tool` and `args` are set where the planner chose them."""

    model_config = ConfigDict(frozen=True)

    number: int
    task: str
    agent: str
    depends_on: list[int] = []
    expected_output: str = ""
    tool: str | None = None
    args: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Change:
    """Something that `mend` did. `line` is where in the source, counted from 1."""

    code: str
    message: str
    line: int | None = None


class Plan(BaseModel):
    """Steps numbered from 1, each depending only on earlier ones."""

    model_config = ConfigDict(frozen=True)

    steps: list[Step]
    dialect: Dialect = "spin"
    changes: list[Change] = []
