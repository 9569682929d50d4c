"""Which steps a step depends on, in a plan whose tasks may be numbered wrongly."""

import re
from collections import defaultdict
from collections.abc import Sequence

from spin_dspy.plan.parse.values import REFERENCE, read_dependencies, says_more
from spin_dspy.plan.parse.written import Findings, WrittenStep
from spin_dspy.plan.problems import quoted
from spin_dspy.plan.validate import unreadable_dependency


class Numbering:
    """`positions` has the steps that carry each number, and `unique` the numbers that one has."""

    def __init__(self, steps: Sequence[WrittenStep], findings: Findings) -> None:
        self.findings = findings
        all_alike = len(steps) > 1 and len({step.label for step in steps}) == 1
        self.positions: dict[int, list[int]] = defaultdict(list)
        for position, step in enumerate(steps, 1):
            label = position if step.label is None or all_alike else step.label
            self.positions[label].append(position)
        self.unique = {n: found[0] for n, found in self.positions.items() if len(found) == 1}
        self._has_doubles = len(self.positions) < len(steps)

    def resolve(self, step: WrittenStep, position: int) -> list[int]:
        """The positions of the steps that this one needs."""
        findings, line = self.findings, step.line("depends_on")
        texts = step.texts("depends_on") or [""]
        written = f"step {position}'s dependency {quoted(' / '.join(texts))}"
        numbers, *others = map(read_dependencies, texts)
        if numbers is None and position == 1 and not texts[0]:
            findings.change("DEPENDENCY_REWRITTEN", "step 1 gave no dependency, so has none", line)
            return []
        if numbers is None:
            findings.problems.append(unreadable_dependency(" / ".join(texts), position, line))
            return []
        # The strict rules read each #S as needed, so only looser wording is open to doubt.
        loose = not REFERENCE.search(texts[0]) and says_more(texts[0], numbers)
        if loose or any(other != numbers for other in others):
            message = f"{written} can be read in two ways; list each step"
            findings.problem("DEPENDENCY_AMBIGUOUS", message, line)
            return []
        needs = self._positions_of(numbers, position, line)
        spelt = [f"#S{need}" for need in needs] or ["None"]
        if re.split(r"[,\s]+", texts[0]) != spelt:
            findings.change("DEPENDENCY_REWRITTEN", f"{written} read as {', '.join(spelt)}", line)
        return needs

    def _positions_of(self, numbers: list[int], position: int, line: int | None) -> list[int]:
        needs = []
        lists_the_step_before = any(self.positions.get(n) == [position - 1] for n in numbers)
        for number in numbers:
            found = self.positions.get(number, [])
            if (position == 1 and number <= 1) or (found == [position] and lists_the_step_before):
                continue  # It cannot be a slip for the step before, so it means nothing.
            if fault := self._fault(number, found, position):
                code, cause = fault
                self.findings.problem(code, f"step {position} depends on #S{number}, {cause}", line)
            else:
                needs.append(found[0])
        return needs

    def _fault(self, number: int, found: list[int], position: int) -> tuple[str, str] | None:
        if not found:
            return "DEPENDENCY_OUT_OF_RANGE", "and there is no such step"
        if found[0] >= position:
            which = "itself" if found[0] == position else "a later step"
            return "DEPENDENCY_FORWARD_REFERENCE", f"which is {which}"
        if len(found) > 1 and found[1] < position:
            return "DEPENDENCY_AMBIGUOUS", "and two steps have that number"
        # Where numbers were used twice, the planner may have been counting steps instead.
        if self._has_doubles and number != found[0] and 1 <= number < position:
            cause = f"which may be step {found[0]} as numbered or step {number} as counted"
            return "DEPENDENCY_AMBIGUOUS", cause
        return None
