"""Telling a reply that broke off, as at a token limit, from one that ended."""

import re

from spin_dspy.plan.parse.written import WrittenStep
from spin_dspy.plan.problems import Problem

_LABELS = ("#task", "#agent", "#server", "#tool", "#args", "#dependency", "#expectedoutput")
_DANGLING = re.compile(r"(?:\w,| (?:an?|and|as|at|by|for|from|in|of|or|the|to|with))$")
_SENTENCE_ENDS = (".", "!", "?")


def cut_off(steps: list[WrittenStep], prose_after: list[str], lines: list[str]) -> Problem | None:
    """The problem, if the text ends inside the last of these steps or the one after it."""
    last = steps[-1]
    if len(prose_after) == 1 and _is_half_a_label(prose_after[0]):
        cause = "it ends in the middle of a label"
    elif prose_after:
        return None
    elif not last.text("expected_output") and _should_have_an_output(steps):
        cause = f"it ends inside step {len(steps)}"
    elif lines[-1].strip() and _ends_mid_sentence(steps, lines[-1].rstrip()):
        cause = f"it ends in the middle of step {len(steps)}'s expected output"
    else:
        return None
    line = len("\n".join(lines).rstrip().split("\n"))
    return Problem("PLAN_CUT_OFF", f"the reply was cut off: {cause}; write the whole plan", line)


def _is_half_a_label(line: str) -> bool:
    start = line.strip(" *").lower().rstrip("<>0123456789")
    return bool(start) and any(label.startswith(start) for label in _LABELS)


def _should_have_an_output(steps: list[WrittenStep]) -> bool:
    """A planner that gave no step an expected output has not broken off before the last one."""
    *earlier, last = steps
    return (
        not earlier
        or any("expected_output" in step.fields for step in steps)
        or not earlier[-1].fields.keys() <= last.fields.keys()
        or not last.text("depends_on")
    )


def _ends_mid_sentence(steps: list[WrittenStep], last_line: str) -> bool:
    """Only for a last line with no line break after it: a line break shows that it was finished."""
    output = steps[-1].text("expected_output")
    if not output or not last_line.endswith(output[-1]) or output.endswith(_SENTENCE_ENDS):
        return False
    if _DANGLING.search(output[-9:]) or output.count("(") > output.count(")"):
        return True
    # A planner that ends all else with a full stop would have ended this with one.
    others = [step.task.text for step in steps] + [s.text("expected_output") for s in steps[:-1]]
    return len(steps) > 1 and output[-1].isalnum() and all(text.endswith(".") for text in others)
