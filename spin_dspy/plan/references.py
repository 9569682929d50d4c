"""How one step mentions another: `#S2`, `Task 2`, `steps 1 and 2`, `{step_2}`."""

import re
from collections.abc import Mapping
from typing import Any

_NUMBER = r"[0-9]{1,9}(?![0-9]|\.[0-9])"
_MENTION = re.compile(
    rf"(?:#[ST]|(?<![a-z_])(?:task|step)[\s_]?#?|#ExpectedOutput)<?{_NUMBER}"
    rf"|\b(?:tasks|steps)\s{_NUMBER}(?:(?:,\s?|,?\s(?:and|or|&)\s){_NUMBER})*",
    re.IGNORECASE,
)
_DIGITS = re.compile("[0-9]+")


def mentioned_steps(text: str) -> list[int]:
    """The step numbers in a text, in order."""
    return [int(n) for mention in _MENTION.findall(text) for n in _DIGITS.findall(mention)]


def rewrite_references(value: Any, numbers: Mapping[int, int]) -> Any:
    """Replace old step numbers with new ones in a text, or in every text of a JSON value."""

    def rewrite_number(digits: re.Match[str]) -> str:
        old = int(digits[0])
        return digits[0] if numbers.get(old, old) == old else str(numbers[old])

    if isinstance(value, str):
        return _MENTION.sub(lambda mention: _DIGITS.sub(rewrite_number, mention[0]), value)
    if isinstance(value, list):
        return [rewrite_references(item, numbers) for item in value]
    if isinstance(value, dict):
        return {key: rewrite_references(item, numbers) for key, item in value.items()}
    return value
