"""Finding each copy of a plan in a planner's reply, in any form, faults and all."""

import re
from itertools import pairwise

from spin_dspy.plan.parse.fields import scan
from spin_dspy.plan.parse.structured import read_structured
from spin_dspy.plan.parse.written import Copy
from spin_dspy.plan.problems import InvalidPlan, Problem

_HEADER = re.compile(
    r"\s{0,99}Question:.*?^Plan:[ \t]*\n?", re.DOTALL | re.MULTILINE | re.IGNORECASE
)
_STARTS_AS_JSON = re.compile(r"\s*(?:\{\s*\"|\[\s*\{)")
_THOUGHT = r"(?:\w{1,9}:)?(?:think|thinking|thoughts?|reasoning|scratch_?pad)"
_ASIDE = rf"{_THOUGHT}|analysis|reflection|draft|example|(?:user_?)?(?:query|question|request)|user"
_OPENS = r"^[ \t]{0,9}[<\[\u25c1]\|?(?:begin_of_|start_)?"
_CLOSES = r"[<\[\u25c1](?:/|\|end_(?:of_)?)"
_TAG_END = r"\|?[>\]\u25b7]"
_OPENER = re.compile(rf"{_OPENS}({_ASIDE}){_TAG_END}", re.IGNORECASE | re.MULTILINE)
_STILL_THINKING = re.compile(rf"\s*{_OPENS}{_THOUGHT}{_TAG_END}", re.IGNORECASE | re.MULTILINE)
# A chat template may hold the opening tag, so that the reply has only the closing one.
_END_OF_REASONING = re.compile(
    rf"{_CLOSES}{_THOUGHT}{_TAG_END}|assistantfinal|<\|channel\|>final<\|message\|>"
    r"|\.\.\.done thinking\.",
    re.IGNORECASE,
)
_WRAPPER = re.compile(
    r"^[^#\"\n<]{0,200}<((?:final_)?(?:plan|answer|output))>(?!\s{0,99}<)", re.IGNORECASE | re.M
)


def plain_lines(text: str) -> str:
    """The text without a byte order mark, and with one kind of line break."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def split_header(text: str) -> tuple[str, str]:
    """A saved plan file's `Question:` and `Plan:` lines, and the reply after them."""
    text = plain_lines(text)
    match = _HEADER.match(text)
    return (match[0], text[match.end() :]) if match else ("", text)


def is_json(reply: str) -> bool:
    return bool(_STARTS_AS_JSON.match(reply))


def read_copies(text: str) -> tuple[list[Copy], list[Copy]]:
    """The copies of a plan that cannot stand as the answer, and those that can."""
    reasoning, answer = split_reasoning(text)
    drafts, copies = scan(reasoning.split("\n")), scan(answer.split("\n"))
    has_fields = any(step.fields for copy in copies for step in copy.steps)
    try:
        in_rows = read_structured(answer)
    except InvalidPlan:
        if not has_fields or is_json(answer):
            raise
        in_rows = []
    if in_rows and (is_json(answer) or not has_fields):
        lines = answer.split("\n")
        copies = [copy for copy in copies if lines[copy.line - 1].startswith("#Task")]
        copies = sorted(in_rows + copies, key=lambda copy: copy.line)
    elif in_rows:
        # Rows among lines such as "#Task1: ..." are arguments.
        final = copies[-1].steps[-1]
        last = max(final.line(name) or 0 for name in ("task", *final.fields))
        before = [copy for copy in in_rows if copy.line < copies[0].line]
        copies = before + copies + [copy for copy in in_rows if copy.line > last]
    for before_it, copy in reversed(list(pairwise(copies))):
        if copy.in_rows != before_it.in_rows:  # each form's reader took the other's text for prose
            earlier = set(before_it.introduction)
            copy.introduction[:] = [line for line in copy.introduction if line not in earlier]
    if _STILL_THINKING.match(answer):
        message = "the reply was cut off: it ends inside its reasoning; write the whole plan"
        for copy in copies:
            copy.cut_off = Problem("PLAN_CUT_OFF", message, answer.rstrip().count("\n") + 1)
    return drafts, copies


def split_reasoning(text: str) -> tuple[str, str]:
    """A model's reasoning and what it quotes, and its answer.

    In each, blank lines stand in for the rest, so that line numbers stay the file's.
    """
    header, reply = split_header(text)
    reasoning, answer = [_blank(header)], [_blank(header)]
    position = 0
    for start, inside, closer, end in _asides(reply):
        reasoning += [_blank(reply[position:inside]), reply[inside:closer]]
        answer += [reply[position:start], _blank(reply[start:end])]
        position = end
    rest = "".join([*answer, reply[position:]])
    if (wrapper := _WRAPPER.search(rest)) and f"</{wrapper[1]}>" in rest:
        rest = re.sub(rf"(?m)^[^#\"\n<]*<{wrapper[1]}>", "", rest).replace(f"</{wrapper[1]}>", "")
        rest += "\n"  # The closing tag showed that the last line was whole.
    return "".join(reasoning), rest


def _blank(text: str) -> str:
    return "\n" * text.count("\n")


def _asides(reply: str) -> list[tuple[int, int, int, int]]:
    """Where each block of reasoning starts, its text starts, its text ends and it ends."""
    spans, position, unclosed = [], 0, set()
    if (marker := _END_OF_REASONING.search(reply)) and not _OPENER.search(reply, 0, marker.start()):
        # A step that only quotes the marker does not end any reasoning.
        before = reply[reply.rfind("\n", 0, marker.start()) + 1 : marker.start()]
        in_a_field = before.startswith("#")
        in_a_string = is_json(reply) and before.replace('\\"', "").count('"') % 2
        plan_follows = re.compile("#Task<?1>?[:*]").search(reply, marker.end())
        if not in_a_string and (plan_follows or not in_a_field):
            spans.append((0, 0, *marker.span()))
            position = marker.end()
    while opener := _OPENER.search(reply, position):
        name, position = opener[1].lower(), opener.end()
        closing = re.compile(rf"{_CLOSES}{name}{_TAG_END}", re.IGNORECASE)
        if name not in unclosed and (closer := closing.search(reply, position)):
            spans.append((*opener.span(), *closer.span()))
            position = closer.end()
        else:
            unclosed.add(name)
    return spans
