"""Finding each copy of a plan in a planner's reply, in any dialect, faults and all."""

import re

from spin_dspy.plan.parse.fields import scan
from spin_dspy.plan.parse.json_form import read_json
from spin_dspy.plan.parse.written import Copy
from spin_dspy.plan.problems import Problem

_HEADER = re.compile(
    r"\s{0,99}Question:.*?^Plan:[ \t]*\n?", re.DOTALL | re.MULTILINE | re.IGNORECASE
)
_END_OF_REASONING = re.compile(r"</think>|assistantfinal|<\|channel\|>final<\|message\|>")
_STARTS_AS_JSON = re.compile(r"\s*(?:\{\s*\"|\[\s*\{)")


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
    """The drafts in a model's reasoning, and the copies of the plan in its answer."""
    header, reply = split_header(text)
    reasoning_end = 0 if is_json(reply) else _reasoning_end(reply)
    reasoning, answer = reply[:reasoning_end], reply[reasoning_end:]
    # Blank lines stand in for what comes before, so that line numbers stay the file's.
    drafts = scan(("\n" * header.count("\n") + reasoning).split("\n"))
    answer = "\n" * (header + reasoning).count("\n") + answer
    if is_json(answer) and (copies := read_json(answer)):
        return drafts, copies
    copies = scan(answer.split("\n")) or read_json(answer)
    if not reasoning and reply.lstrip().startswith("<think>"):
        message = "the reply was cut off: it ends inside its reasoning; write the whole plan"
        for copy in copies:
            copy.cut_off = Problem("PLAN_CUT_OFF", message, answer.rstrip().count("\n") + 1)
    return drafts, copies


def _reasoning_end(reply: str) -> int:
    """Where a reasoning model's answer starts. A step that only quotes the marker is not that."""
    if not (marker := _END_OF_REASONING.search(reply)):
        return 0
    in_a_field = reply.startswith("#", reply.rfind("\n", 0, marker.start()) + 1)
    plan_follows = re.compile("#Task<?1>?[:*]").search(reply, marker.end())
    return marker.end() if plan_follows or not in_a_field else 0
