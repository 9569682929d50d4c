"""Giving each label of an outcomes file to its run, and reporting those that fit none."""

from dataclasses import replace
from pathlib import Path

from spin_dspy.data.outcomes import OutcomeRow, plan_hash, read_outcomes
from spin_dspy.data.readers.found import FoundRun
from spin_dspy.data.readers.names import RunIndex
from spin_dspy.data.runs import Label


def apply_outcomes(path: Path, index: RunIndex) -> list[str]:
    """Label the runs, over any label that they had, and return the problems."""
    rows = read_outcomes(path)
    problems = [] if rows else [f"{path}: it holds no labels"]
    applied: dict[int, OutcomeRow] = {}
    for row in rows:
        matches = index.by_name(row.run)
        if len(matches) > 1 and row.plan_hash:
            matches = [m for m in matches if plan_hash(m.run) == row.plan_hash] or matches
        where = f"{path}, line {row.line}: the label for {row.run}"
        if problem := _problem(row, matches):
            problems.append(f"{where} {problem}, so it is not used")
            continue
        run = matches[0].run
        earlier = applied.get(id(run))
        before = run.needed
        run.label = _over(row.label.for_plan(run.steps), run.label)
        if earlier and run.needed != before:
            problems.append(f"{where} replaces a different one on line {earlier.line}")
        applied[id(run)] = row
    return problems


def _over(new: Label, old: Label | None) -> Label:
    """A label that says nothing of the outputs leaves standing what the old one said of them."""
    if new.answer_judged or old is None:
        return new
    return replace(new, answered_at=old.answered_at, answer_judged=old.answer_judged)


def _problem(row: OutcomeRow, matches: list[FoundRun]) -> str | None:
    if not matches:
        return "matches no run"
    if len(matches) > 1:
        return (
            f"matches {len(matches)} runs, such as {matches[0].run.name} and {matches[1].run.name}"
        )
    run = matches[0].run
    count = len(run.steps)
    last = row.label.last_step
    if last > count:
        return f"points past the plan's end (step {last} of {count})"
    if row.steps not in (None, count):
        return f"is for a plan of {row.steps} steps, but the run has {count}"
    if row.plan_hash and row.plan_hash != plan_hash(run):
        return "is for another query or plan than the one now under that name"
    return None
