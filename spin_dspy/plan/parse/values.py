"""The value of one field: dependencies, a tool or arguments, however the planner put it."""

import ast
import json
import re
import warnings
from contextlib import suppress
from itertools import pairwise
from typing import Any

import json5

from spin_dspy.plan.references import LABEL, LONGEST_RANGE, Label, as_label, mentioned_steps
from spin_dspy.plan.steps import NO_TOOL

MAX_DEPTH = 50
_MOST_RANGES = 20  # in one field; any more are left unread, and so refused
_REMARKED_CHARACTERS = 1_000  # in a longer field, remarks are left unread too
_LENIENT_CHARACTERS = 2_000  # of arguments: the JSON5 parser is slow
_SAYS_NONE = ("", "none", "null", "n/a")
REFERENCE = re.compile(r"#S([0-9]{1,99})")
_BRACKETED = re.compile(r"\([^()]{0,500}\)")
_BESIDE = (
    r"\b(?:unlike|independent(?:ly)?|parallel|alongside|concurrent(?:ly)?|simultaneous(?:ly)?"
    r"|same time|together|while)\b"
)
_DENIAL = rf"{_BESIDE}|\b(?:no|not|without|except|unless|before|instead|rather)\b|n.t\b"
# "(runs alongside #S1)" and "; not #S2" say what a step does not need. "(not before #S2)" does not.
_NO_DENIAL = rf"(?:(?!{_DENIAL})[^,;#()0-9]){{0,60}}"
_NOT_NEEDED = (
    rf"{_NO_DENIAL}(?:(?:(?:{_BESIDE}){_NO_DENIAL}){{1,2}}|\b(?:not|instead of) (?:step |task )?"
    rf"|(?:\bnot?|n.t) (?:need|depend|requi|wait){_NO_DENIAL})"
    r"(?:#[a-z]{1,4})?[0-9](?:[0-9\s,&-]|and|or|#[a-z]{1,4}|step|task){0,60}[a-z .]{0,20}"
)
_DENYING_REMARK = re.compile(
    rf"\({_NOT_NEEDED}\)|(?:[,;.\u2013\u2014]| - | but ){_NOT_NEEDED}$", re.IGNORECASE
)
_NOTHING = re.compile(
    r"\W*(?:(?:none|null|nil|n/?a|no|nothing|no dependenc(?:y|ies)|1(?<=-1))\W*)?", re.IGNORECASE
)
_PREFIX = r"(?:#[STE]|#?(?:task|step)s?[ _]?|S|\$\{?|#)"
_RANGE = re.compile(
    rf"(?<![\w#]){_PREFIX}?([0-9]{{1,9}})"
    rf"(?:--?|[\u2010-\u2015]|,? ?(?:\.\.\.?|\u2026),? ?| (?:up to|to|through|thru) "
    rf"| ?[-\u2010-\u2015~]\s?(?=[#a-z]))"
    rf"{_PREFIX}?([0-9]{{1,9}})\b",
    re.IGNORECASE,
)
_FILLER = re.compile(r"[\s,;&+<>\[\]{}*`.'\"-]|\band\b|\u2022", re.IGNORECASE)
_ONE_STEP = re.compile(rf"(?<![\w.]){_PREFIX}?<?({LABEL})", re.IGNORECASE)
_STRICT = re.compile(rf"#S({LABEL}|[0-9]{{1,99}})")
_DIGITS = re.compile(r"(?<![0-9.])[0-9]{1,99}")
_AND_OTHERS = re.compile(r"\band (?:the |all )?(?:previous|prior|earlier|above)", re.IGNORECASE)
_STARTS_WITH_NONE = re.compile(r"\W*(?:none|no|n/a)\b", re.IGNORECASE)
_SEPARATES = re.compile(r"[,;&+/|\n]|\b(?:and|or|then|plus)\b|^[\s*`'\"]*$", re.IGNORECASE)
_SPANS = re.compile(r"\bbetween\b|\.\.|\u2026|[0-9] ?[-\u2013][ \n][ \n]?#?S?[0-9]+\W*$", re.I)
_TACKED_ON = re.compile(
    r"#S[0-9]+(?!\.[0-9])\W{1,4}(?:and )?(?:S ?)?([0-9]{1,9})(?! ?\w|[-.:][0-9])"
)
_A_NUMBER_SOON = r"\s(?:\S+\s){0,6}?\S{0,9}[0-9]"
_DENIED = re.compile(
    rf"(?:{_DENIAL}){_A_NUMBER_SOON}|[0-9] ?(?:\.\.|\u2026| to | through )|[0-9][-\u2010-\u2015]#",
    re.IGNORECASE,
)
_OPEN_TO_READING = re.compile(
    rf"\b(?:or|maybe|to|through){_A_NUMBER_SOON}|[0-9]>?\s?(?:[-\u2013/]|\.\.)\s?\S{{0,9}}[0-9]",
    re.IGNORECASE,
)


def read_dependencies(text: str) -> list[Label] | None:
    """The steps in a dependency field, or None where it names no step and does not say none."""
    stated = _stated(text)
    core = _BRACKETED.sub(" ", stated)
    if _NOTHING.fullmatch(core):
        return [] if text and not mentioned_steps(stated) else None
    labels = [as_label(label) for label in _STRICT.findall(stated)]
    if only_names_steps(core) and not re.search("(?i)task|step", core):
        labels += map(as_label, _ONE_STEP.findall(core))
    return list(dict.fromkeys(labels + mentioned_steps(core))) or None


def only_names_steps(text: str) -> bool:
    """Whether a text is a list of steps, such as "1, #S2 and step 3", and no more."""
    rest, count = _ONE_STEP.subn("", _RANGE.sub(_spelt_out, text, _MOST_RANGES))
    return bool(count) and not _FILLER.sub("", rest)


def says_more(text: str, labels: list[Label]) -> bool:
    """Whether the wording qualifies the steps that were read, or may name others."""
    stated = _stated(text)
    core = _BRACKETED.sub(" ", stated)
    if _AND_OTHERS.search(core) or (labels and _DENIED.search(core)):
        return True
    if not labels:
        return False
    numbers = {int(digits) for label in labels for digits in _DIGITS.findall(str(label))}
    if REFERENCE.search(core):
        return not _is_a_plain_list(stated, core, numbers)
    unread = {int(digits) for digits in _DIGITS.findall(core)} - numbers
    added = set(mentioned_steps(stated)) - set(labels)
    return bool(unread or added or _OPEN_TO_READING.search(core.replace("\n", ",")))


def _is_a_plain_list(stated: str, core: str, numbers: set[int]) -> bool:
    """Words may stand around each `#S`, if they name no other step and deny none.

    The strict rules read each `#S` as needed, so "#S1 or #S2" waits for both.
    """
    found = list(_STRICT.finditer(core))
    listed = {*mentioned_steps(core), *map(as_label, _ONE_STEP.findall(core))}
    remarks = (remark[1:-1] for remark in _BRACKETED.findall(stated))
    return not (
        _STARTS_WITH_NONE.match(core)
        or _SPANS.search(core)
        or (found[1:] and re.search(_DENIAL, core, re.IGNORECASE))
        or any(not _SEPARATES.search(core[a.end() : b.start()]) for a, b in pairwise(found))
        or any(int(number) not in numbers for number in _TACKED_ON.findall(stated))
        or any(
            set(mentioned_steps(remark)) - listed
            and not (only_names_steps(remark) and REFERENCE.search(remark))
            for remark in remarks
        )
    )


def _stated(text: str) -> str:
    if len(text) <= _REMARKED_CHARACTERS:
        text = _DENYING_REMARK.sub(" ", text)
    return _RANGE.sub(_spelt_out, text, _MOST_RANGES)


def _spelt_out(span: re.Match[str]) -> str:
    first, last = int(span[1]), int(span[2])
    if not 0 < last - first <= LONGEST_RANGE:
        return span[0]
    return ", ".join(f"#S{number}" for number in range(first, last + 1))


def read_tool(text: str) -> str:
    name = text.strip("*`'\" ")
    return NO_TOOL if name.lower() in _SAYS_NONE else name


def read_arguments(text: str) -> dict[str, Any] | None:
    """The JSON object in a field, also in quotes, a fence or Python's spelling. None if none."""
    text = text.strip().strip("`").removeprefix("json").strip("`'\n ")
    if text.lower() in _SAYS_NONE:
        return {}
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = python_literal(text) or _json5(text)
    try:
        value = json.loads(json.dumps(value, allow_nan=False))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) and depth(value) <= MAX_DEPTH else None


def python_literal(text: str) -> Any:
    """The JSON value that a text spells in Python's way, or None."""
    with (
        suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),  # about escapes in the planner's strings
    ):
        return json.loads(json.dumps(ast.literal_eval(text)))
    return None


def _json5(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json5.loads(text) if len(text) <= _LENIENT_CHARACTERS else None
    return None


def depth(value: Any) -> int:
    levels, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        level = [
            item for held in level for item in (held.values() if isinstance(held, dict) else held)
        ]
        levels += 1
    return levels
