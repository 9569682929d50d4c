"""Plans as lines such as `#Task1: ...`, found through Markdown, prose and wrong numbers.

Each line that looks like a field goes to a step, or is accounted for in its copy's findings.
"""

import re
from bisect import bisect
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest

from spin_dspy.plan.graph import wording
from spin_dspy.plan.parse.cues import WITHDRAWAL
from spin_dspy.plan.parse.cut_off import cut_off
from spin_dspy.plan.parse.keys import FieldName, field_of, may_list_needs
from spin_dspy.plan.parse.values import only_names_steps, read_dependencies
from spin_dspy.plan.parse.written import Copy, Field, WrittenStep
from spin_dspy.plan.references import LABEL, Label, as_label, mentioned_steps

_KEY = (
    r"task|agent|server|tool|args|arguments|dependenc(?:y|ies)|depends(?:[ _]?on)?|deps?|needs?"
    r"|requires|prerequisites?|blocked[ _]?by|assigned[ _]to|expected[ _]?(?:output|result)"
)
_AFTER_KEY = (
    r" ?(?P<tag>[<\[(][^:|]{0,40}|[0-9]{1,9}[a-z]?(?:[-. ,(][^:|]{0,20})?|N)?"
    r"(?P<closed>[*_`]{0,3}) {0,9}[:|\uff1a]"
)
_MARKUP = (
    r"(?P<markup>[\s>*_`|+\u2022\"-]{0,20}"
    r"(?:#{1,6} |[0-9]{1,4}[.)] |step ?[0-9]{1,4}: )?[*_`]{0,3})"
)
_FIELD = re.compile(rf"{_MARKUP}(?P<hash># ?)?(?P<key>{_KEY}){_AFTER_KEY}", re.IGNORECASE)
_OTHER_FIELD = re.compile(
    rf"{_MARKUP}(?P<hash>#)?(?P<key>[a-z]{{1,20}}(?:[ _][a-z]{{1,20}}){{0,2}}?){_AFTER_KEY}", re.I
)
_HEADING = re.compile(
    rf"(?P<shape>[\s>*_#-]{{0,20}}(?:(?:step|subtask|task|id:|index:) ?)?)(?P<label>{LABEL})"
    r"(?:[*_]{0,3} ?[:.)\u2013\u2014-][*_]{0,3}(?:\s|$)|[*_\s]{0,9}$)",
    re.IGNORECASE,
)
_LOOKS_LIKE_A_TASK = re.compile(
    rf"\W{{0,20}}(?:#step|task ?)<?(?P<label>{LABEL})[>* ]{{0,4}}[-\u2013\u2014:.)=]", re.IGNORECASE
)
_INLINE_FIELD = re.compile(rf"(?:\||<br ?/?>|\s)(?=[*`]{{0,3}}#(?:{_KEY})[0-9]+\W{{0,3}}:)", re.I)
_FIRST_TASK = re.compile(r"\*{0,2}#Task<?1>?\*{0,2}:")
_LABEL = re.compile(LABEL, re.IGNORECASE)
_LIST_ITEM = re.compile(r"\s{1,99}\S|(?:[-*+\u2022]|[0-9]{1,3}[.)]) |(?:or|and)\s*$")
_LAYOUT = re.compile(r"[\W_]*$|\s{0,20}(?:```|~~~)|[\s#*]{0,9}step\W{0,2}[0-9]+\W*$", re.IGNORECASE)
_TABLE_COLUMNS: tuple[FieldName, ...] = ("agent", "depends_on", "expected_output")


@dataclass(slots=True)
class _Line:
    """A field's first line. `name` is None where its `key` is none of ours."""

    name: FieldName | None
    label: Label | None
    text: str
    key: str = ""
    hashed: bool = False
    cells: list[str] = field(default_factory=list)  # the rest of the row, in a Markdown table


def scan(lines: list[str]) -> list[Copy]:
    """Each copy of a plan in the lines."""
    numbers, pieces = _one_field_a_line(lines)
    fields = _fields_in(pieces)
    reader = _Reader()
    for index in _reading_order(fields):
        text, line = pieces[index], fields[index]
        # A reply may run on into its plan, as in "The final answer is: #Task1: ...".
        if not line and (task := _FIRST_TASK.search(text)):
            following = fields[index + 1 : index + 3]
            if any(after and after.name == "agent" for after in following):
                reader.add_text(text[: task.start()], numbers[index])
                line = _read_field(text[task.start() :], _FIELD)
        if line:
            reader.add_field(line, numbers[index])
        else:
            reader.add_text(text, numbers[index])
    reader.close_field()
    copies = _split(reader.steps)
    if copies:
        _account_for(reader.strays, copies)
        copies[-1].cut_off = cut_off(copies[-1].steps, reader.prose, lines)
    return copies


def continues(name: FieldName | None, line: str) -> bool:
    """Whether a line straight after a field is surely more of its value."""
    known = _read_field(line, _FIELD)
    if not line.strip() or _FIRST_TASK.search(line):
        return False
    if known and (known.hashed or known.label is not None):
        return False
    if name == "args":
        return not re.match(r"\s*#\w", line)
    if _LAYOUT.match(line):
        return False
    if name == "task":
        return not line.startswith("#")
    return name in ("expected_output", None) and bool(_LIST_ITEM.match(line))


def _read_field(line: str, pattern: re.Pattern[str]) -> _Line | None:
    if not (match := pattern.match(line)):
        return None
    text, cells = line[match.end() :], []
    if "|" in match["markup"]:
        text, *cells = [cell.strip() for cell in text.split("|") if cell.strip()] or [""]
    # Emphasis opened before the label closes at the label's end, or at the line's.
    opened = match["markup"][len(match["markup"].rstrip("*_`")) :]
    if opened and not match["closed"]:
        closes_here = text.startswith(opened)
        text = text.removeprefix(opened) if closes_here else text.rstrip().removesuffix(opened)
    number = _LABEL.search(match["tag"] or match["markup"])
    label = as_label(number[0]) if number and (match["tag"] or not match["hash"]) else None
    return _Line(field_of(match["key"]), label, text, match["key"], bool(match["hash"]), cells)


def _one_field_a_line(lines: list[str]) -> tuple[list[int], list[str]]:
    """The lines with their numbers, split up where a planner put each step on a single line."""
    firsts = [_read_field(line, _FIELD) if "#" in line else None for line in lines]
    if any(first and first.name == "agent" for first in firsts):
        return list(range(1, len(lines) + 1)), lines
    pieces = [
        (number, piece.removesuffix("<br>").rstrip("| ") if first else piece)
        for number, (line, first) in enumerate(zip(lines, firsts, strict=True), 1)
        for piece in (_INLINE_FIELD.split(line) if first else [line])
    ]
    return [number for number, _ in pieces], [piece for _, piece in pieces]


def _fields_in(lines: list[str]) -> list[_Line | None]:
    """The field that each line starts. A revised plan need not be in the first one's style."""
    found = [_read_field(line, _FIELD) for line in lines]
    hashed = _has(found, "task", hashed=True)
    breaks = [n for n, line in enumerate(lines) if not found[n] and WITHDRAWAL.search(line)]
    fields = []
    for start, end in pairwise([0, *breaks, len(lines)]):
        part = found[start:end]
        is_bare = _has(part, "agent", hashed=False) and not _has(part, "agent", hashed=True)
        if hashed and (_has(part, "task", hashed=True) or not is_bare):
            fields += _without_remarks(part)
        else:
            fields += _with_headings(part, lines[start:end])
    return fields


def _has(found: list[_Line | None], name: FieldName, hashed: bool) -> bool:
    return any(line and (line.name, line.hashed) == (name, hashed) for line in found)


def _without_remarks(found: list[_Line | None]) -> list[_Line | None]:
    """Among `#` fields, one without is a field only where it is numbered as the next one due."""
    fields: list[_Line | None] = []
    label: Label | None = None
    seen: set[FieldName | None] = set()
    for line, after in zip_longest(found, found[1:]):
        if line and not line.hashed:
            if line.name == "task":
                is_next = isinstance(label, int) and line.label == label + 1
                is_due = after and after.label == line.label and (is_next or after.hashed)
            else:
                is_due = line.label == label and line.name not in seen
            line = line if is_due and line.label is not None else None
        if line and line.name == "task":
            label, seen = line.label, set()
        seen.add(line and line.name)
        fields.append(line)
    return fields


def _with_headings(fields: list[_Line | None], lines: list[str]) -> list[_Line | None]:
    """Where `### Step 1: Fetch` or `1. Fetch` stands over fields, it numbers a task or is one."""
    first = next((index for index, line in enumerate(fields) if line), 0)
    headings = {
        index: match
        for index, line in enumerate(lines)
        if not fields[index] and (match := _HEADING.match(line))
    }
    if (top := max((index for index in headings if index < first), default=None)) is None:
        return fields
    starts = [i for i, m in headings.items() if i >= top and m["shape"] == headings[top]["shape"]]
    for start, end in pairwise([*starts, len(lines)]):
        label = as_label(headings[start]["label"])
        tasks = [line for line in fields[start:end] if line and line.name == "task"]
        if not tasks:
            fields[start] = _Line("task", label, lines[start][headings[start].end() :].strip("* "))
        elif len(tasks) == 1 and tasks[0].label is None:
            tasks[0].label = label
    return fields


def _reading_order(fields: list[_Line | None]) -> list[int]:
    """Where a planner names each agent before its task, read the task first."""
    order = list(range(len(fields)))
    found = [(index, line) for index, line in enumerate(fields) if line]
    if found and found[0][1].name == "agent":
        for (here, agent), (there, task) in pairwise(found):
            if (agent.name, task.name) == ("agent", "task") and agent.label in (task.label, None):
                end = next((i for i in range(there + 1, len(fields)) if fields[i]), len(fields))
                order[here:end] = [*range(there, end), *range(here, there)]
    return order


class _Reader:
    """Gathers lines into steps. A task opens a step, and the fields after it are its own."""

    def __init__(self) -> None:
        self.hashed = False  # whether the latest task has a "#"
        self.steps: list[WrittenStep] = []
        self.prose: list[str] = []
        self.strays: list[tuple[FieldName | None, Field]] = []  # what no step took
        self._open: tuple[FieldName | None, Field, list[str]] | None = None
        self._withdrawn = False  # prose has taken back the steps so far
        self._awaits_list = False  # the open field ended in a colon, and a blank line followed
        self._listed: dict[Label | None, WrittenStep] = {}  # tasks with no field under them

    def add_field(self, line: _Line, number: int) -> None:
        self.close_field()
        value = Field("", number, line.label)
        if line.name == "task":
            if self.steps and not self.steps[-1].fields:
                self._listed[self.steps[-1].label] = self.steps[-1]
            elif self.steps:
                self._listed.clear()
            self.hashed = line.hashed
            step = WrittenStep(line.label, value, prose_before=self.prose)
            if len(line.cells) == len(_TABLE_COLUMNS):
                for name, cell in zip(_TABLE_COLUMNS, line.cells, strict=True):
                    step.fields[name] = [Field(cell, number)]
            self.steps.append(step)
        elif not (owner := self._owner(line)):
            value.text = line.text.strip()
            self.strays.append((line.name, value))
            return
        elif line.name:
            owner.fields.setdefault(line.name, []).append(value)
            owner.says_server |= line.key.lower() == "server"
        else:
            owner.extras[line.key] = value
        self.prose, self._withdrawn = [], False
        self._open = (line.name, value, [line.text])

    def _owner(self, line: _Line) -> WrittenStep | None:
        if not self.steps or self._withdrawn:
            return None
        # Some planners list all the tasks first, then all the agents, and so on.
        latest = self.steps[-1]
        if line.label != latest.label and line.label in self._listed:
            return self._listed[line.label]
        is_commentary = self.prose and line.name in latest.fields
        return None if is_commentary else latest

    def add_text(self, text: str, number: int) -> None:
        if self._takes_other_field(text, number):
            return
        if self._open:
            parts = self._open[2]
            if not text.strip() and parts[-1].rstrip().endswith(":"):
                self._awaits_list = True
                return
            follows = _LIST_ITEM.match(text) or not self._awaits_list
            self._awaits_list = False
            if follows and _goes_on(self._open[0], parts, text):
                parts.append(text)
                return
        self.close_field()
        if (bare := _read_field(text, _FIELD)) and bare.label is not None:
            self.strays.append((bare.name, Field(bare.text.strip(), number, bare.label)))
        elif task := _LOOKS_LIKE_A_TASK.match(text):
            self.strays.append(("task", Field(text, number, as_label(task["label"]))))
        if not _LAYOUT.match(text) or text.strip() == "#":
            self.prose.append(text)
            is_whole = bool(self.steps) and "agent" in self.steps[-1].fields
            self._withdrawn |= is_whole and bool(WITHDRAWAL.search(text))

    def _takes_other_field(self, text: str, number: int) -> bool:
        """A line such as `#Input2: ...` or `Context: step 1`, straight under a step's fields."""
        line = _read_field(text, _OTHER_FIELD) if self._open else None
        if not (self._open and line) or (line.key.lower() == "step" and line.label is not None):
            return False
        if self.hashed and not (line.hashed and line.label == self.steps[-1].label):
            return False
        if line.name == "number" and self.steps[-1].label is None and line.text.strip().isdigit():
            self.steps[-1].label = int(line.text)
            return True
        if may_list_needs(line.key) and only_names_steps(line.text):
            line.name = "depends_on"
        elif self._open[0] in ("task", "args") and continues(self._open[0], text):
            return False
        elif line.name in ("task", "number"):
            line.name = None
        self.add_field(line, number)
        return True

    def close_field(self) -> None:
        if self._open:
            _, value, parts = self._open
            value.text = "\n".join(parts).strip()
        self._open, self._awaits_list = None, False


def _goes_on(name: FieldName | None, parts: list[str], line: str) -> bool:
    """Whether a line is more of the field above it: its start, a list, or a wrapped line."""
    if continues(name, line):
        return True
    if _LAYOUT.match(line) or _FIELD.match(line) or _FIRST_TASK.search(line):
        return False
    if len(parts) == 1 and not parts[0].strip():
        return True
    if name == "depends_on" and (only_names_steps(line) or mentioned_steps(line[:200])):
        return True
    if name in ("agent", "depends_on"):
        return parts[-1].rstrip().endswith(",") or (len(parts) > 1 and bool(_LIST_ITEM.match(line)))
    return name == "expected_output" and line[0].islower() and parts[-1].rstrip()[-1:] != "."


def _split(steps: list[WrittenStep]) -> list[Copy]:
    copies: list[Copy] = []
    labels: set[Label | None] = set()
    last_use = {step.label: index for index, step in enumerate(steps)}
    repeated_until = -1  # the index of the last step that has one of this copy's numbers
    for index, (step, following) in enumerate(zip_longest(steps, steps[1:])):
        if _is_an_aside(step, following, labels):
            continue
        # A step with a new number is the copy's own, in whatever order they come.
        is_new = step.label not in labels and not (step.prose_before and repeated_until >= index)
        is_next = is_new and step.label == len(labels) + 1
        corrects = copies and not is_next and any(map(WITHDRAWAL.search, step.prose_before))
        if not copies or corrects or (not is_new and _starts_again(step, copies[-1].steps, labels)):
            copies.append(Copy())
            labels, repeated_until = set(), -1
        copy = copies[-1]
        copy.steps.append(step)
        labels.add(step.label)
        repeated_until = max(repeated_until, last_use[step.label])
        if step.says_server:
            copy.dialect = "server"
        elif copy.dialect == "spin" and {"tool", "args"} & step.fields.keys():
            copy.dialect = "fork"
    for copy in copies[1:]:
        if not {None, 0, 1, "1a", "1.1"} & {step.label for step in copy.steps}:
            message = "only some of the steps are written again; write the whole plan once"
            copy.findings.problem("PLAN_AMBIGUOUS", message, copy.line)
    return copies


def _is_an_aside(step: WrittenStep, after: WrittenStep | None, labels: set[Label | None]) -> bool:
    """A remark such as "- #Task1: gets the data", after which the same plan goes on."""
    if step.fields or step.label not in labels or not step.prose_before:
        return False
    return after is not None and after.label == len(labels) + 1


def _starts_again(step: WrittenStep, steps: list[WrittenStep], labels: set[Label | None]) -> bool:
    """Tell a new copy of the plan from a step that merely has the wrong number."""
    first = steps[0]
    same_task = step.task.text == first.task.text
    if step.label is None:
        return bool(step.prose_before) and same_task
    if not step.fields:
        # Commentary on a step that is already there, or a second copy that broke off.
        is_remark = bool(step.prose_before) or step.task.text in first.task.text
        return step.label in labels and is_remark
    if step.label != first.label and (step.label != 1 or (0 in labels and 1 not in labels)):
        return False
    if _LABEL.search(step.text("depends_on")) and not same_task:
        return False
    return bool(step.prose_before) or len(labels) > 1 or same_task or not first.fields


def _account_for(strays: list[tuple[FieldName | None, Field]], copies: list[Copy]) -> None:
    """Give each stray field to the step that lacks it, or say why no step has it."""
    starts = [copy.line for copy in copies]
    by_label = [{step.label: step for step in copy.steps} for copy in copies]
    for copy, steps in zip(copies, by_label, strict=True):
        _regroup(copy.steps, steps)
    with_task = {stray.label for name, stray in strays if name == "task"}
    with_fields = {stray.label for name, stray in strays if name in ("agent", "depends_on")}
    for name, stray in strays:
        index = max(bisect(starts, stray.line or 0) - 1, 0)
        findings, line = copies[index].findings, stray.line
        step = by_label[index].get(stray.label) if stray.label is not None else None
        is_early = (line or 0) < starts[0]
        is_lone_task = name == "task" and not is_early and stray.label not in with_fields
        if step is None and (is_lone_task or name in ("agent", "depends_on")):
            which = "a step" if stray.label is None else f"step {stray.label}"
            form = f"a line that starts with '#Task{stray.label or ''}: ' and fields under it"
            findings.problem("COUNTS_MISMATCH", f"{which} is not written as {form}", line)
        elif step is None or name is None or name == "task":
            continue
        elif name not in step.fields:
            if stray.label not in with_task:  # or it is that other task's
                step.fields[name] = [stray]
        elif name == "depends_on" and not is_early and only_names_steps(stray.text):
            if read_dependencies(stray.text) != read_dependencies(step.text(name)):
                step.fields[name].append(stray)
        elif wording(stray.text) != wording(step.text(name)):
            findings.change("LINE_IGNORED", f"step {stray.label} already has this field", line)


def _regroup(steps: list[WrittenStep], by_label: dict[Label | None, WrittenStep]) -> None:
    """Where a field is listed for all the steps in one place, go by its numbers."""
    for name in {name for step in steps for name in step.fields if len(step.fields[name]) > 1}:
        values = [value for step in steps for value in step.fields.get(name, ())]
        labels = {value.label for value in values}
        if len(by_label) == len(steps) and len(labels) == len(values) and labels <= by_label.keys():
            for step in steps:
                step.fields.pop(name, None)
            for value in values:
                by_label[value.label].fields[name] = [value]
