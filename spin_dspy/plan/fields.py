"""A step's fields as planners write them, faults and all. The reader of each form yields these.

First come the records, then the names that a field may have, then how its value is read.
"""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import json5

from spin_dspy.plan.problems import Problem
from spin_dspy.plan.references import LABEL, LONGEST_RANGE, StepLabel, as_label, mentioned_steps
from spin_dspy.plan.steps import NO_TOOL, Change, Dialect, JsonLayout

FieldName = Literal["number", "task", "agent", "tool", "args", "depends_on", "expected_output"]

# Without case, spaces or underscores. Where a step has two, the first counts.
SPELLINGS: dict[FieldName, str] = {
    "number": "number stepnumber tasknumber step id stepid taskid subtaskid nodeid index idx"
    " stepindex stepidx stepno stepnum taskindex taskidx taskno tasknum"
    " num no nr n seq order ordinal",
    "task": "task taskdescription description stepdescription subtask instruction objective title",
    "agent": "agent agentname server servername assignedagent assignedto assignee worker executor",
    "tool": "tool toolname",
    "args": "args toolargs toolarguments arguments parameters params toolinput",
    "depends_on": "dependson dependencies dependency deps dep depends requires prerequisites"
    " prerequisite after needs need blockedby dependencyids dependenttaskids parents"
    " predecessors waitfor",
    "expected_output": "expectedoutput expectedresult expectedoutcome expected",
}
STEP_LISTS = ("steps", "plan", "tasks", "subtasks", "todos")  # the keys that hold the steps
_FIELDS = {word: name for name, words in SPELLINGS.items() for word in words.split()}
_RANK = {word: rank for rank, word in enumerate(_FIELDS)}
_NAMES_NEEDS = "(?<!in)depend|prereq|upstream|predecess|anteced|preced(?!ence)|priorstep"
_MAY_LIST_NEEDS = (
    f"{_NAMES_NEEDS}|need|requi|after|wait|parent|prev|follows|uses|from|source|basedon"
    "|context|input|blocker|precond|consumes"
)
POINTS_FORWARD = (
    "^(?:next|then|before|blocks|dependents$)|successor|downstream|(?:required|needed|used)by"
)

MAX_DEPTH = 50
LONGEST_NAME = 200
_MOST_RANGES = 20  # in one field; any more are left unread, and so refused
_LENIENT_CHARACTERS = 2_000  # of arguments: the JSON5 parser is slow
_SAYS_NONE = ("", "none", "null", "n/a")
REFERENCE = re.compile(r"#S([0-9]{1,99})")
_REMARK = re.compile(r"\([^()]{0,500}\)")
_NOTHING = re.compile(
    r"\W*(?:(?:none|null|nil|n/?a|no|nothing|no dependenc(?:y|ies)|1(?<=-1))\W*)?", re.IGNORECASE
)
_PREFIX = r"(?:#[STE]|#?(?:task|step)s?[ _]?|S|\$\{?|#)"
_ONE_STEP = re.compile(rf"(?<![\w.]){_PREFIX}?<?({LABEL})", re.IGNORECASE)
_RANGE = re.compile(
    rf"(?<![\w#]){_PREFIX}?([0-9]{{1,9}})"
    rf"(?:--?|[\u2010-\u2015]|,? ?(?:\.\.\.?|\u2026),? ?| (?:up to|to|through|thru) "
    rf"| ?[-\u2010-\u2015~]\s?(?=[#a-z]))"
    rf"{_PREFIX}?([0-9]{{1,9}})\b",
    re.IGNORECASE,
)
_FILLER = re.compile(r"[\s,;&+<>\[\]{}*`.'\"-]|\band\b|\u2022", re.IGNORECASE)
_BESIDE = r"independent|parallel|alongside|concurrent|simultaneous|same time|while"
_RUNS_BESIDE = re.compile(
    rf"\W*(?:none|n/a)\b(?!.*(?:not|n.t)\b)[^0-9]{{0,80}}\b(?:{_BESIDE})[^0-9,;]{{0,20}}"
    rf"(?:[0-9]{{1,9}}(?:,| and) {_PREFIX}){{0,20}}[0-9]{{1,9}}[a-z .)]{{0,20}}",
    re.IGNORECASE,
)
# Wording that qualifies a step which it names, or may name more steps than were read.
_DOUBTFUL = re.compile(
    rf"(?:\b(?:not?|none|without|except|unless|unlike|before|instead|rather|between|maybe)\b|n.t\b"
    rf"|\b(?:{_BESIDE})|\bor\b(?! #S)|(?:to|through|until)(?= {_PREFIX}?[0-9]))"
    r"\W(?:\S+\s){0,6}?\S{0,9}[0-9]"
    r"|\band (?:the |all )?(?:previous|prior|earlier|above)"
    r"|[0-9]>? ?(?:[-\u2010-\u2015:/\u2026]|\.\.|->) ?(?:#S)?[0-9]",
    re.IGNORECASE,
)
_TACKED_ON = re.compile(r"[0-9](?!\.[0-9])\W{1,4}(?:and )?(?:S ?)?([0-9]{1,9})(?! ?\w|[-.:][0-9])")
_NO_AGENT = re.compile(
    r"\W*(?:(?:none|null|n/?a|no agent(?: needed| required)?)\W*(?:\(.*)?)?"
    r"|[(\[]no\b.*[)\]]|\((?!.*agent).* .*\)",
    re.IGNORECASE | re.DOTALL,
)


@dataclass(slots=True)
class Field:
    """`value` has dependencies or arguments that came as data, and need no parsing."""

    text: str
    line: int | None
    value: Any = None


@dataclass(slots=True)
class WrittenStep:
    """`label` is the number that the task was given."""

    label: StepLabel | None
    task: Field
    fields: dict[FieldName, Field] = field(default_factory=dict)
    extras: dict[str, Field] = field(default_factory=dict)  # by key: what no field of ours holds

    def text(self, name: FieldName) -> str:
        return self.fields[name].text if name in self.fields else ""

    def value(self, name: FieldName) -> Any:
        return self.fields[name].value if name in self.fields else None

    def line(self, name: FieldName) -> int | None:
        return self.fields.get(name, self.task).line

    def agent(self) -> str:
        """The name without its markup, or "" where the field is `None` or only a note."""
        name = " ".join(self.text("agent").strip("*`").split())
        return "" if len(name) <= LONGEST_NAME and _NO_AGENT.fullmatch(name) else name

    def needs(self) -> list[StepLabel] | None:
        """The steps that it lists, or None where the field names no step and does not say none."""
        given = self.value("depends_on")
        return read_dependencies(self.text("depends_on")) if given is None else list(given)

    def tool(self) -> str | None:
        if "tool" not in self.fields:
            return None
        name = self.text("tool").strip("*`'\" ")
        return NO_TOOL if name.lower() in _SAYS_NONE else name

    def args(self) -> dict[str, Any] | None:
        if "args" not in self.fields or self.value("args") is not None:
            return self.value("args")
        return _read_arguments(self.text("args"))


@dataclass(slots=True)
class Findings:
    """What has been changed so far, and what cannot be mended."""

    changes: list[Change] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def change(self, code: str, message: str, line: int | None) -> None:
        self.changes.append(Change(code, message, line))

    def problem(self, code: str, message: str, line: int | None) -> None:
        self.problems.append(Problem(code, message, line))


@dataclass(slots=True)
class Copy:
    """One copy of the plan. A reply may hold several.

    `findings` accounts for whatever looked like part of this copy and is in none of its steps.
    """

    steps: list[WrittenStep] = field(default_factory=list)
    introduction: list[str] = field(default_factory=list)  # the prose since the copy before it
    dialect: Dialect = "spin"
    layout: JsonLayout = field(default_factory=JsonLayout)
    findings: Findings = field(default_factory=Findings)
    cut_off: Problem | None = None
    syntax: Problem | None = None  # why only a lenient parser could read it
    in_rows: bool = False  # JSON, XML or a table, and not lines such as "#Task1: ..."
    named: bool = False  # its steps have names, which imply no order
    lists_needs: bool = True  # False for rows that have no key for dependencies
    is_list: bool = False  # the user has told its steps apart, so none of them is ever dropped

    @property
    def line(self) -> int:
        return self.steps[0].task.line or 0

    def read_as_list(self) -> None:
        """Keep every step. With no dependencies given, each step may need the one before it."""
        self.is_list = True
        if self.lists_needs:
            return
        are_unique = len({step.label for step in self.steps}) == len(self.steps)
        before: list[StepLabel | None] = []
        for position, step in enumerate(self.steps, 1):
            step.label = step.label if are_unique else position
            step.fields["depends_on"] = Field("", None, before)
            before = [step.label]
        self.lists_needs = True


def plain(key: object) -> str:
    """A key or a name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", str(key).lower())


def field_of(key: object) -> FieldName | None:
    return _FIELDS.get(plain(key))


def keys_of(row: Any) -> dict[FieldName, str]:
    """The key that holds each field of a step."""
    spelt = {plain(key): key for key in row} if isinstance(row, Mapping) else {}
    keys: dict[FieldName, str] = {}
    for word in sorted(spelt.keys() & _RANK.keys(), key=_RANK.__getitem__):
        keys.setdefault(_FIELDS[word], spelt[word])
    for word in ("input", "inputs"):
        if word in spelt and isinstance(row[spelt[word]], dict):
            keys.setdefault("args", spelt[word])
    if "task" not in keys and "step" in spelt and " " in str(row[spelt["step"]]).strip():
        keys = {name: key for name, key in keys.items() if key != spelt["step"]}
        keys["task"] = spelt["step"]
    for word in ("action", "content"):  # beside a task these say more, and beside a role, a message
        if word in spelt and "role" not in spelt and isinstance(row[spelt[word]], str):
            keys.setdefault("task", spelt[word])
    return keys


def may_list_needs(key: str) -> bool:
    """Whether a key such as `context` gives dependencies, provided that its value names steps."""
    is_other = re.search(f"{POINTS_FORWARD}|token", plain(key))
    return bool(re.search(_MAY_LIST_NEEDS, plain(key))) and not is_other


def names_needs(key: str) -> bool:
    """Whether a key such as `upstream` is about dependencies, whatever its value."""
    return bool(re.search(_NAMES_NEEDS, plain(key))) and may_list_needs(key)


def read_dependencies(text: str) -> list[StepLabel] | None:
    """The steps in a dependency field, or None where it names no step and does not say none."""
    stated = _spelt_out(text)
    core = _REMARK.sub(" ", stated)
    # "None (runs alongside #S1)" needs nothing, but "None (uses #S1)" may.
    if _RUNS_BESIDE.fullmatch(stated):
        return []
    if _NOTHING.fullmatch(core):
        return [] if text and not mentioned_steps(stated) else None
    labels = re.findall(rf"#S({LABEL}|[0-9]{{1,99}})", stated)
    if only_names_steps(core) and not re.search("(?i)task|step", core):
        labels += _ONE_STEP.findall(core)
    return list(dict.fromkeys([*map(as_label, labels), *mentioned_steps(core)])) or None


def only_names_steps(text: str) -> bool:
    """Whether a text is a list of steps, such as "1, #S2 and step 3", and no more."""
    rest, count = _ONE_STEP.subn("", _spelt_out(text))
    return bool(count) and not _FILLER.sub("", rest)


def says_more(text: str, labels: list[StepLabel]) -> bool:
    """Whether a dependency field may mean other steps than the `labels` that were read from it."""
    stated = _spelt_out(text)
    core = _REMARK.sub(" ", stated)
    # Beside "#S1", a number may be a kiln's. Beside "Task 1", it may be another step's.
    numbers = _TACKED_ON.findall(stated) if REFERENCE.search(core) else re.findall(LABEL, core)
    unread = {*map(as_label, numbers), *mentioned_steps(stated)} - set(labels)
    # A remark may say what a listed step gives. One that brings a step of its own may deny it.
    in_remarks = set(labels) - set(read_dependencies(core) or ())
    return bool(unread or in_remarks or _DOUBTFUL.search(core))


def _spelt_out(text: str) -> str:
    """The text with each range, such as "#S1-#S3", as a list. In this field "#T1" is a task."""

    def listed(span: re.Match[str]) -> str:
        first, last = int(span[1]), int(span[2])
        if not 0 < last - first <= LONGEST_RANGE:
            return span[0]
        return ", ".join(f"#S{number}" for number in range(first, last + 1))

    return re.sub("#T(?=[0-9])", "#Task", _RANGE.sub(listed, text, _MOST_RANGES))


def _read_arguments(text: str) -> dict[str, Any] | None:
    """The JSON object in a field, also in quotes, a fence or Python's spelling. None if none."""
    text = text.strip().strip("`").removeprefix("json").strip("`'\n ")
    if text.lower() in _SAYS_NONE:
        return {}
    with suppress(ValueError, RecursionError):
        try:
            value = json.loads(text)
        except ValueError:
            value = python_literal(text)
            if value is None and len(text) <= _LENIENT_CHARACTERS:
                value = json5.loads(text)
        json.dumps(value, allow_nan=False)  # NaN could not be written back
        if isinstance(value, dict) and not is_too_deep(value):
            return value
    return None


def python_literal(text: str) -> Any:
    """The JSON value that a text spells in Python's way, or None."""
    with (
        suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),  # about escapes in the planner's strings
    ):
        return json.loads(json.dumps(ast.literal_eval(text)))
    return None


def is_too_deep(value: Any, levels: int = MAX_DEPTH) -> bool:
    """Whether a JSON value is nested in more levels than these."""
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(is_too_deep(item, levels - 1) for item in items)
