"""Choosing among the copies of a plan that was written more than once."""

import re
from collections.abc import Sequence
from itertools import takewhile

from spin_dspy.plan.graph import wording
from spin_dspy.plan.parse import cues
from spin_dspy.plan.parse.written import Copy
from spin_dspy.plan.problems import InvalidPlan, Problem

_SHARED_WORDS = 0.4  # of the shorter copy's, for two copies to be about the same query
_MOST_CORRECTIONS = 2  # past this a model is in a loop, and only its first correction counts
_TEMPLATE = re.compile(r"<[^<>]*>|[.\u2026]*")


def in_order_of_preference(copies: Sequence[Copy]) -> list[Copy]:
    """The copies that may stand as the plan: the first, unless it was withdrawn.

    A model that runs on may plan for questions of its own, or break off in a later copy at the
    end of a step. Neither kind of copy is offered. Raises `InvalidPlan` if the second copy may be
    the rest of the first.
    """
    real = [copy for copy in copies if _has_substance(copy) or (copy.cut_off and _withdraws(copy))]
    if not real:
        return list(copies[-1:])
    while real[1:] and _says(real[0], cues.NOT_THE_ANSWER) and _answers(real[1]):
        real.pop(0)
    first, first_tasks, first_words = real[0], _tasks(real[0]), _words(real[0])
    offered = [first]
    for copy in takewhile(lambda copy: not _says(copy, cues.ANOTHER_QUERY), real[1:]):
        words = _words(copy)
        related = len(words & first_words) >= _SHARED_WORDS * min(len(words), len(first_words))
        if _withdraws(copy) or (related and not _is_start_of(_tasks(copy), first_tasks)):
            offered.append(copy)
        if copy is real[1] and _may_go_on(first, copy):
            message = "these steps may replace those before or follow them; write one whole plan"
            raise InvalidPlan([Problem("PLAN_AMBIGUOUS", message, copy.line)])
    corrections = len(list(takewhile(_withdraws, offered[1:])))
    return offered[1 if corrections > _MOST_CORRECTIONS else corrections :]


def _has_substance(copy: Copy) -> bool:
    """Not an outline, a remark on a step, or the prompt's template echoed back."""
    return any(step.fields and not _TEMPLATE.fullmatch(step.task.text) for step in copy.steps)


def _says(copy: Copy, cue: re.Pattern[str]) -> bool:
    return any(map(cue.search, copy.introduction))


def _withdraws(copy: Copy) -> bool:
    return _says(copy, cues.WITHDRAWAL)


def _answers(copy: Copy) -> bool:
    return _says(copy, cues.ANSWER) and not _says(copy, cues.ANOTHER_QUERY)


def _may_go_on(first: Copy, second: Copy) -> bool:
    if _withdraws(second) or set(_tasks(first)) & set(_tasks(second)):
        return False
    return (first.in_rows and second.in_rows) or _says(second, cues.MORE_OF_THE_PLAN)


def _tasks(copy: Copy) -> list[str]:
    return [wording(step.task.text) for step in copy.steps]


def _words(copy: Copy) -> set[str]:
    return set(re.findall(r"\w{4,}", " ".join(_tasks(copy))))


def _is_start_of(tasks: list[str], longer: list[str]) -> bool:
    return len(tasks) < len(longer) and tasks == longer[: len(tasks)]
