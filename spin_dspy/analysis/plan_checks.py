"""What `check` finds in one plan, and the paper's table of validity over many."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from spin_dspy.plan.agents import Agents
from spin_dspy.plan.mend import mend
from spin_dspy.plan.problems import InvalidPlan, Problem
from spin_dspy.plan.steps import Plan
from spin_dspy.plan.validate import validate


@dataclass(frozen=True, slots=True)
class Check:
    """`problems` are by the strict rules. `needs_repair` is what mending cannot fix."""

    file: str
    problems: list[Problem]
    needs_repair: list[Problem]
    mended: Plan | None


@dataclass(frozen=True, slots=True)
class FolderValidity:
    """`codes` counts the plans that have each error code."""

    folder: str
    plans: int
    valid: int
    valid_after_mending: int
    codes: dict[str, int]


def check_plan(file: str, text: str, agents: Agents | None = None) -> Check:
    problems = validate(text, agents).problems
    try:
        return Check(file, problems, [], mend(text, agents))
    except InvalidPlan as error:
        return Check(file, problems, error.problems, None)


def validity_by_folder(checks: Sequence[Check]) -> list[FolderValidity]:
    folders = defaultdict(list)
    for check in checks:
        folders[str(PurePath(check.file).parent)].append(check)
    return [_validity(folder, held) for folder, held in folders.items()]


def _validity(folder: str, checks: Sequence[Check]) -> FolderValidity:
    valid = sum(not check.problems for check in checks)
    mended = sum(check.mended is not None for check in checks)
    codes = Counter(code for c in checks for code in sorted({p.code for p in c.problems}))
    return FolderValidity(folder, len(checks), valid, mended, dict(codes))
