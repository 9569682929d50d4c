"""Finding a plan's fields in a reply, through Markdown, prose and wrong numbers."""

import re
from bisect import bisect
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from spin_dspy.plan.parse.cut_off import cut_off
from spin_dspy.plan.parse.written import Copy, Field, FieldName, WrittenStep
from spin_dspy.plan.problems import Problem

_NAMES: dict[str, FieldName] = {
    "task": "task",
    "agen": "agent",
    "serv": "agent",
    "tool": "tool",
    "args": "args",
    "argu": "args",
    "depe": "depends_on",
    "expe": "expected_output",
}
_LABEL = (
    r"(?P<name>task|agent|server|tool|args|arguments|dependenc(?:y|ies)|depends[ _]?on"
    r"|expected[ _]?output)"
    r" ?(?P<tag>[<\[(][^:|]{0,40}|[0-9]{1,9}(?:[-. ,(][^:|]{0,20})?|N)?"
    r"(?P<closed>[*_`]{0,3}) {0,9}[:|\uff1a]"
)
_MARKUP = (
    r"(?P<markup>[\s>*_`|+\u2022\"-]{0,20}"
    r"(?:#{1,6} |[0-9]{1,4}[.)] |step ?[0-9]{1,4}: )?[*_`]{0,3})"
)
_FIELD = re.compile(rf"{_MARKUP}# ?{_LABEL}", re.IGNORECASE)
_BARE_FIELD = re.compile(rf"{_MARKUP}#? ?{_LABEL}", re.IGNORECASE)
_FIRST_TASK = re.compile(r"\*{0,2}#Task<?1>?\*{0,2}:")
_NUMBER = re.compile("[0-9]{1,9}")
_LIST_ITEM = re.compile(r"\s{1,99}\S|(?:[-*+\u2022]|[0-9]{1,3}[.)]) |(?:or|and)\s*$")
_LAYOUT = re.compile(r"[\W_]*$|\s{0,20}(?:```|~~~)|[\s#*]{0,9}step\W{0,2}[0-9]+\W*$", re.IGNORECASE)
_TABLE_COLUMNS: tuple[FieldName, ...] = ("agent", "depends_on", "expected_output")


@dataclass(slots=True)
class _Line:
    """A field's first line."""

    name: FieldName
    label: int | None
    text: str
    says_server: bool
    cells: list[str]  # the rest of the row, in a Markdown table


def scan(lines: list[str]) -> list[Copy]:
    """Each copy of a plan in the lines."""
    hashed = any((match := _FIELD.match(line)) and _name(match) == "task" for line in lines)
    pattern = _FIELD if hashed else _BARE_FIELD
    reader = _Reader()
    fields = [_read_field(line, pattern) for line in lines]
    for index in _reading_order(fields):
        line, field = lines[index], fields[index]
        # A reply may run on into its plan, as in "The final answer is: #Task1: ...".
        if not field and (task := _FIRST_TASK.search(line)):
            following = fields[index + 1 : index + 3]
            if any(after and after.name == "agent" for after in following):
                reader.add_text(line[: task.start()])
                field = _read_field(line[task.start() :], pattern)
        if field:
            reader.add_field(field, index + 1)
        else:
            reader.add_text(line)
    reader.close_field()
    copies = _split(reader.steps)
    if copies:
        copies[-1].cut_off = cut_off(copies[-1].steps, reader.prose, lines)
        _mark_lost_steps(copies, reader.strays)
    return copies


def _reading_order(fields: list[_Line | None]) -> list[int]:
    """Where a planner names each agent before its task, read the task first."""
    order = list(range(len(fields)))
    found = [(index, field) for index, field in enumerate(fields) if field]
    if found and found[0][1].name == "agent":
        for (here, agent), (there, task) in pairwise(found):
            if (agent.name, task.name) == ("agent", "task") and agent.label == task.label:
                end = next((i for i in range(there + 1, len(fields)) if fields[i]), len(fields))
                order[here:end] = [*range(there, end), *range(here, there)]
    return order


def continues(name: FieldName, line: str) -> bool:
    """Whether a line straight after a field is more of its value."""
    if not line.strip() or _FIELD.match(line) or _FIRST_TASK.search(line):
        return False
    if name == "args":
        return True
    if _LAYOUT.match(line):
        return False
    if name == "task":
        return not line.startswith("#")
    return name == "expected_output" and bool(_LIST_ITEM.match(line))


def _lists_on(name: FieldName, parts: list[str], line: str) -> bool:
    """Whether agents or dependencies are listed over several lines, and this is one more."""
    if name not in ("agent", "depends_on") or not line.strip():
        return False
    return parts[-1].rstrip().endswith(",") or (len(parts) > 1 and bool(_LIST_ITEM.match(line)))


def _name(match: re.Match[str]) -> FieldName:
    return _NAMES[match["name"][:4].casefold()]


def _read_field(line: str, pattern: re.Pattern[str]) -> _Line | None:
    if not (match := pattern.match(line)):
        return None
    text, cells = line[match.end() :], []
    if "|" in match["markup"]:
        text, *cells = [cell.strip() for cell in text.split("|") if cell.strip()] or [""]
    # Emphasis opened before the label closes at the label's end, or at the line's.
    opened = match["markup"][len(match["markup"].rstrip("*_`")) :]
    if opened and not match["closed"]:
        text = (
            text.removeprefix(opened)
            if text.startswith(opened)
            else text.rstrip().removesuffix(opened)
        )
    number = _NUMBER.search(match["tag"] or "")
    says_server = match["name"].casefold() == "server"
    return _Line(_name(match), int(number[0]) if number else None, text, says_server, cells)


class _Reader:
    """Gathers lines into steps. A task opens a step, and the fields after it are its own."""

    def __init__(self) -> None:
        self.steps: list[WrittenStep] = []
        self.prose: list[str] = []
        self.strays: list[tuple[_Line, int]] = []  # fields that no step took, with their lines
        self._open: tuple[FieldName, Field, list[str]] | None = None
        self._awaits_list = False  # the open field ended in a colon, and a blank line followed
        self._listed: dict[int | None, WrittenStep] = {}  # tasks with no field under them

    def add_field(self, line: _Line, number: int) -> None:
        self.close_field()
        field = Field("", number)
        if line.name == "task":
            if self.steps and not self.steps[-1].fields:
                self._listed[self.steps[-1].label] = self.steps[-1]
            elif self.steps:
                self._listed.clear()
            step = WrittenStep(line.label, field, prose_before=self.prose)
            if len(line.cells) == len(_TABLE_COLUMNS):
                for name, cell in zip(_TABLE_COLUMNS, line.cells, strict=True):
                    step.fields[name] = [Field(cell, number)]
            self.steps.append(step)
        elif owner := self._owner(line):
            owner.fields.setdefault(line.name, []).append(field)
            owner.says_server |= line.says_server
        else:
            self.strays.append((line, number))
            return
        self.prose = []
        self._open = (line.name, field, [line.text])

    def _owner(self, line: _Line) -> WrittenStep | None:
        if not self.steps:
            return None
        # Some planners list all the tasks first, then all the agents, and so on.
        latest = self.steps[-1]
        if line.label != latest.label and line.label in self._listed:
            return self._listed[line.label]
        is_commentary = self.prose and line.name in latest.fields
        return None if is_commentary else latest

    def add_text(self, line: str) -> None:
        if self._open:
            name, _, parts = self._open
            starts_here = len(parts) == 1 and not parts[0].strip() and not _LAYOUT.match(line)
            if not line.strip() and parts[-1].rstrip().endswith(":"):
                self._awaits_list = True
                return
            follows = _LIST_ITEM.match(line) or not self._awaits_list
            self._awaits_list = False
            if follows and (starts_here or continues(name, line) or _lists_on(name, parts, line)):
                parts.append(line)
                return
        self.close_field()
        if not _LAYOUT.match(line) or line.strip() == "#":
            self.prose.append(line)

    def close_field(self) -> None:
        if self._open:
            _, field, parts = self._open
            field.text = "\n".join(parts).strip()
        self._open, self._awaits_list = None, False


def _split(steps: list[WrittenStep]) -> list[Copy]:
    copies: list[Copy] = []
    labels: set[int | None] = set()
    for step, following in zip_longest(steps, steps[1:]):
        if _is_an_aside(step, following, labels):
            continue
        if not copies or _starts_again(step, copies[-1].steps, labels):
            copies.append(Copy())
            labels = set()
        copy = copies[-1]
        copy.steps.append(step)
        labels.add(step.label)
        if step.says_server:
            copy.dialect = "server"
        elif copy.dialect == "spin" and {"tool", "args"} & step.fields.keys():
            copy.dialect = "fork"
    return copies


def _is_an_aside(step: WrittenStep, following: WrittenStep | None, labels: set[int | None]) -> bool:
    """A remark such as "- #Task1: gets the data", after which the same plan goes on."""
    if step.fields or step.label not in labels or not step.prose_before:
        return False
    return following is not None and following.label == len(labels) + 1


def _starts_again(step: WrittenStep, steps: list[WrittenStep], labels: set[int | None]) -> bool:
    """Tell a new copy of the plan from a step that merely has the wrong number."""
    first = steps[0]
    if step.label is None:
        return bool(step.prose_before) and step.task.text == first.task.text
    if not step.fields:
        # Commentary on a step that is already there, or a second copy that broke off.
        return step.label in labels and (
            bool(step.prose_before) or step.task.text in first.task.text
        )
    if step.label != 1 and step.label != first.label:
        return False
    if labels == {0} and step.label == 1:
        return False
    if _NUMBER.search(step.text("depends_on")) and step.task.text != first.task.text:
        return False
    return (
        bool(step.prose_before)
        or len(labels) > 1
        or step.task.text == first.task.text
        or not first.fields
    )


def _mark_lost_steps(copies: list[Copy], strays: list[tuple[_Line, int]]) -> None:
    """Tell fields that have lost their task from a remark that only looks like a field."""
    starts = [copy.steps[0].task.line or 0 for copy in copies]
    labels = [{step.label for step in copy.steps} for copy in copies]
    with_dependency = {stray.label for stray, _ in strays if stray.name == "depends_on"} - {None}
    for stray, line in strays:
        index, label = max(bisect(starts, line) - 1, 0), stray.label
        if stray.name == "agent" and label in with_dependency and label not in labels[index]:
            message = f"step {label} has fields, but no line that starts with '#Task{label}: '"
            copies[index].stray = Problem("COUNTS_MISMATCH", message, line)
