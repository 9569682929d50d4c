"""Mending a plan without a model."""

from collections.abc import Iterator, Sequence

from spin_dspy.plan.agents import Agents, as_agents
from spin_dspy.plan.graph import repeats, with_numbers, wording
from spin_dspy.plan.mend.agents import AgentNames, assign_agents, is_no_task
from spin_dspy.plan.mend.copies import in_order_of_preference
from spin_dspy.plan.mend.dependencies import Numbering
from spin_dspy.plan.parse import read_copies, split_header
from spin_dspy.plan.parse.written import Copy, Findings, WrittenStep
from spin_dspy.plan.problems import InvalidPlan, Problem, quoted, size_problems
from spin_dspy.plan.references import rewrite_references
from spin_dspy.plan.steps import Change, Plan, Step
from spin_dspy.plan.validate import tool_problems, unreadable_arguments, validate


def mend(text: str, agents: Agents | None = None) -> Plan:
    """Make a valid plan of a planner's reply, in any dialect. `changes` says what that took.

    No task is invented, and nothing is guessed. Raises `InvalidPlan`, with each line and cause,
    where the reply was cut off, or an agent or a dependency is unknown or can be read two ways.
    """
    allowed = as_agents(agents)
    text = text or ""  # A provider gives None for a reply with no content.
    if too_large := size_problems(text):
        raise InvalidPlan(too_large)
    faults = validate(text, allowed).problems
    drafts, copies = read_copies(text)
    if not faults:
        # The strict rules found the plan, even if it was in the reasoning.
        drafts, copies = [], [*drafts, *copies]
    names = AgentNames(allowed)
    problems: list[Problem] = []
    for copy in in_order_of_preference(copies):
        findings = Findings(problems=[copy.stray] if faults and copy.stray else [])
        steps = _mend_copy(copy, names, findings)
        if findings.problems:
            problems = problems or sorted(findings.problems, key=_by_line)
            continue
        if faults or len(steps) < len(copy.steps):
            findings.changes += _other_copies(copy, [*drafts, *copies])
            findings.changes = findings.changes or [_reformatted(faults)]
        changes = sorted(findings.changes, key=_by_line)
        return Plan(steps=steps, dialect=copy.dialect, json_layout=copy.layout, changes=changes)
    raise InvalidPlan(problems or [_no_plan(text)])


def _by_line(finding: Problem | Change) -> int:
    return finding.line or 0


def _no_plan(text: str) -> Problem:
    reply = split_header(text)[1].strip()
    cause = f"the reply holds no plan: {quoted(reply)}" if reply else "the reply is empty"
    return Problem("TASK_LINES_MISSING", cause)


def _reformatted(faults: Sequence[Problem]) -> Change:
    codes = ", ".join(dict.fromkeys(fault.code for fault in faults))
    message = f"rewrote the fields without stray text, markup or wrong numbers, which gave {codes}"
    return Change("REFORMATTED", message, faults[0].line)


def _mend_copy(copy: Copy, names: AgentNames, findings: Findings) -> list[Step]:
    written = copy.steps
    if copy.cut_off and not is_no_task(written[-1]):
        findings.problems.append(copy.cut_off)
        return []
    numbering = Numbering(written, findings)
    steps = [_read_step(source, n, numbering, findings) for n, source in enumerate(written, 1)]
    steps = assign_agents(written, steps, names, findings)
    for step in steps:
        source = written[step.number - 1]
        if "args" in source.fields and step.args is None:
            findings.problems.append(unreadable_arguments(source, step.number))
        elif step.agent:
            findings.problems += tool_problems(source, step.number, names.agents[step.agent])
    if not steps:
        findings.problem("TASK_LINES_MISSING", "no step has any work in it", written[0].task.line)
    return [] if findings.problems else _without_repeats(steps, written, findings)


def _read_step(
    source: WrittenStep, position: int, numbering: Numbering, findings: Findings
) -> Step:
    """The step under its position's number, with the agent still to be settled."""
    task, line = source.task.text, source.task.line
    if is_no_task(source):
        return Step(number=position, task=task, agent="")
    if not task:
        findings.problem("TASK_LINES_MISSING", f"step {position} has no task", line)
    if source.label not in (position, None):
        findings.change("RENUMBERED", f"task {source.label} is step {position}", line)
    for name in ("tool", "args"):
        if len(set(source.texts(name))) > 1:
            message = f"step {position} gives its {name} twice"
            findings.problem("COUNTS_MISMATCH", message, source.line(name))
    if len(source.texts("agent")) > 1 and len(source.texts("expected_output")) > 1:
        message = f"a task is missing after step {position}"
        findings.problem("COUNTS_MISMATCH", message, source.fields["agent"][1].line)
    expected = source.text("expected_output").strip()
    if not expected:
        message = f"step {position} had no expected output, so its task stands in"
        findings.change("OUTPUT_FILLED_IN", message, line)
    return Step(
        number=position,
        task=rewrite_references(task, numbering.unique),
        agent="",
        depends_on=numbering.resolve(source, position),
        expected_output=rewrite_references(expected or " ".join(task.split()), numbering.unique),
        tool=source.tool(),
        args=rewrite_references(source.args(), numbering.unique),
    )


def _without_repeats(
    steps: list[Step], written: Sequence[WrittenStep], findings: Findings
) -> list[Step]:
    repeated = repeats(steps)
    kept = [step for step in steps if step.number not in repeated]
    if len(kept) == len(written):
        return kept
    numbers = {step.number: position for position, step in enumerate(kept, 1)}
    for number, original in repeated.items():
        numbers[number] = numbers[original]
        task = written[number - 1].task
        message = f"dropped step {number}, which repeats step {original}: {task.text!r}"
        findings.change("STEP_REPEATED", message, task.line)
    return [with_numbers(step, numbers) for step in kept]


def _other_copies(chosen: Copy, copies: Sequence[Copy]) -> Iterator[Change]:
    """Report the copies that were passed over, and each task that only they have."""
    if len(copies) > 1:
        message = f"the plan is written {len(copies)} times; kept the copy that starts here"
        yield Change("WRITTEN_AGAIN", message, chosen.steps[0].task.line)
    seen = {wording(step.task.text) for step in chosen.steps} | {""}
    for task in (step.task for copy in copies for step in copy.steps):
        if wording(task.text) not in seen:
            seen.add(wording(task.text))
            message = f"dropped a task that only another copy has: {task.text!r}"
            yield Change("TASK_DROPPED", message, task.line)
