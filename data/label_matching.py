"""Giving each label of an outcomes file to its run, and reporting those that fit none."""

from dataclasses import replace
from pathlib import Path

from spin_dspy.data.outcomes import Label, plan_hash, read_outcomes
from spin_dspy.data.readers.found import FoundRun
from spin_dspy.data.readers.names import RunIndex
from spin_dspy.data.runs import Outcome


def apply_outcomes(path: Path, index: RunIndex) -> list[str]:
    """Label the runs, over any label that they had, and return the problems."""
    labels = read_outcomes(path)
    problems = [] if labels else [f"{path}: it holds no labels"]
    applied: dict[int, Label] = {}
    for label in labels:
        matches = index.by_name(label.run)
        if len(matches) > 1 and label.plan_hash:
            matches = [m for m in matches if plan_hash(m.run) == label.plan_hash] or matches
        where = f"{path}, line {label.line}: the label for {label.run}"
        if problem := _problem(label, matches):
            problems.append(f"{where} {problem}, so it is not used")
            continue
        run = matches[0].run
        earlier = applied.get(id(run))
        if earlier and earlier.outcome.covered_at != label.outcome.covered_at:
            problems.append(f"{where} replaces a different one on line {earlier.line}")
        applied[id(run)] = label
        run.outcome = _over(label.outcome, run.outcome)
    return problems


def _over(new: Outcome, old: Outcome | None) -> Outcome:
    """A label that says nothing of the outputs leaves standing what the old one said of them."""
    if new.answer_judged or old is None:
        return new
    return replace(new, answered_at=old.answered_at, answer_judged=old.answer_judged)


def _problem(label: Label, matches: list[FoundRun]) -> str | None:
    if not matches:
        return "matches no run"
    if len(matches) > 1:
        return (
            f"matches {len(matches)} runs, such as {matches[0].run.name} and {matches[1].run.name}"
        )
    run = matches[0].run
    count = len(run.steps)
    last = max(label.outcome.covered_at or 0, label.outcome.answered_at or 0)
    if last > count:
        return f"points past the plan's end (step {last} of {count})"
    if label.steps not in (None, count):
        return f"is for a plan of {label.steps} steps, but the run has {count}"
    if label.plan_hash and label.plan_hash != plan_hash(run):
        return "is for another query or plan than the one now under that name"
    return None
