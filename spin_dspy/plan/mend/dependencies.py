"""Which steps a step depends on, in a plan whose tasks may be numbered wrongly."""

import re
from collections import defaultdict
from collections.abc import Sequence

import networkx as nx

from spin_dspy.plan.parse.values import REFERENCE, read_dependencies, says_more
from spin_dspy.plan.parse.written import Copy, Findings, WrittenStep
from spin_dspy.plan.problems import quoted
from spin_dspy.plan.references import (
    Label,
    argument_steps,
    counted_from_zero,
    label_order,
    mentioned_steps,
    names_the_previous_step,
    placeholders,
)
from spin_dspy.plan.validate import unreadable_dependency

# "in parallel with step 1" names a step that is not needed.
_BESIDE = re.compile(
    r"(?:parallel (?:with|to)|alongside|independent(?:ly)? of|unlike) (?:the )?\S+ ?\d*", re.I
)


def in_order(copy: Copy) -> list[WrittenStep]:
    """The steps, sorted where their numbers or names show that they were written out of order."""
    steps = {step.label: step for step in copy.steps if step.label is not None}
    is_sorted = list(steps) == sorted(steps, key=label_order)
    if len(steps) < len(copy.steps) or (is_sorted and not copy.named):
        return copy.steps
    graph: nx.DiGraph[Label] = nx.DiGraph()
    graph.add_nodes_from(steps)
    for label, step in steps.items():
        needs = read_dependencies(step.text("depends_on")) or []
        needs += placeholders(step.args())
        graph.add_edges_from((need, label) for need in needs if need in steps)
    if not nx.is_directed_acyclic_graph(graph):
        return copy.steps
    return [steps[label] for label in nx.lexicographical_topological_sort(graph, label_order)]


class Numbering:
    """`positions` has the steps that carry each number, and `unique` the numbers that one has."""

    def __init__(self, steps: Sequence[WrittenStep], findings: Findings) -> None:
        self.steps, self.findings = steps, findings
        all_alike = len(steps) > 1 and len({step.label for step in steps}) == 1
        self.positions: dict[Label, list[int]] = defaultdict(list)
        for position, step in enumerate(steps, 1):
            label = position if step.label is None or all_alike else step.label
            self.positions[label].append(position)
        self._of_agent: dict[str, list[Label]] = defaultdict(list)
        for label, found in self.positions.items():
            for agent in filter(None, (steps[n - 1].text("agent") for n in found)):
                self._of_agent[agent].append(label)
        self._read = [set(read_dependencies(step.text("depends_on")) or ()) for step in steps]
        self.unique = {n: found[0] for n, found in self.positions.items() if len(found) == 1}
        self._has_doubles = len(self.positions) < len(steps)

    def needs(self, step: WrittenStep, position: int, task: str) -> list[int]:
        """The positions of the steps that this one lists as needed, or refers to."""
        needs, args = self._listed(step, position), step.args()
        listed = self._read[position - 1] if step.lists_needs else None
        prose = _BESIDE.sub("", f"{task}\n{step.text('expected_output')}")
        in_arguments = placeholders(args)
        have = set(needs)
        certain = {*in_arguments, *placeholders(task)}
        for label in dict.fromkeys(mentioned_steps(prose) + argument_steps(args, listed)):
            found = self.positions.get(label, [])
            line = step.line("args") if label in in_arguments else step.task.line
            is_ahead = label not in in_arguments and found and found[0] >= position
            if not have.isdisjoint(found[:2]) or (is_ahead and self._is_later(found, step)):
                continue
            if not (fault := self._fault(label, found, position)):
                needs.append(found[0])
                message = f"step {position} refers to step {found[0]}, so it depends on it"
                self.findings.change("DEPENDENCY_ADDED", message, line)
            elif label in certain or label in range(1, position) or len(found) > 1:
                message = f"step {position} refers to step {label}, {fault[1]}"
                self.findings.problem(fault[0], message, line)
        if position > 1 and not needs and names_the_previous_step([prose, args]):
            needs.append(position - 1)
            message = f"step {position} refers to the previous step, so it depends on it"
            self.findings.change("DEPENDENCY_ADDED", message, step.task.line)
        for number in counted_from_zero(args):
            if {number + 1, self.unique.get(number)}.isdisjoint(needs):
                message = f"step {position} uses the output numbered {number}; list its step"
                self.findings.problem("DEPENDENCY_AMBIGUOUS", message, step.line("args"))
        return needs

    def _is_later(self, found: list[int], step: WrittenStep) -> bool:
        """A task may name itself, or the step that waits for it, as in "Fetch data for #S2"."""
        return any(self.steps[n - 1] is step or step.label in self._read[n - 1] for n in found[:2])

    def _listed(self, step: WrittenStep, position: int) -> list[int]:
        findings, line = self.findings, step.line("depends_on")
        texts = step.texts("depends_on") or [""]
        written = f"step {position}'s dependency {quoted(' / '.join(texts))}"
        numbers, *others = map(read_dependencies, texts)
        if numbers is None and position == 1 and not texts[0]:
            findings.change("DEPENDENCY_REWRITTEN", "step 1 gave no dependency, so has none", line)
            return []
        if numbers is None and not others:
            numbers = self._by_agent(texts[0], position)
        if numbers is None:
            findings.problems.append(unreadable_dependency(" / ".join(texts), position, line))
            return []
        if says_more(texts[0], numbers) or any(other != numbers for other in others):
            message = f"{written} can be read in two ways; list each step"
            findings.problem("DEPENDENCY_AMBIGUOUS", message, line)
            return []
        needs = self._positions_of(numbers, position, line)
        spelt = [f"#S{need}" for need in needs] or ["None"]
        if re.split(r"[,\s]+", texts[0]) != spelt:
            strict = set(REFERENCE.findall(texts[0]))
            misread = strict and strict != set(map(str, numbers))
            code = "DEPENDENCY_CORRECTED" if misread else "DEPENDENCY_REWRITTEN"
            findings.change(code, f"{written} read as {', '.join(spelt)}", line)
        return needs

    def _by_agent(self, text: str, position: int) -> list[Label] | None:
        """A planner may name the agent that it waits for, which is clear if it has one step."""
        found = self._of_agent.get(text.partition("(")[0].strip(), [])
        return found if len(found) == 1 and self.unique.get(found[0], position) < position else None

    def _positions_of(self, numbers: list[Label], position: int, line: int | None) -> list[int]:
        needs = []
        lists_the_step_before = any(self.positions.get(n) == [position - 1] for n in numbers)
        for number in numbers:
            found = self.positions.get(number, [])
            if (position == 1 and number in (0, 1)) or (
                found == [position] and lists_the_step_before
            ):
                continue  # It cannot be a slip for the step before, so it means nothing.
            if fault := self._fault(number, found, position):
                code, cause = fault
                self.findings.problem(code, f"step {position} depends on #S{number}, {cause}", line)
            else:
                needs.append(found[0])
        return needs

    def _fault(self, number: Label, found: list[int], position: int) -> tuple[str, str] | None:
        if not found:
            return "DEPENDENCY_OUT_OF_RANGE", "and there is no such step"
        if found[0] >= position:
            which = "itself" if found[0] == position else "a later step"
            return "DEPENDENCY_FORWARD_REFERENCE", f"which is {which}"
        if len(found) > 1 and found[1] < position:
            return "DEPENDENCY_AMBIGUOUS", "and two steps have that number"
        # Where numbers were used twice, the planner may have been counting steps instead.
        if self._has_doubles and number != found[0] and number in range(1, position):
            cause = f"which may be step {found[0]} as numbered or step {number} as counted"
            return "DEPENDENCY_AMBIGUOUS", cause
        return None
