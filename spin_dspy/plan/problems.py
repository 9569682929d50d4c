"""What can be wrong with a plan."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from spin_dspy.errors import SpinError

MAX_CHARACTERS = 10_000_000
PROBLEMS_IN_MESSAGE = 5
QUOTED_CHARACTERS = 100


@dataclass(frozen=True, slots=True)
class Problem:
    """A fault, with its cause in words. `line` counts from 1, where one line is at fault."""

    code: str
    message: str
    line: int | None = None

    def __str__(self) -> str:
        place = f"line {self.line}: " if self.line else ""
        return f"{place}{self.code}: {self.message}"


@dataclass(frozen=True, slots=True)
class Validation:
    """The validator's verdict."""

    problems: list[Problem] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems


class InvalidPlan(SpinError):
    """No valid plan could be made. `problems` says why."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        shown = "; ".join(map(str, self.problems[:PROBLEMS_IN_MESSAGE]))
        hidden = len(self.problems) - PROBLEMS_IN_MESSAGE
        return f"invalid plan: {shown}" + (f"; and {hidden} more" if hidden > 0 else "")


def size_problems(text: str) -> list[Problem]:
    if len(text) <= MAX_CHARACTERS:
        return []
    message = f"the plan has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}"
    return [Problem("PLAN_TOO_LARGE", message)]


def quoted(text: str) -> str:
    """Quote a piece of a plan in a message, shortened if it is long."""
    return repr(text if len(text) <= QUOTED_CHARACTERS else text[:QUOTED_CHARACTERS] + "...")
