"""The value of one field: dependencies, a tool or arguments, however the planner put it."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

import json5

from spin_dspy.plan.references import LABEL, LONGEST_RANGE, Label, as_label, mentioned_steps
from spin_dspy.plan.steps import NO_TOOL

MAX_DEPTH = 50
_MOST_RANGES = 20  # in one field; any more are left unread, and so refused
_LENIENT_CHARACTERS = 2_000  # of arguments: the JSON5 parser is slow
_SAYS_NONE = ("", "none", "null", "n/a")
REFERENCE = re.compile(r"#S([0-9]{1,99})")
_BRACKETED = re.compile(r"\([^()]{0,500}\)")
_DENIAL = (
    r"\b(?:not|no need|without|except|unless|unlike|before|independent(?:ly)?|parallel|alongside"
    r"|concurrent(?:ly)?|simultaneous(?:ly)?|same time)\b|n.t\b"
)
# "(runs alongside #S1)" and "; not #S2" say what a step does not need.
_DENYING_REMARK = re.compile(
    rf"\((?=[^()]{{0,500}}?(?:{_DENIAL}))[^()]{{0,500}}\)"
    rf"|(?:[,;.\u2013\u2014]| - | but )[^,;#(0-9]{{0,60}}(?:{_DENIAL})[^,;]{{0,200}}$",
    re.IGNORECASE,
)
_NOTHING = re.compile(
    r"\W*(?:(?:none|null|nil|n/?a|no|nothing|no dependenc(?:y|ies)|1(?<=-1))\W*)?", re.IGNORECASE
)
_PREFIX = r"(?:#[STE]|#?(?:task|step)s?[ _]?|S|\$\{?|#)"
_RANGE = re.compile(
    rf"(?<![\w#]){_PREFIX}?([0-9]{{1,9}})"
    rf"(?:[-\u2010-\u2015]|\.\.\.?|\u2026| (?:to|through|thru) | ?[-\u2010-\u2015~] ?(?=[#a-z]))"
    rf"{_PREFIX}?([0-9]{{1,9}})\b",
    re.IGNORECASE,
)
_FILLER = re.compile(r"[\s,;&+<>\[\]{}*`.'\"-]|\band\b|\u2022", re.IGNORECASE)
_ONE_STEP = re.compile(rf"(?<![\w.]){_PREFIX}?<?({LABEL})", re.IGNORECASE)
_STRICT = re.compile(rf"#S({LABEL}|[0-9]{{1,99}})")
_DIGITS = re.compile(r"(?<![0-9.])[0-9]{1,99}")
_AND_OTHERS = re.compile(r"\band (?:the |all )?(?:previous|prior|earlier|above)", re.IGNORECASE)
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
    if REFERENCE.search(core) or not labels:
        return False  # The strict rules read each #S as needed, so "#S1 or #S2" waits for both.
    numbers = {int(digits) for label in labels for digits in _DIGITS.findall(str(label))}
    unread = {int(digits) for digits in _DIGITS.findall(core)} - numbers
    added = set(mentioned_steps(stated)) - set(labels)
    return bool(unread or added or _OPEN_TO_READING.search(core.replace("\n", ",")))


def _stated(text: str) -> str:
    return _RANGE.sub(_spelt_out, _DENYING_REMARK.sub(" ", text), _MOST_RANGES)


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
