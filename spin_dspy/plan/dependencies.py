"""What a step depends on, however the planner put it."""

import re
from collections import defaultdict
from collections.abc import Sequence

from spin_dspy.plan.problems import quoted
from spin_dspy.plan.references import mentioned_steps
from spin_dspy.plan.written import Findings, WrittenStep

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


def _says_more(text: str, numbers: list[int]) -> bool:
    """Whether the wording qualifies the steps that were read, or may name others."""
    core = _COMMENT.sub(" ", text)
    unread = {int(digits) for digits in _DIGITS.findall(core)} - set(numbers)
    added = set(mentioned_steps(text)) - set(numbers)
    return bool(_OPEN_TO_READING.search(core) or unread or added or _AND_OTHERS.search(core))


class Numbering:
    """Which step a number means, in a plan whose tasks may be numbered wrongly."""

    def __init__(self, steps: Sequence[WrittenStep]) -> None:
        labels = [step.label for step in steps]
        labels_say_nothing = len(steps) > 1 and len(set(labels)) == 1
        self.positions: dict[int, list[int]] = defaultdict(list)
        for position, label in enumerate(labels, 1):
            self.positions[position if label is None or labels_say_nothing else label].append(
                position
            )
        self._has_doubles = len(self.positions) < len(steps)

    def unique(self) -> dict[int, int]:
        return {label: found[0] for label, found in self.positions.items() if len(found) == 1}

    def resolve(self, step: WrittenStep, position: int, findings: Findings) -> list[int]:
        """The positions of the steps that this one needs."""
        line, name = step.line("depends_on"), f"step {position}"
        texts = [field.text for field in step.fields.get("depends_on", ())] or [""]
        written = quoted(" / ".join(texts))
        numbers, *others = map(read_dependencies, texts)
        if numbers is None and position == 1 and not texts[0]:
            findings.change("DEPENDENCY_REWRITTEN", "step 1 gave no dependency, so has none", line)
            return []
        if numbers is None:
            message = f"{name}'s dependency {written} is neither None nor steps such as #S1"
            findings.problem("DEPENDENCY_FORMAT_INVALID", message, line)
            return []
        # The strict rules read each #S as needed, so only looser wording is open to doubt.
        loose = not REFERENCE.search(texts[0]) and _says_more(texts[0], numbers)
        if loose or any(other != numbers for other in others):
            message = f"{name}'s dependency {written} can be read in two ways; list each step"
            findings.problem("DEPENDENCY_AMBIGUOUS", message, line)
            return []
        needs = self._positions_of(numbers, position, line, findings)
        if re.split(r"[,\s]+", texts[0]) != ([f"#S{need}" for need in needs] or ["None"]):
            now = ", ".join(f"#S{need}" for need in needs) or "None"
            findings.change(
                "DEPENDENCY_REWRITTEN", f"{name}'s dependency {written} read as {now}", line
            )
        return needs

    def _positions_of(
        self, numbers: list[int], position: int, line: int | None, findings: Findings
    ) -> list[int]:
        needs = []
        lists_the_step_before = any(self.positions.get(n) == [position - 1] for n in numbers)
        for number in numbers:
            found = self.positions.get(number, [])
            start = f"step {position} depends on #S{number}"
            if len(found) > 1 and found[1] < position:
                findings.problem(
                    "DEPENDENCY_AMBIGUOUS", f"{start}, and two steps have that number", line
                )
            elif (
                found and found[0] < position and self._is_only_reading(number, found[0], position)
            ):
                needs.append(found[0])
            elif found and found[0] < position:
                message = (
                    f"{start}, which may be step {found[0]} as numbered or step {number} as counted"
                )
                findings.problem("DEPENDENCY_AMBIGUOUS", message, line)
            elif (position == 1 and number <= 1) or (found == [position] and lists_the_step_before):
                continue  # It cannot be a slip for the step before, so it means nothing.
            elif found:
                message = (
                    f"{start}, which is {'itself' if found[0] == position else 'a later step'}"
                )
                findings.problem("DEPENDENCY_FORWARD_REFERENCE", message, line)
            else:
                findings.problem(
                    "DEPENDENCY_OUT_OF_RANGE", f"{start}, and there is no such step", line
                )
        return needs

    def _is_only_reading(self, number: int, labelled: int, position: int) -> bool:
        """Where numbers were used twice, the planner may have been counting steps instead."""
        counted_is_possible = number != labelled and 1 <= number < position
        return not (counted_is_possible and self._has_doubles)
