"""The value of one field: dependencies, a tool or arguments, however the planner put it."""

import ast
import json
import re
import warnings
from typing import Any

from spin_dspy.plan.references import mentioned_steps
from spin_dspy.plan.steps import NO_TOOL

MAX_DEPTH = 50
_SAYS_NONE = ("", "none", "null", "n/a")
REFERENCE = re.compile(r"#S([0-9]{1,99})")
_COMMENT = re.compile(r"\([^()]{0,500}\)")
_NOTHING = re.compile(
    r"\W*(?:(?:none|null|nil|n/?a|no|nothing|no dependenc(?:y|ies))\W*)?", re.IGNORECASE
)
_BARE_NUMBERS = re.compile(r"(?:[\s,;&#<>\[\]*`.]|and|S|[0-9])+", re.IGNORECASE)
_DIGITS = re.compile(r"(?<![0-9.])[0-9]{1,99}")
_AND_OTHERS = re.compile(r"\band (?:the |all )?(?:previous|prior|earlier|above)", re.IGNORECASE)
_OPEN_TO_READING = re.compile(
    r"\b(?:or|not|except|unless|maybe|to|through|before|independent(?:ly)?|parallel)"
    r"\s(?:\S+\s){0,6}?\S{0,9}[0-9]"
    r"|[0-9]>?\s?(?:[-\u2013/]|\.\.)\s?\S{0,9}[0-9]",
    re.IGNORECASE,
)


def read_dependencies(text: str) -> list[int] | None:
    """The numbers in a dependency field, or None where it names no step and does not say none."""
    core = _COMMENT.sub(" ", text)
    numbers = [int(number) for number in REFERENCE.findall(text)]
    if _BARE_NUMBERS.fullmatch(core):
        numbers += [int(number) for number in _DIGITS.findall(core)]
    numbers += mentioned_steps(core)
    if numbers:
        return list(dict.fromkeys(numbers))
    return [] if text and _NOTHING.fullmatch(core) and not mentioned_steps(text) else None


def says_more(text: str, numbers: list[int]) -> bool:
    """Whether the wording qualifies the steps that were read, or may name others."""
    core = _COMMENT.sub(" ", text)
    unread = {int(digits) for digits in _DIGITS.findall(core)} - set(numbers)
    added = set(mentioned_steps(text)) - set(numbers)
    return bool(_OPEN_TO_READING.search(core) or unread or added or _AND_OTHERS.search(core))


def read_tool(text: str) -> str:
    name = text.strip("*`'\" ")
    return NO_TOOL if name.lower() in _SAYS_NONE else name


def read_arguments(text: str) -> dict[str, Any] | None:
    """The JSON object in a field, also in quotes, a fence or Python's spelling. None if none."""
    text = text.strip().strip("`").removeprefix("json").strip("`'\n ")
    if text.lower() in _SAYS_NONE:
        return {}
    for parse in (json.loads, _python_literal):
        try:
            value = json.loads(json.dumps(parse(text), allow_nan=False))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
        return value if isinstance(value, dict) and _depth(value) <= MAX_DEPTH else None
    return None


def _python_literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # about escapes in the planner's strings
        return ast.literal_eval(text)


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        level = [
            item for held in level for item in (held.values() if isinstance(held, dict) else held)
        ]
        depth += 1
    return depth
