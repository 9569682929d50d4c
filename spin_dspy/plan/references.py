"""How one step refers to another, in our spelling or another planner's.

A text is a task or an expected output. Any other value is the arguments of a call. Where `query`
is given, a token that it holds, as in "pump #S12", is literal.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

StepLabel = int | str  # the number that a planner gave a step: 2, "2a" or "2.1"


class Kind(Enum):
    """How sure it is that a token means a step. Only the first two are ever renumbered."""

    PLACEHOLDER = auto()  # `{step_2}`, "the output of step 2": there must be such a step
    MENTION = auto()  # "task 2", `#S2`: a step if an earlier one has that number
    UNCLEAR = auto()  # "step2.csv": the step may be needed, but the text may be literal
    LITERAL = auto()  # `awk '{print $2}'`, a price, or a token of the query


@dataclass(frozen=True, slots=True)
class Reference:
    """`span` is where the token's numbers stand in its text."""

    kind: Kind
    token: str
    labels: list[StepLabel]
    span: tuple[int, int]

    @property
    def is_fixed(self) -> bool:
        return self.kind in (Kind.UNCLEAR, Kind.LITERAL)


LABEL = r"[0-9]{1,9}(?:[a-z](?![a-z0-9])|\.[0-9]{1,3})?(?![0-9])"
LONGEST_RANGE = 10_000
_NUMBER = r"[0-9]{1,9}(?![0-9])"
_WORD = r"(?:#[ST]|(?<![a-z_])#?(?:task|step)[\s_]?#?|#ExpectedOutput)<?"
_SEVERAL = rf"{LABEL}(?:(?:,\s?|,?\s(?:and|or|&|to|through)\s|[-\u2013]){LABEL})*"
# Each spelling has one group, which holds its numbers. `_kind` says what each form means.
_SPELLINGS = (
    ("value", rf"^#S<?({LABEL})>?$"),
    ("ours", rf"#S<?({LABEL})"),
    ("braces", rf"\$\{{({_NUMBER})\}}"),
    ("placeholder", rf"(?:\$\{{|\{{\{{) ?({_NUMBER})(?=[ .\[}}])"),  # {{1.output}}
    (
        "placeholder",
        rf"(?:[{{<](?:[\w ]{{0,60}}[_. ])?|\$)(?:step|task)s?[_ .\[-]?({_NUMBER}(?:[a-z]\b)?)"
        r"(?! ?/>)",  # but not the component <Step2 />
    ),
    ("placeholder", rf"(?:\{{ ?|\$)(?:output|result|res|out)s?[_.\[]?({_NUMBER})"),
    ("placeholder", rf"\{{ ?(?:[STE]|(?:step|task)s\[['\"])({_NUMBER})(?=[ .\[}}'\"])"),  # {S1}
    ("placeholder", rf"<(?:GENERATED|resource)>-({_NUMBER})"),
    ("placeholder", rf"\b(?:output|result)s?[ _](?:of|from)[ _]{_WORD}({LABEL})"),
    ("placeholder", rf"{_WORD}({_NUMBER})(?=[._](?:output|result))"),
    ("placeholder", rf"\bfrom step ({LABEL})(?! of (?!the plan)| to |[-\u2013][0-9])"),
    ("tag", rf"#T<?({LABEL})"),
    ("rewoo", r"(?-i:#E([0-9]{1,2})\b)"),
    ("value", r"^(?:\{|\$[ST]|\[?step[ _]?)([0-9]{1,3})[}\]]?$"),
    ("value", r"^\$([0-9]{1,4})(?=\.[a-z_]|\[)"),
    ("words", rf"{_WORD}({LABEL})(?! of (?!the plan))"),
    ("words", rf"\b(?:tasks|steps)\s({_SEVERAL})"),
    ("dollar", r"(?<![\w$])\$([0-9]{1,4})(?![\w/]|[.,][0-9])"),
)
# Looking for the start of any spelling first makes a long text much quicker to search.
_START = r"(?=[#${<\[]|step|task|output|result|from step)"
_REFERENCE = re.compile(f"{_START}(?:{'|'.join(p for _, p in _SPELLINGS)})", re.IGNORECASE)
_LABELS = re.compile(rf"({LABEL})(?:(?:[-\u2013]| to | through )({_NUMBER}))?", re.IGNORECASE)
_LEAD_IN = re.compile(r".*\b(?:of|from) ", re.IGNORECASE)
_A_TICKET = re.compile(r"[a-z,] [A-Z]\w+ task$")  # a name stands before it: "Close Jira task 2"
_A_WORD = re.compile(r"(?<![\w.])[^\W\d]")
_ONLY_PROSE = re.compile(r"[\w\s$.,?]*")
_JOINED = re.compile(r"[._/\\-][^\W\d]| ?/>")  # the rest of a path, a name or a tag
_ABOUT_MONEY = re.compile("price|cost|budget|fee|usd|amount", re.IGNORECASE)
# Stand-ins for an output that do not say, by our numbers, which step's.
_IN_BRACKETS = re.compile(r"<[^<>\"/]+>")
_FROM_ZERO = re.compile(r"(?:<node-|\$\$PREV\[)([0-9]{1,9})")
_PREVIOUS = re.compile(
    r"\b(?:previous|preceding)[ _](?:step|task)(?![a-z])"
    r"|[{<$]prev(?:ious)?(?:_output|_result)?[}>.]",
    re.IGNORECASE,
)


def as_label(text: str) -> StepLabel:
    return int(text) if text.isdigit() else text.lower()


def label_order(label: StepLabel) -> tuple[int, int, str]:
    """A key that sorts 2 before "2a", "2b" and 10."""
    number, rest = re.split(r"(?<=\d)(?!\d)", str(label), maxsplit=1)
    return int(number), len(rest), rest


def references(value: Any, query: str = "") -> list[Reference]:
    """Each token in a text, or in arguments, that may name a step."""
    return [found for key, text in _texts(value) for found in _references(text, key, query)]


def mentioned_steps(value: Any, query: str = "") -> list[StepLabel]:
    """The steps that a text or arguments may name, in order."""
    found = references(value, query)
    return [label for each in found if each.kind is not Kind.LITERAL for label in each.labels]


def placeholders(value: Any, query: str = "") -> list[StepLabel]:
    """The steps that a text or arguments cannot be understood without."""
    found = references(value, query)
    return [label for each in found if each.kind is Kind.PLACEHOLDER for label in each.labels]


def counted_from_zero(args: Any) -> list[int]:
    """The numbers in `<node-0>` and `$$PREV[0]`, which most planners count from 0."""
    return [int(number) for _, text in _texts(args) for number in _FROM_ZERO.findall(text)]


def names_the_previous_step(value: Any) -> bool:
    return any(_PREVIOUS.search(text) for _, text in _texts(value))


def awaits_an_output(args: Any, depends_on: Collection[int], query: str = "") -> bool:
    """Whether arguments may still hold a stand-in for an output, and so are not for a tool yet."""
    for key, text in _texts(args):
        if "<node-" in text or "$$PREV" in text or _PREVIOUS.match(text):
            return True
        if depends_on and _IN_BRACKETS.fullmatch(text) and text not in query:
            return True
        # "The age of $1" may await step 1. In a command or in SQL, `$1` is the program's own.
        is_prose = _ONLY_PROSE.fullmatch(text)
        for found in _references(text, key, query):
            may_stand_in = found.kind is not Kind.LITERAL or is_prose
            is_an_input = found.token[0] in "$#" and found.labels[0] in depends_on
            if found.kind is Kind.PLACEHOLDER or (may_stand_in and is_an_input):
                return True
    return False


def rewrite_references(value: Any, numbers: Mapping[Any, int], query: str = "") -> Any:
    """Replace old step numbers with new ones, but not in a token that may be literal."""

    def renumber(label: re.Match[str]) -> str:
        old = as_label(label[0])
        return label[0] if numbers.get(old, old) == old else str(numbers[old])

    def rewrite(key: str | None, text: str) -> str:
        pieces, position = [], 0
        for found in _references(text, key, query):
            if not found.is_fixed:
                start, end = found.span
                pieces += [text[position:start], re.sub(f"(?i){LABEL}", renumber, text[start:end])]
                position = end
        return "".join(pieces) + text[position:]

    return map_texts(value, rewrite) if numbers else value


def map_texts(value: Any, change: Callable[[str | None, str], Any], key: str | None = None) -> Any:
    """A text, or a JSON value, with each text in it replaced by `change(its key, text)`."""
    if isinstance(value, list | tuple):
        items = [map_texts(item, change, key or "") for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {name: map_texts(item, change, str(name)) for name, item in value.items()}
    return change(key, value) if isinstance(value, str) else value


def _texts(value: Any) -> list[tuple[str | None, str]]:
    """Each text in a value, with the key that it stands under. A bare text has none."""
    found: list[tuple[str | None, str]] = []
    map_texts(value, lambda key, text: found.append((key, text)))
    return found


def _references(text: str, key: str | None, query: str) -> Iterator[Reference]:
    has_words = bool(_A_WORD.search(text))
    for match in _REFERENCE.finditer(text):
        group = match.lastindex or 0
        kind = _kind(_SPELLINGS[group - 1][0], match, key, has_words)
        if _holds(query, match[0]):
            kind = Kind.LITERAL
        elif kind is Kind.PLACEHOLDER and _holds(query, _LEAD_IN.sub("", match[0])):
            kind = Kind.UNCLEAR  # "the output of #S2", where the query is about pump #S2
        yield Reference(kind, match[0], _labels(match[group]), match.span(group))


def _kind(form: str, match: re.Match[str], key: str | None, has_words: bool) -> Kind:
    text, in_arguments = match.string, key is not None
    if form == "value":
        return Kind.PLACEHOLDER if in_arguments else Kind.MENTION
    if form == "rewoo":  # in a sentence it may be an error code
        return Kind.PLACEHOLDER if in_arguments else Kind.UNCLEAR
    if form == "tag":  # "#T2" is as likely a tank as a task
        return Kind.UNCLEAR if in_arguments else Kind.LITERAL
    if form == "braces":  # among words it may be a shell's
        return Kind.UNCLEAR if has_words else Kind.PLACEHOLDER
    if form == "dollar":
        is_literal = key is None or _ABOUT_MONEY.search(key) or has_words
        return Kind.LITERAL if is_literal else Kind.MENTION
    if form == "words":
        if _A_TICKET.search(text, max(match.start() - 40, 0), match.start() + len("task")):
            return Kind.LITERAL
        is_joined = _JOINED.match(text, match.end()) or text.endswith(("/", "-"), 0, match.start())
        return Kind.UNCLEAR if in_arguments or is_joined else Kind.MENTION
    return Kind.MENTION if form == "ours" else Kind.PLACEHOLDER


def _holds(query: str, token: str) -> bool:
    return bool(query and re.search(rf"{re.escape(token)}(?![0-9])", query, re.IGNORECASE))


def _labels(numbers: str) -> list[StepLabel]:
    found: list[StepLabel] = []
    for first, last in _LABELS.findall(numbers):
        if first.isdigit() and last and 0 < int(last) - int(first) <= LONGEST_RANGE:
            found += range(int(first), int(last) + 1)
        else:
            found += map(as_label, filter(None, (first, last)))
    return found
