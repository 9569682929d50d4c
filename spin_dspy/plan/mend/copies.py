"""Choosing among the copies of a plan that was written more than once."""

import re
from collections.abc import Sequence
from itertools import takewhile

from spin_dspy.plan.graph import wording
from spin_dspy.plan.parse.written import Copy

_SHARED_WORDS = 0.4  # of the shorter copy's, for two copies to be about the same query
_MOST_CORRECTIONS = 2  # past this a model is in a loop, and only its first correction counts
_WITHDRAWAL = re.compile(
    r"\b(?:plan|response|above|that)(?: above)? (?:is|was) (?:not correct|incorrect|wrong)"
    r"|\bcorrected (?:plan|version)"
    r"|\b(?:ignore|disregard|scratch) (?:that|the (?:above|previous|first|plan above))",
    re.IGNORECASE,
)
_ANOTHER_QUERY = re.compile(
    r"\W{0,9}(?:user\W*$"
    r"|(?:(?:new|next) )?(?:question|query|problem(?: to solve)?|instruction) ?:)",
    re.IGNORECASE,
)
_TEMPLATE = re.compile(r"<[^<>]*>|[.\u2026]*")


def in_order_of_preference(copies: Sequence[Copy]) -> list[Copy]:
    """The copies that may stand as the plan: the first, unless it was withdrawn.

    A model that runs on may plan for questions of its own, or break off in a later copy at the
    end of a step. Neither kind of copy is offered.
    """
    real = [copy for copy in copies if _has_substance(copy)]
    if not real:
        return list(copies[-1:])
    first, first_tasks, first_words = real[0], _tasks(real[0]), _words(real[0])
    offered = [first]
    for copy in real[1:]:
        if any(map(_ANOTHER_QUERY.match, copy.steps[0].prose_before)):
            break
        words = _words(copy)
        related = len(words & first_words) >= _SHARED_WORDS * min(len(words), len(first_words))
        if _withdraws(copy) or (related and not _is_start_of(_tasks(copy), first_tasks)):
            offered.append(copy)
    corrections = len(list(takewhile(_withdraws, offered[1:])))
    return offered[1 if corrections > _MOST_CORRECTIONS else corrections :]


def _has_substance(copy: Copy) -> bool:
    """Not an outline, a remark on a step, or the prompt's template echoed back."""
    return any(step.fields and not _TEMPLATE.fullmatch(step.task.text) for step in copy.steps)


def _withdraws(copy: Copy) -> bool:
    return any(map(_WITHDRAWAL.search, copy.steps[0].prose_before))


def _tasks(copy: Copy) -> list[str]:
    return [wording(step.task.text) for step in copy.steps]


def _words(copy: Copy) -> set[str]:
    return set(re.findall(r"\w{4,}", " ".join(_tasks(copy))))


def _is_start_of(tasks: list[str], longer: list[str]) -> bool:
    return len(tasks) < len(longer) and tasks == longer[: len(tasks)]
