"""Finding a plan's fields in a reply, through Markdown, prose and wrong numbers."""

import re
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from spin_dspy.plan.cut_off import cut_off
from spin_dspy.plan.strays import Stray, mark_strays
from spin_dspy.plan.written import Field, FieldName, Version, WrittenStep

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


def scan(lines: list[str]) -> list[Version]:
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
    versions = _split(reader.blocks)
    if versions:
        versions[-1].cut_off = cut_off(versions[-1].steps, reader.prose, lines)
        mark_strays(versions, reader.strays)
    return versions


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


@dataclass(slots=True)
class _Block:
    step: WrittenStep
    prose_before: list[str]
    says_server: bool = False


class _Reader:
    """Gathers lines into steps. A task opens a step, and the fields after it are its own."""

    def __init__(self) -> None:
        self.blocks: list[_Block] = []
        self.prose: list[str] = []
        self.strays: list[Stray] = []
        self._open: tuple[FieldName, Field, list[str]] | None = None
        self._awaits_list = False  # the open field ended in a colon, and a blank line followed
        self._listed: dict[int | None, _Block] = {}  # tasks with no field under them

    def add_field(self, line: _Line, number: int) -> None:
        self.close_field()
        field = Field("", number)
        if line.name == "task":
            if self.blocks and not self.blocks[-1].step.fields:
                self._listed[self.blocks[-1].step.label] = self.blocks[-1]
            elif self.blocks:
                self._listed.clear()
            step = WrittenStep(line.label, field)
            if len(line.cells) == len(_TABLE_COLUMNS):
                for name, cell in zip(_TABLE_COLUMNS, line.cells, strict=True):
                    step.fields[name] = [Field(cell, number)]
            self.blocks.append(_Block(step, self.prose))
        elif block := self._owner(line):
            block.step.fields.setdefault(line.name, []).append(field)
            block.says_server |= line.says_server
        else:
            self.strays.append(Stray(line.name, line.label, number))
            return
        self.prose = []
        self._open = (line.name, field, [line.text])

    def _owner(self, line: _Line) -> _Block | None:
        if not self.blocks:
            return None
        # Some planners list all the tasks first, then all the agents, and so on.
        latest = self.blocks[-1]
        if line.label != latest.step.label and line.label in self._listed:
            return self._listed[line.label]
        is_commentary = self.prose and line.name in latest.step.fields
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


def _split(blocks: list[_Block]) -> list[Version]:
    versions: list[Version] = []
    labels: set[int | None] = set()
    for block, following in zip_longest(blocks, blocks[1:]):
        if _is_an_aside(block, following, labels):
            continue
        if not versions or _starts_again(block, versions[-1].steps, labels):
            versions.append(Version(introduction=block.prose_before))
            labels = set()
        version = versions[-1]
        version.steps.append(block.step)
        labels.add(block.step.label)
        if block.says_server:
            version.dialect = "server"
        elif version.dialect == "spin" and {"tool", "args"} & block.step.fields.keys():
            version.dialect = "fork"
    return versions


def _is_an_aside(block: _Block, following: _Block | None, labels: set[int | None]) -> bool:
    """A remark such as "- #Task1: gets the data", after which the same plan goes on."""
    if block.step.fields or block.step.label not in labels or not block.prose_before:
        return False
    return following is not None and following.step.label == len(labels) + 1


def _starts_again(block: _Block, steps: list[WrittenStep], labels: set[int | None]) -> bool:
    """Tell a new copy of the plan from a step that merely has the wrong number."""
    step, first = block.step, steps[0]
    if step.label is None:
        return bool(block.prose_before) and step.task.text == first.task.text
    if not step.fields:
        # Commentary on a step that is already there, or a second copy that broke off.
        return step.label in labels and (
            bool(block.prose_before) or step.task.text in first.task.text
        )
    if step.label != 1 and step.label != first.label:
        return False
    if labels == {0} and step.label == 1:
        return False
    if _NUMBER.search(step.text("depends_on")) and step.task.text != first.task.text:
        return False
    return (
        bool(block.prose_before)
        or len(labels) > 1
        or step.task.text == first.task.text
        or not first.fields
    )
