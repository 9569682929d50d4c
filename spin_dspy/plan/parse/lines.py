"""Plans as lines such as `#Task1: ...`, found through Markdown, prose and wrong numbers.

`scan` finds the fields, sorts them into copies of the plan, gives each to a step of its copy, and
looks whether the last copy broke off.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from spin_dspy.plan.fields import (
    SPELLINGS,
    Copy,
    Field,
    FieldName,
    WrittenStep,
    field_of,
    may_list_needs,
    only_names_steps,
)
from spin_dspy.plan.parse.cues import NEXT_TURN, WITHDRAWAL
from spin_dspy.plan.problems import Problem
from spin_dspy.plan.references import LABEL, StepLabel, as_label, mentioned_steps

STRICT_NAMES = ("Task", "Agent", "Dependency", "ExpectedOutput")
_STRICT = re.compile(r"#(Task|Agent|Server|Dependency|ExpectedOutput)([0-9]{1,99}): (.+)")
_KEY = (
    r"task|agent|server|tool|args|arguments|dependenc(?:y|ies)|depends(?:[ _]?on)?|deps?|needs?"
    r"|requires|prerequisites?|blocked[ _]?by|assigned[ _]to|expected[ _]?(?:output|result)"
)
_AFTER_KEY = (
    r" ?(?P<tag>[<\[(][^:|]{0,40}|[0-9]{1,9}[a-z]?(?:[-. ,(][^:|]{0,20})?|N|(?<!task)(?-i:[A-Z]))?"
    r"(?P<closed>[*_`]{0,3}) {0,9}[:|\uff1a]"
)
_MARKUP = (
    r"(?P<markup>[\s>*_`|+\u2022\"-]{0,20}"
    r"(?:#{1,6} |[0-9]{1,4}[.)] |step ?[0-9]{1,4}: )?[*_`]{0,3})(?P<hash># ?)?"
)
_FIELD = re.compile(rf"{_MARKUP}(?P<key>{_KEY}){_AFTER_KEY}", re.IGNORECASE)
_OTHER_FIELD = re.compile(
    rf"{_MARKUP}(?!step\b)(?P<key>[a-z]{{1,20}}(?:[ _][a-z]{{1,20}}){{0,2}}?){_AFTER_KEY}", re.I
)
_HEADING = re.compile(
    rf"(?P<shape>[\s>*_#-]{{0,20}}(?:(?:step|subtask|task) ?)?)<?(?P<label>{LABEL})"
    r"(?:[>*_]{0,3} ?[:.)=\u2013\u2014-][*_]{0,3}(?:\s|$)|[*_\s]{0,9}$)",
    re.IGNORECASE,
)
_INLINE_FIELD = re.compile(rf"(?:\||<br ?/?>|\s)(?=[*`]{{0,3}}#(?:{_KEY})[0-9]+\W{{0,3}}:)", re.I)
_FIRST_TASK = re.compile(r"\*{0,2}#Task<?1>?\*{0,2}:")
_LIST_ITEM = re.compile(r"\s{1,99}\S|(?:[-*+\u2022]|[0-9]{1,3}[.)]) |(?:or|and)\s*$")
_LAYOUT = re.compile(r"[\W_]*$|\s{0,20}(?:```|~~~)|[\s#*]{0,9}step\W{0,2}[0-9]+\W*$", re.IGNORECASE)
_KEYS = ("#task", "#agent", "#server", "#tool", "#args", "#dependency", "#expectedoutput")
_DANGLING = re.compile(r"(?:\w,| (?:an?|and|as|at|by|for|from|in|of|or|the|to|with))$")
_GIVEN_TWICE = {"agent": "AGENT_AMBIGUOUS", "depends_on": "DEPENDENCY_AMBIGUOUS"}


@dataclass(slots=True)
class _Entry:
    """A field where it stands in the text. `name` is None where its `key` is none of ours."""

    name: FieldName | None
    label: StepLabel | None  # the number that the field itself was given
    parts: list[str]  # its text, line by line
    line: int = 0
    key: str = ""
    hashed: bool = False
    prose: list[str] = field(default_factory=list)  # since the field before it

    @property
    def text(self) -> str:
        return "\n".join(self.parts).strip()


class StrictField(NamedTuple):
    number: int
    text: str
    line: int | None


def strict_fields(text: str) -> dict[str, list[StrictField]]:
    """The lines that the paper's strict rules read, by the field's name."""
    fields: dict[str, list[StrictField]] = {name: [] for name in (*STRICT_NAMES, "Server")}
    for line, content in enumerate(text.split("\n"), 1):
        if match := _STRICT.match(content):
            fields[match[1]].append(StrictField(int(match[2]), match[3], line))
    servers = fields.pop("Server")
    return fields | {"Agent": fields["Agent"] or servers}


def scan(lines: list[str]) -> list[Copy]:
    """Each copy of a plan in the lines."""
    entries, last_prose = _entries(lines)
    if not any(entry.name == "task" for entry in entries):
        return []
    groups = _by_copy(entries)
    prose_after = [*(group[0].prose for group in groups[1:]), last_prose]
    copies = [*map(_copy, groups, prose_after)]
    for (before, copy), group in zip(pairwise(copies), groups[1:], strict=True):
        labels = {step.label for step in copy.steps}
        # A stray task line, in the middle of a step, would take over that step's fields.
        broken = [step.label for step in before.steps[-1:] if step.label not in {None, *labels}]
        takes_over = not copy.introduction and any(entry.label in broken for entry in group[:2])
        if takes_over or not {None, 0, 1, "1a", "1.1"} & labels:
            message = "only some of the steps are written again; write the whole plan once"
            copy.findings.problem("PLAN_AMBIGUOUS", message, copy.line)
    if cause := _how_it_broke_off(copies[-1].steps, last_prose, lines[-1].rstrip()):
        message = f"the reply was cut off: it ends {cause}; write the whole plan"
        last_line = "\n".join(lines).rstrip().count("\n") + 1
        copies[-1].cut_off = Problem("PLAN_CUT_OFF", message, last_line)
    return copies


def continues(name: FieldName | None, line: str) -> bool:
    """Whether a line straight after a field is surely more of its value."""
    known = _read(line)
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


# From lines to fields


def _entries(lines: list[str]) -> tuple[list[_Entry], list[str]]:
    """The fields in the lines, and the prose after the last of them."""
    numbers, texts = zip(*_one_field_a_line(lines), strict=True)
    # A revised plan need not be in the first one's style.
    breaks = [n for n, text in enumerate(texts) if WITHDRAWAL.search(text) and not _read(text)]
    parts = (texts[start:end] for start, end in pairwise([0, *breaks, len(texts)]))
    hashed = any(text.startswith("#Task") for text in texts)
    found = [entry for part in parts for entry in _fields_in(part, hashed)]
    entries: list[_Entry] = []
    prose: list[str] = []
    above: _Entry | None = None  # the field that the next line may continue
    for number, text, after, entry in zip(numbers, texts, [*texts[1:], ""], found, strict=True):
        if above and not entry:
            entry = _other_field(text, above)
        if entry:
            entry.line, entry.prose = number, prose
            entries.append(entry)
            above, prose = entry, []
        elif above and not text.strip() and _leads_to_a_list(above.parts[-1], after):
            continue
        elif above and _goes_on(above, text):
            above.parts.append(text)
        else:
            above = None
            if not _LAYOUT.match(text) or text.strip() == "#":
                prose.append(text)
    return entries, prose


def _one_field_a_line(lines: list[str]) -> Iterator[tuple[int, str]]:
    """Each line with its number, split where a field starts in the middle of it."""
    keys = [field_of(match["key"]) if (match := _FIELD.match(line)) else None for line in lines]
    agents_are_inline = "agent" not in keys
    for number, line in enumerate(lines, 1):
        pieces = [line]
        if keys[number - 1] and agents_are_inline:
            pieces = [part.removesuffix("<br>").rstrip("| ") for part in _INLINE_FIELD.split(line)]
        elif not keys[number - 1] and (task := _FIRST_TASK.search(line)):
            # A reply may run on into its plan, as in "The final answer is: #Task1: ...".
            starts_a_plan = "agent" in keys[number : number + 2]
            pieces = [line[: task.start()], line[task.start() :]] if starts_a_plan else pieces
        yield from ((number, piece) for piece in pieces)


def _read(line: str, pattern: re.Pattern[str] = _FIELD) -> _Entry | None:
    if not (match := pattern.match(line)):
        return None
    text = line[match.end() :]
    if "|" in match["markup"]:
        text = text.strip("| ")
    # Emphasis opened before the label closes at the label's end, or at the line's.
    opened = match["markup"][len(match["markup"].rstrip("*_`")) :]
    if opened and not match["closed"]:
        closes_here = text.startswith(opened)
        text = text.removeprefix(opened) if closes_here else text.rstrip().removesuffix(opened)
    number = re.search(LABEL, match["tag"] or match["markup"], re.IGNORECASE)
    label = as_label(number[0]) if number and (match["tag"] or not match["hash"]) else None
    name = field_of(match["key"])
    return _Entry(name, label, [text], key=match["key"], hashed=bool(match["hash"]))


def _fields_in(lines: tuple[str, ...], has_plain_tasks: bool) -> list[_Entry | None]:
    """The field that each line starts. Among `#` fields, one in another style may be a remark."""
    found = [_read(line) for line in lines]
    styles = {(entry.name, entry.hashed) for entry in found if entry}
    is_bare = ("agent", False) in styles or not has_plain_tasks
    if ("task", True) not in styles and is_bare:
        return _with_headings(found, lines)
    after = None
    bare_fields = {e.label for e in found if e and e.label and not e.hashed and e.name != "task"}
    for index, entry in reversed(list(enumerate(found))):
        if not entry:
            continue
        is_odd = not entry.hashed or (has_plain_tasks and not lines[index].startswith("#"))
        has_fields = after and after.name != "task" and after.label == entry.label
        is_a_step = not entry.hashed and entry.label in bare_fields
        is_a_remark = entry.name == "task" and is_odd and not (has_fields or is_a_step)
        if is_a_remark or (entry.label is None and not entry.hashed):
            found[index] = None
        else:
            after = entry
    return found


def _with_headings(found: list[_Entry | None], lines: tuple[str, ...]) -> list[_Entry | None]:
    """Where `### Step 1: Fetch` or `1. Fetch` stands over fields, it numbers a task or is one."""
    first = next((index for index, entry in enumerate(found) if entry), 0)
    headings = {
        n: m for n, line in enumerate(lines) if not found[n] and (m := _HEADING.match(line))
    }
    if (top := max((index for index in headings if index < first), default=None)) is None:
        return found
    starts = [n for n, m in headings.items() if n >= top and m["shape"] == headings[top]["shape"]]
    for start, end in pairwise([*starts, len(lines)]):
        label = as_label(headings[start]["label"])
        tasks = [entry for entry in found[start:end] if entry and entry.name == "task"]
        if not tasks:
            title = lines[start][headings[start].end() :].strip("* ")
            found[start] = _Entry("task", label, [title])
        elif len(tasks) == 1 and tasks[0].label is None:
            tasks[0].label = label
    return found


def _other_field(line: str, above: _Entry) -> _Entry | None:
    """A line such as `#Input2: ...` or `Context: step 1`, straight under a step's fields."""
    entry = _read(line, _OTHER_FIELD)
    if not entry or (above.hashed and not (entry.hashed and entry.label == above.label)):
        return None
    if may_list_needs(entry.key) and only_names_steps(entry.text):
        entry.name = "depends_on"
    elif above.name in ("task", "args") and continues(above.name, line):
        return None
    elif entry.name == "task":
        entry.name = None  # a description beside the task
    return entry


def _leads_to_a_list(before: str, after: str) -> bool:
    """Whether a blank line stands between a field and a list that is part of it."""
    may_be_listed = not after.strip() or _LIST_ITEM.match(after) or only_names_steps(after)
    return before.rstrip().endswith((":", ",")) and bool(may_be_listed)


def _goes_on(above: _Entry, line: str) -> bool:
    """Whether a line is more of the field above it: its start, a list, or a wrapped line."""
    if continues(above.name, line):
        return True
    if _LAYOUT.match(line) or _FIELD.match(line) or _FIRST_TASK.search(line):
        return False
    last = above.parts[-1].rstrip()
    if above.name == "depends_on" and (only_names_steps(line) or mentioned_steps(line[:200])):
        return True
    is_listed = last.endswith(",") or (above.parts[1:] and _LIST_ITEM.match(line))
    if above.name in ("agent", "depends_on") and is_listed:
        return True
    return not last or (above.name == "expected_output" and line[0].islower() and last[-1] != ".")


# From fields to copies of the plan, and their steps


def _by_copy(entries: list[_Entry]) -> list[list[_Entry]]:
    """Split the fields where the plan starts again. A wrong number alone starts no copy."""
    groups: list[list[_Entry]] = [[]]
    tasks: dict[StepLabel | str, _Entry] = {}  # of the latest copy, by number or else by text
    starts = [n for n, entry in enumerate(entries) if entry.prose or n == 0]
    for start, end in pairwise([*starts, len(entries)]):
        block = entries[start:end]
        ids = [_id(entry) for entry in block if entry.name == "task"]
        prose = block[0].prose
        is_withdrawn = ids[:1] != [len(tasks) + 1] and any(map(WITHDRAWAL.search, prose))
        is_again = len(set(ids)) == len(ids) and not tasks.keys().isdisjoint(ids)
        is_next_turn = block[0].name == "task" and any(map(NEXT_TURN.search, prose))
        may_start = block[0].name in ("task", entries[0].name)  # or it ends the step above it
        if tasks and ids and (is_withdrawn or (is_again and may_start) or is_next_turn):
            groups.append([])
            tasks = {}
        for entry in block:
            if entry.name == "task":
                if _is_first_again(entry, tasks):
                    groups.append([])
                    tasks = {}
                tasks.setdefault(_id(entry), entry)
            groups[-1].append(entry)
    return groups


def _is_first_again(task: _Entry, tasks: dict[StepLabel | str, _Entry]) -> bool:
    if task.label not in tasks:
        return False
    first = next(iter(tasks.values()))
    # Some planners give every step the number 1.
    is_a_next_step = len(tasks) == 1 and not task.prose and task.text not in first.text
    return task.label in (first.label, 1) and not is_a_next_step


def _id(task: _Entry) -> StepLabel | str:
    return task.text if task.label is None else task.label


def _copy(entries: list[_Entry], prose_after: list[str]) -> Copy:
    tasks = [entry for entry in entries if entry.name == "task"]
    copy = Copy([WrittenStep(task.label, Field(task.text, task.line)) for task in tasks])
    copy.introduction = entries[0].prose
    if any(entry.key.lower() == "server" for entry in entries):
        copy.dialect = "server"
    elif any(entry.name in ("tool", "args") for entry in entries):
        copy.dialect = "fork"
    _hand_out(entries, copy)
    labels = {step.label for step in copy.steps}
    proses = [
        *((entry.prose, entry.line) for entry in entries[1:]),
        (prose_after, entries[-1].line),
    ]
    for prose, line in proses:
        # Prose such as "Step 3: ..." may be a step, unless the plan has one with that number.
        for index, heading in enumerate(filter(None, map(_HEADING.match, prose))):
            label = as_label(heading["label"])
            is_due = index == 0 and label in range(1, len(tasks) + 2)  # and is in no list
            is_a_step = (is_due or "task" in heading[0].lower()) and heading.string[heading.end() :]
            if is_a_step and label not in labels:
                _unreadable_step(label, line, copy)
    return copy


def _hand_out(entries: list[_Entry], copy: Copy) -> None:
    """Give each field to the task above it, as its own number is often wrong.

    The number counts where its kind is numbered just as the tasks are, or it stands apart.
    """
    by_label = {step.label: step for step in copy.steps}
    labels = {name: [entry.label for entry in entries if entry.name == name] for name in SPELLINGS}
    numbered = {name for name in labels if labels[name] == labels["task"] == list(by_label)}
    following, above, is_apart = iter(copy.steps), None, False
    for entry in entries:
        if entry.name == "task":
            above, is_apart = next(following), False
            continue
        is_apart = is_apart or bool(entry.prose)
        named = None if entry.label is None else by_label.get(entry.label)
        is_astray = is_apart or (entry.label is not None and not named)
        if named and (entry.name in numbered or (is_apart and entry.name not in named.fields)):
            _add(entry, named, copy)
        elif above and not (is_astray and entry.name in above.fields):
            _add(entry, above, copy)
        elif named:
            _add(entry, named, copy, is_apart=True)
        elif entry.name in ("agent", "depends_on"):
            _unreadable_step(entry.label, entry.line, copy)


def _add(entry: _Entry, step: WrittenStep, copy: Copy, is_apart: bool = False) -> None:
    """Give the step this field, or account for a second one."""
    value, name, findings = Field(entry.text, entry.line), entry.name, copy.findings
    if name is None:
        step.extras[entry.key] = value
    elif name == "number":
        findings.problem("KEY_UNKNOWN", "number each step as '#Task1: ' does", entry.line)
    elif step.fields.setdefault(name, value).text == value.text:
        return
    elif is_apart and not only_names_steps(value.text):
        findings.change("LINE_IGNORED", f"step {step.label} already has this field", entry.line)
    else:
        message = f"step {step.label} gives its {entry.key.lower()} in two ways; give one"
        findings.problem(_GIVEN_TWICE.get(name, "COUNTS_MISMATCH"), message, step.line(name))


def _unreadable_step(label: StepLabel | None, line: int, copy: Copy) -> None:
    form = f"a line that starts with '#Task{label or ''}: ' and fields under it"
    which = "a step" if label is None else f"step {label}"
    copy.findings.problem("COUNTS_MISMATCH", f"{which} is not written as {form}", line)


def _how_it_broke_off(steps: list[WrittenStep], prose_after: list[str], last_line: str) -> str:
    """Where in its last step the text ends, as at a token limit. Empty if it looks whole."""
    if prose_after:
        start = prose_after[0].strip(" *").lower().rstrip("<>0123456789")
        is_half_a_label = start and not prose_after[1:] and any(k.startswith(start) for k in _KEYS)
        return "in the middle of a label" if is_half_a_label else ""
    *earlier, last = steps
    output = last.text("expected_output")
    if not output:
        # A planner that gave no step an expected output has not broken off before the last one.
        gives_none = earlier and not any("expected_output" in step.fields for step in steps)
        is_whole = gives_none and earlier[-1].fields.keys() <= last.fields.keys()
        return "" if is_whole and last.text("depends_on") else f"inside step {len(steps)}"
    if not last_line.endswith(output[-1]) or output.endswith((".", "!", "?")):
        return ""  # A line break shows that the line was finished, as a full stop does.
    others = [step.task.text for step in steps] + [step.text("expected_output") for step in earlier]
    lacks_its_stop = earlier and output[-1].isalnum() and all(text.endswith(".") for text in others)
    if lacks_its_stop or _DANGLING.search(output[-9:]) or output.count("(") > output.count(")"):
        return f"in the middle of step {len(steps)}'s expected output"
    return ""
