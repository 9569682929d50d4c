"""The names that planners give to a step's fields, in any form of plan."""

import re
from typing import Literal

FieldName = Literal["number", "task", "agent", "tool", "args", "depends_on", "expected_output"]

# Without case, spaces or underscores. Where a step has two, the first counts.
SPELLINGS: dict[FieldName, str] = {
    "number": "number stepnumber tasknumber step id stepid taskid subtaskid nodeid index idx"
    " stepindex stepidx stepno stepnum taskindex taskidx taskno tasknum"
    " num no nr n seq order ordinal",
    "task": "task taskdescription description stepdescription subtask instruction objective title",
    "agent": "agent agentname server servername assignedagent assignedto assignee worker",
    "tool": "tool toolname",
    "args": "args toolargs toolarguments arguments parameters params toolinput",
    "depends_on": "dependson dependencies dependency deps dep depends requires prerequisites"
    " prerequisite after needs need blockedby",
    "expected_output": "expectedoutput expectedresult expectedoutcome",
}
_FIELDS = {word: name for name, words in SPELLINGS.items() for word in words.split()}
_NAMES_NEEDS = re.compile(
    "(?<!in)depend|prereq|upstream|predecess|anteced|preced(?!ence)|priorstep"
)
_MAY_LIST_NEEDS = re.compile(
    f"{_NAMES_NEEDS.pattern}|need|requi|after|wait|parent|prev|follows|uses|from|source|basedon"
    "|context|input|blocker|precond|consumes"
)
_POINTS_FORWARD = re.compile(
    "^(?:next|then|before|blocks|dependents$)|successor|downstream|(?:required|needed|used)by"
)
_SAYS_WHAT_TO_DO = re.compile("descr|detail|instruct|input|query|prompt|question")


def plain(key: object) -> str:
    return re.sub(r"[\W_]+", "", str(key).lower())


def field_of(key: object) -> FieldName | None:
    return _FIELDS.get(plain(key))


def may_list_needs(key: str) -> bool:
    """Whether a key such as `context` gives dependencies, provided that its value names steps."""
    return bool(_MAY_LIST_NEEDS.search(plain(key))) and not points_forward(key)


def names_needs(key: str) -> bool:
    """Whether a key such as `upstream` is about dependencies, whatever its value."""
    return bool(_NAMES_NEEDS.search(plain(key))) and not points_forward(key)


def points_forward(key: str) -> bool:
    """Whether a key such as `next` would name the steps that wait for this one."""
    return bool(_POINTS_FORWARD.search(plain(key)))


def says_what_to_do(key: str) -> bool:
    """Whether an agent would do other work without this key's value."""
    return bool(_SAYS_WHAT_TO_DO.search(plain(key)))
