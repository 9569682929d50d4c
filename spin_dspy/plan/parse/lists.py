"""A plan that is only a numbered or bulleted list of tasks."""

import re
from dataclasses import dataclass
from itertools import pairwise

from spin_dspy.plan.parse import plain_lines, split_reasoning

_NUMBERED = re.compile(
    r"(?P<shape>[ \t#*]{0,12}(?:(?:step|task) ?|\()?)(?P<number>[0-9]{1,9})\**"
    r"(?:[.):]| [-\u2013\u2014])\**(?:\s+|$)",
    re.IGNORECASE,
)
_BULLETED = re.compile(r"(?P<shape>[ \t]{0,12}[-*+\u2022])\s+(?:\[ \] )?")


@dataclass(frozen=True, slots=True)
class TextList:
    """`ends` has the index of the line after each task."""

    text: str
    tasks: list[str]
    ends: list[int]

    def first(self, count: int) -> str:
        """The text as it was written, without the later tasks."""
        if count == len(self.tasks):
            return self.text
        lines = plain_lines(self.text).split("\n")
        return "\n".join(lines[: self.ends[count - 1]] + lines[self.ends[-1] :])


def read_list(text: str) -> TextList | None:
    """The one list in a text. None if there is none, or several, of which any may be the plan."""
    lines = split_reasoning(text)[1].split("\n")
    for pattern in (_NUMBERED, _BULLETED):
        marks = {n: match for n, line in enumerate(lines) if (match := pattern.match(line))}
        if marks:
            break
    else:
        return None
    # Deeper items belong to the task above them. Numbers may be aligned to the right.
    first = next(iter(marks.values()))
    starts = [n for n, mark in marks.items() if _is_level_with(mark["shape"], first["shape"])]
    if pattern is _NUMBERED:
        numbers = [int(marks[n]["number"]) for n in starts]
        if len(set(numbers)) > 1 and any(a >= b for a, b in pairwise(numbers)):
            return None
    tasks, ends = [], []
    for start, following in pairwise([*starts, len(lines)]):
        end = _end_of_item(lines, start, following)
        if following < len(lines) and any(map(str.strip, lines[end:following])):
            return None  # Prose stands between two lists.
        tasks.append(
            "\n".join([lines[start][marks[start].end() :], *lines[start + 1 : end]]).strip()
        )
        ends.append(end)
    return TextList(text, tasks, ends)


def _is_level_with(shape: str, first: str) -> bool:
    return shape.strip() == first.strip() and len(shape) <= len(first)


def _end_of_item(lines: list[str], start: int, following: int) -> int:
    """An item runs on to a fence, or to a paragraph that is not indented or under a heading."""
    end = start + 1
    for index in range(start + 1, following):
        line = lines[index]
        is_apart = index > end and line[:1].strip() and not _BULLETED.match(line)
        if line.startswith("```") or (is_apart and not lines[start].startswith("#")):
            break
        end = index + 1 if line.strip() else end
    return end
