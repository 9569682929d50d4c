"""How one step refers to another, in our spelling or another planner's.

A placeholder, such as `{step_2}` or "the output of step 2", can only mean a step. A mention, such
as "task 2", may be a ticket's number. `$2` may be a price.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

Label = int | str  # the number that a planner gave a step: 2, "2a" or "2.1"

LABEL = r"[0-9]{1,9}(?:[a-z](?![a-z0-9])|\.[0-9]{1,3})?(?![0-9])"
LONGEST_RANGE = 200
_NUMBER = r"[0-9]{1,9}(?![0-9])"
_WORD = r"(?:#[ST]|(?<![a-z_])#?(?:task|step)[\s_]?#?|#ExpectedOutput)<?"
# Each pattern's groups hold the numbers.
_PLACEHOLDERS = (
    rf"#S<?({LABEL})",
    rf"(?:\$\{{|\{{\{{) ?({_NUMBER})(?=[ .\[}}])",  # ${1}, {{1.output}}
    rf"(?:[{{<](?:[\w ]{{0,60}}[_. ])?|\$)(?:step|task)s?[_ .\[-]?({_NUMBER}(?:[a-z]\b)?)",
    rf"(?:\{{ ?|\$)(?:output|result|res|out)s?[_.\[]?({_NUMBER})",
    rf"\{{ ?(?:[STE]|(?:step|task)s\[['\"])({_NUMBER})(?=[ .\[}}'\"])",  # {S1}, {{ tasks['1'] }}
    rf"<(?:GENERATED|resource)>-({_NUMBER})",
    rf"\b(?:output|result)s?[ _](?:of|from)[ _]{_WORD}({LABEL})",
    rf"{_WORD}({_NUMBER})(?=[._](?:output|result))",
    rf"\bfrom step ({LABEL})(?! of (?!the plan)| to |[-\u2013][0-9])",
)
# In a sentence, ReWOO's #E1 may be an error code. The rest are an argument's whole value.
_IN_A_VALUE = (
    r"(?-i:#E([0-9]{1,2})\b)",
    r"^(?:\{|\$[ST]|\[?step[ _]?)([0-9]{1,3})[}\]]?$",
    r"^\$([0-9]{1,4})(?=\.[a-z_]|\[)",
)
_MENTIONS = (
    rf"{_WORD}({LABEL})(?! of (?!the plan))",
    rf"\b(?:tasks|steps)\s({LABEL}(?:(?:,\s?|,?\s(?:and|or|&|to|through)\s|[-\u2013]){LABEL})*)",
)
_PLACEHOLDER = re.compile("|".join(_PLACEHOLDERS), re.IGNORECASE)
_IN_ARGUMENTS = re.compile("|".join((*_PLACEHOLDERS, *_IN_A_VALUE)), re.IGNORECASE)
_REFERENCE = re.compile("|".join((*_PLACEHOLDERS, *_IN_A_VALUE, *_MENTIONS)), re.IGNORECASE)
_LABELS = re.compile(rf"({LABEL})(?:(?:[-\u2013]| to | through )({_NUMBER}))?", re.IGNORECASE)
_DOLLAR = re.compile(r"(?<![\w$])\$([0-9]{1,4})(?![\w/]|[.,][0-9])")
_ABOUT_MONEY = re.compile("price|cost|budget|fee|usd", re.IGNORECASE)
# Stand-ins for an output that do not say, by our numbers, which step's.
_UNNUMBERED = re.compile(r"^<[^<>\"]+>$|<node-[0-9]|\$\$PREV")
_FROM_ZERO = re.compile(r"(?:<node-|\$\$PREV\[)([0-9]{1,9})")
_PREVIOUS = re.compile(
    r"\b(?:previous|preceding)[ _](?:step|task)(?![a-z])"
    r"|[{<$]prev(?:ious)?(?:_output|_result)?[}>.]",
    re.IGNORECASE,
)


def as_label(text: str) -> Label:
    return int(text) if text.isdigit() else text.lower()


def label_order(label: Label) -> tuple[int, int, str]:
    """A key that sorts 2 before "2a", "2b" and 10."""
    number, rest = re.split(r"(?<=\d)(?!\d)", str(label), maxsplit=1)
    return int(number), len(rest), rest


def mentioned_steps(text: str) -> list[Label]:
    """The steps that a text names in any way but as `$2`, in order."""
    return _labels(_REFERENCE, text)


def placeholders(value: Any) -> list[Label]:
    """The steps that a task, or the arguments of a call, cannot be understood without."""
    pattern = _PLACEHOLDER if isinstance(value, str) else _IN_ARGUMENTS
    return [label for _, text in _texts(value) for label in _labels(pattern, text)]


def argument_steps(args: Any, declared: Collection[Label] | None) -> list[Label]:
    """The steps that arguments name in any way.

    `$2` names one if the step is `declared` to depend on it. In an argument that is not about
    money, it also does if it stands among no words, or if the plan declares no dependencies.
    """
    found = []
    for key, text in _texts(args):
        found += mentioned_steps(text)
        among_words = re.search(r"(?<![\w.])[^\W\d]", text)
        is_likely = (declared is None or not among_words) and not _ABOUT_MONEY.search(key)
        dollars = map(int, _DOLLAR.findall(text))
        found += [number for number in dollars if number in (declared or ()) or is_likely]
    return found


def counted_from_zero(args: Any) -> list[int]:
    """The numbers in `<node-0>` and `$$PREV[0]`, which most planners count from 0."""
    return [int(number) for _, text in _texts(args) for number in _FROM_ZERO.findall(text)]


def names_the_previous_step(value: Any) -> bool:
    return any(_PREVIOUS.search(text) for _, text in _texts(value))


def awaits_an_output(args: Any, depends_on: Collection[int]) -> bool:
    """Whether arguments still hold a stand-in for an output, so that no tool may be given them."""
    return any(
        _IN_ARGUMENTS.search(text)
        or _UNNUMBERED.search(text)
        or _PREVIOUS.match(text)
        or any(int(number) in depends_on for number in _DOLLAR.findall(text))
        for _, text in _texts(args)
    )


def rewrite_references(
    value: Any, numbers: Mapping[Any, int], dollars: Collection[Label] = ()
) -> Any:
    """Replace old step numbers with new ones, and `$2` too if 2 is among `dollars`."""

    def renumber(label: re.Match[str]) -> str:
        old = as_label(label[0])
        return label[0] if numbers.get(old, old) == old else str(numbers[old])

    def rewrite(match: re.Match[str]) -> str:
        start, end = match.span(match.lastindex or 0)
        is_done = match.re is _DOLLAR and _REFERENCE.match(match.string, match.start())
        if is_done or (match.re is _DOLLAR and int(match[1]) not in dollars):
            return match[0]
        labels = re.sub(LABEL, renumber, match.string[start:end], flags=re.IGNORECASE)
        return match.string[match.start() : start] + labels + match.string[end : match.end()]

    return map_texts(value, lambda text: _DOLLAR.sub(rewrite, _REFERENCE.sub(rewrite, text)))


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A text, or a JSON value, with each text in it changed."""
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    if isinstance(value, dict):
        return {key: map_texts(item, change) for key, item in value.items()}
    return change(value) if isinstance(value, str) else value


def _labels(pattern: re.Pattern[str], text: str) -> list[Label]:
    found: list[Label] = []
    for match in pattern.finditer(text):
        for first, last in _LABELS.findall(match[match.lastindex or 0]):
            if first.isdigit() and last and 0 < int(last) - int(first) <= LONGEST_RANGE:
                found += range(int(first), int(last) + 1)
            else:
                found += map(as_label, filter(None, (first, last)))
    return found


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each text in a JSON value, with the key that it stands under."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _texts(item, str(name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item, key)
