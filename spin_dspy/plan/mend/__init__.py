"""Mending a plan without a model.

Two rules hold throughout. A valid plan is not changed. And each line or key that looks like part
of the plan is used, is reported as a change, or is the reason for a refusal.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import networkx as nx

from spin_dspy.plan.agents import Agent, Agents, as_agents
from spin_dspy.plan.fields import REFERENCE, Copy, Findings, WrittenStep, plain, says_more
from spin_dspy.plan.graph import renumber, wording
from spin_dspy.plan.mend.agents import assign_agents
from spin_dspy.plan.mend.copies import candidates, passed_over
from spin_dspy.plan.mend.tools import tool_problems, unreadable_arguments
from spin_dspy.plan.parse import Reply, cues, is_json, plain_lines, read_reply, split_header
from spin_dspy.plan.parse.lines import strict_fields
from spin_dspy.plan.problems import InvalidPlan, Problem, quoted
from spin_dspy.plan.references import (
    StepLabel,
    counted_from_zero,
    label_order,
    mentioned_steps,
    names_the_previous_step,
    placeholders,
    references,
    rewrite_references,
)
from spin_dspy.plan.steps import Change, Plan, Step

# "in parallel with step 1" names a step that is not needed.
_BESIDE = re.compile(
    r"(?:parallel (?:with|to)|alongside|independent(?:ly)? of|unlike) (?:the )?\S+ ?\d*", re.I
)
_SAYS_WHAT_TO_DO = re.compile("descr|detail|instruct|input|query|prompt|question")  # in a key


def mend(text: str, agents: Agents | None = None, query: str = "") -> Plan:
    """Make a valid plan of a planner's reply, in any dialect. `changes` says what that took.

    No task is invented, and nothing is guessed. The codes of the changes are:

    - `REFORMATTED`, `RENUMBERED`, `OUTPUT_FILLED_IN`: the form, a number, or a missing output.
    - `WRITTEN_AGAIN`, `TASK_DROPPED`: one copy was kept, and another had a task of its own.
    - `DEPENDENCY_REWRITTEN`; `DEPENDENCY_CORRECTED` where the strict rules would misread it;
      `DEPENDENCY_ADDED` for a step that is referred to and not listed.
    - `KEY_MERGED`: a key such as `input` joined the task. Else `KEY_IGNORED` or `LINE_IGNORED`.
    - `AGENT_RENAMED`, `AGENT_FILLED_IN`, and `STEP_WITHOUT_AGENT` for a step that was dropped.

    Raises `InvalidPlan` with the codes of `validate`, or with `AGENT_AMBIGUOUS`,
    `DEPENDENCY_AMBIGUOUS`, `PLAN_AMBIGUOUS` or `KEY_UNKNOWN` for what can be read in two ways.

    Args:
        text: The reply.
        agents: The names or `Agent`s that a step may have. By default, AssetOpsBench's four.
        query: What was asked. A token that it holds, as in "pump #S2", is no reference to a step.

    >>> plan = mend('[{"task": "Fetch the readings", "agent": "sensors"}]', ["Sensors"])
    >>> plan.steps[0].agent, plan.changes[0].code
    ('Sensors', 'OUTPUT_FILLED_IN')
    """
    return mend_reply(read_reply(text), as_agents(agents), query)


def mend_reply(reply: Reply, agents: Sequence[Agent], query: str = "") -> Plan:
    """As `mend`, but with no agents given, a step may name any agent or none."""
    if reply.problems:
        raise InvalidPlan(reply.problems)
    header, body = split_header(reply.text)
    if not reply.copies:
        body = body.strip()
        cause = f"the reply holds no plan: {quoted(body)}" if body else "the reply is empty"
        raise InvalidPlan([Problem("TASK_LINES_MISSING", cause)])
    problems: list[Problem] = []
    for copy, rival in candidates(reply.copies) if reply.copies[1:] else [(reply.copies[0], None)]:
        try:
            plan = mend_copy(copy, agents, query or header)
        except InvalidPlan as error:
            problems = problems or error.problems
            continue
        if rival:
            raise InvalidPlan([rival])
        is_strict = is_json(body) and not copy.syntax if copy.in_rows else _is_strict(copy, reply)
        changes, copies = list(plan.changes), [*reply.in_reasoning, *reply.copies]
        if copies[1:] and (changes or copy.in_rows or not is_strict):
            changes += passed_over(copy, copies)
        if not changes and not is_strict:
            message = "rewrote the fields without stray text, markup or wrong numbers"
            changes = [Change("REFORMATTED", message, copy.line)]
        return plan.model_copy(update={"changes": sorted(changes, key=lambda c: c.line or 0)})
    raise InvalidPlan(problems)


def mend_copy(copy: Copy, agents: Sequence[Agent], query: str = "") -> Plan:
    """A valid plan of one copy. Of a list, it has a step for each of `in_order(copy)`."""
    mender = _Mender(copy, query)
    written, findings = mender.written, mender.findings
    if copy.cut_off and not mender.is_no_task(copy.steps[-1]):
        raise InvalidPlan([copy.cut_off])
    steps = [mender.step(position) for position in range(1, len(written) + 1)]
    by_name = {agent.name: agent for agent in agents}
    if agents and not all(source.text("agent") in by_name for source in written):
        steps = assign_agents(written, steps, agents, findings, keep_all=copy.is_list)
    for step in steps:
        source, agent = written[step.number - 1], by_name.get(step.agent)
        if "args" in source.fields and source.args() is None:
            findings.problems.append(unreadable_arguments(source, step.number))
        elif agent and agent.tools:
            findings.problems += tool_problems(source, step.number, agent)
    if not steps:
        findings.problem("TASK_LINES_MISSING", "the plan has no step with any work in it", None)
    if findings.problems:
        raise InvalidPlan(sorted(findings.problems, key=lambda problem: problem.line or 0))
    if len(steps) < len(written):
        steps = renumber(steps, query)
    return Plan(
        steps=steps, dialect=copy.dialect, json_layout=copy.layout, changes=findings.changes
    )


def in_order(copy: Copy) -> list[int]:
    """The steps' indexes, sorted where numbers or names show that they stand out of order."""
    indexes = {step.label: n for n, step in enumerate(copy.steps) if step.label is not None}
    as_written = list(range(len(copy.steps)))
    is_sorted = list(indexes) == sorted(indexes, key=label_order)
    if len(indexes) < len(copy.steps) or (is_sorted and not copy.named):
        return as_written
    graph: nx.DiGraph[StepLabel] = nx.DiGraph()
    graph.add_nodes_from(indexes)
    for label, index in indexes.items():
        step = copy.steps[index]
        needs = [*(step.needs() or ()), *placeholders(step.args())]
        graph.add_edges_from((need, label) for need in needs if need in indexes)
    if not nx.is_directed_acyclic_graph(graph):
        return as_written
    return [indexes[label] for label in nx.lexicographical_topological_sort(graph, label_order)]


def _is_strict(copy: Copy, reply: Reply) -> bool:
    """Whether the strict rules read this copy's fields as they stand, and no others."""
    fields = strict_fields(plain_lines(reply.text))
    agents = [step.text("agent") for step in copy.steps if "agent" in step.fields]
    numbers = list(range(1, len(copy.steps) + 1))
    return (
        [task.line for task in fields["Task"]] == [step.task.line for step in copy.steps]
        and [agent.text for agent in fields["Agent"]] == agents
        and all(
            [entry.number for entry in entries] == numbers
            for name, entries in fields.items()
            if agents or name != "Agent"
        )
    )


class _Mender:
    """Numbers a copy's steps by position, and finds what each needs, whatever they were called."""

    def __init__(self, copy: Copy, query: str) -> None:
        self.copy, self.query = copy, query
        self.findings = Findings(list(copy.findings.changes), list(copy.findings.problems))
        self.written = written = [copy.steps[index] for index in in_order(copy)]
        self.listed = [step.needs() for step in written]
        all_alike = len(written) > 1 and len({step.label for step in written}) == 1
        self.positions: dict[StepLabel, list[int]] = defaultdict(list)
        for position, step in enumerate(written, 1):
            label = position if step.label is None or all_alike else step.label
            self.positions[label].append(position)
        self.unique = {n: found[0] for n, found in self.positions.items() if len(found) == 1}
        self.moved = {label: n for label, n in self.unique.items() if label != n}
        agents = Counter(step.agent() for step in written)
        self.only_step_of = {
            step.agent(): [step.label]
            for step in written
            if step.agent() and agents[step.agent()] == 1 and step.label is not None
        }
        self.with_task = Counter(wording(step.task.text) for step in written)
        self.with_extra = Counter(
            (wording(step.task.text), key, value.text)
            for step in written
            for key, value in step.extras.items()
        )

    def is_no_task(self, step: WrittenStep) -> bool:
        return not (self.copy.is_list or step.agent()) and bool(cues.NO_TASK.match(step.task.text))

    def step(self, position: int) -> Step:
        """The step under its position's number, with its agent as written."""
        source, findings = self.written[position - 1], self.findings
        task, line = self._task(source, position), source.task.line
        if self.is_no_task(source):
            return Step(number=position, task=task, agent="")
        if not task:
            findings.problem("TASK_LINES_MISSING", f"step {position} has no task", line)
        if source.label not in (position, None):
            findings.change("RENUMBERED", f"task {source.label} is step {position}", line)
        expected = source.text("expected_output").strip()
        if not expected:
            message = f"step {position} had no expected output, so its task stands in"
            findings.change("OUTPUT_FILLED_IN", message, line)
            expected = " ".join(task.split())
        needs = self._declared(source, position)
        self._add_referred(needs, source, position, task)
        return Step(
            number=position,
            task=rewrite_references(task, self.moved, self.query),
            agent=source.agent(),
            depends_on=needs,
            expected_output=rewrite_references(expected, self.moved, self.query),
            tool=source.tool(),
            args=rewrite_references(source.args(), self.moved, self.query),
        )

    def _task(self, step: WrittenStep, position: int) -> str:
        """The task, with those of the step's other keys that an agent needs to see."""
        task, words = step.task.text, wording(step.task.text)
        for key, value in step.extras.items():
            tells_apart = self.with_extra[words, key, value.text] < self.with_task[words]
            refers = placeholders(value.text) or REFERENCE.search(value.text)
            matters = _SAYS_WHAT_TO_DO.search(plain(key)) or tells_apart or refers
            if matters and task and value.text not in step.task.text:
                task += f" ({key}: {value.text})"
                code, message = "KEY_MERGED", f"step {position}'s {key!r} joins its task"
            else:
                code, message = "KEY_IGNORED", f"ignored step {position}'s {key!r}"
            self.findings.change(code, message, value.line)
        return task

    def _declared(self, step: WrittenStep, position: int) -> list[int]:
        """The positions of the steps in its dependency field."""
        text, line = step.text("depends_on"), step.line("depends_on")
        labels, is_data = self.listed[position - 1], step.value("depends_on") is not None
        if labels and not is_data and says_more(text, labels):
            message = f"{_subject(position, text)} can be read in two ways; list each step"
            self.findings.problem("DEPENDENCY_AMBIGUOUS", message, line)
            return []
        if labels is None:
            # A planner may name the agent that it waits for, which is clear if it has one step.
            by_agent = self.only_step_of.get(text.partition("(")[0].strip())
            labels = [] if position == 1 and not text else by_agent
        if labels is None:
            message = f"{_subject(position, text)} is neither None nor steps such as #S1"
            self.findings.problem("DEPENDENCY_FORMAT_INVALID", message, line)
            return []
        needs = []
        lists_the_step_before = any(self.unique.get(label) == position - 1 for label in labels)
        for label in labels:
            is_itself = self.unique.get(label) == position
            if (position == 1 and label in (0, 1)) or (is_itself and lists_the_step_before):
                continue  # It cannot be a slip for the step before, so it means nothing.
            if fault := self._fault(label, position):
                message = f"step {position} depends on #S{label}, {fault[1]}"
                self.findings.problem(fault[0], message, line)
            else:
                needs.append(self.positions[label][0])
        spelt = [f"#S{need}" for need in needs] or ["None"]
        is_same = len(needs) == len(labels) if is_data else re.split(r"[,\s]+", text) == spelt
        if not is_same:
            strict = set(REFERENCE.findall(text))
            misread = strict and strict != set(map(str, labels))
            code = "DEPENDENCY_CORRECTED" if misread else "DEPENDENCY_REWRITTEN"
            self.findings.change(
                code, f"{_subject(position, text)} read as {', '.join(spelt)}", line
            )
        return needs

    def _add_referred(self, needs: list[int], step: WrittenStep, position: int, task: str) -> None:
        """Add the positions of the steps that its text or its arguments refer to."""
        args, query = step.args(), self.query
        prose = _BESIDE.sub("", f"{task}\n{step.text('expected_output')}")
        named = mentioned_steps(prose, query) + mentioned_steps(args, query)
        if not self.copy.lists_needs:  # then "the age of $1" may be how it gives dependencies
            tokens = (found for found in references(args) if found.token not in query)
            named += [found.labels[0] for found in tokens if found.token.startswith("$")]
        in_arguments, have = placeholders(args, query), set(needs)
        certain = {*in_arguments, *placeholders(task, query)} if named else set()
        for label in dict.fromkeys(named):
            found = self.positions.get(label, [])[:2]
            # A task may name itself, or the step that waits for it, as in "Fetch data for #S2".
            is_ahead = found and found[0] >= position and label not in in_arguments
            waits = (n == position or step.label in (self.listed[n - 1] or ()) for n in found)
            if not have.isdisjoint(found) or (is_ahead and any(waits)):
                continue
            line = step.line("args") if label in in_arguments else step.task.line
            if not (fault := self._fault(label, position)):
                needs.append(found[0])
                message = f"step {position} refers to step {found[0]}, so it depends on it"
                self.findings.change("DEPENDENCY_ADDED", message, line)
            elif label in certain or label in range(1, position) or found[1:]:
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

    def _fault(self, label: StepLabel, position: int) -> tuple[str, str] | None:
        """The code and the cause, if a label does not name exactly one step before `position`."""
        if not (found := self.positions.get(label)):
            return "DEPENDENCY_OUT_OF_RANGE", "and there is no such step"
        if found[0] >= position:
            which = "itself" if found[0] == position else "a later step"
            return "DEPENDENCY_FORWARD_REFERENCE", f"which is {which}"
        if len(found) > 1 and found[1] < position:
            return "DEPENDENCY_AMBIGUOUS", "and two steps have that number"
        # Where numbers were used twice, the planner may have been counting steps instead.
        has_doubles = len(self.positions) < len(self.written)
        if has_doubles and label != found[0] and label in range(1, position):
            cause = f"which may be step {found[0]} as numbered or step {label} as counted"
            return "DEPENDENCY_AMBIGUOUS", cause
        return None


def _subject(position: int, text: str) -> str:
    return f"step {position}'s dependency {quoted(text)}"
