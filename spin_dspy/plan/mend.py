"""Mending a plan without a model."""

from collections.abc import Iterator, Sequence

from spin_dspy.plan.agent_names import AgentNames
from spin_dspy.plan.agents import Agents, as_agents
from spin_dspy.plan.dependencies import Numbering
from spin_dspy.plan.graph import with_numbers
from spin_dspy.plan.problems import InvalidPlan, Problem, quoted, size_problems
from spin_dspy.plan.references import rewrite_references
from spin_dspy.plan.repeats import repeats, wording
from spin_dspy.plan.staffing import is_no_task, staff
from spin_dspy.plan.steps import Change, Plan, Step
from spin_dspy.plan.text import read_versions, split_header
from spin_dspy.plan.tools import read_arguments, read_tool, tool_problems, unreadable_arguments
from spin_dspy.plan.validate import validate
from spin_dspy.plan.versions import in_order_of_preference
from spin_dspy.plan.written import Findings, Version, WrittenStep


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
    drafts, versions = read_versions(text)
    if not faults:
        # The strict rules found the plan, even if it was in the reasoning.
        drafts, versions = [], [*drafts, *versions]
    names = AgentNames(allowed)
    problems: list[Problem] = []
    for version in in_order_of_preference(versions):
        findings = Findings(problems=[version.stray] if faults and version.stray else [])
        steps = _mend_version(version, names, findings)
        if findings.problems:
            problems = problems or sorted(findings.problems, key=_by_line)
            continue
        if faults or len(steps) < len(version.steps):
            findings.changes += _other_copies(version, [*drafts, *versions])
            findings.changes = findings.changes or [_reformatted(faults)]
        changes = sorted(findings.changes, key=_by_line)
        return Plan(
            steps=steps, dialect=version.dialect, json_layout=version.layout, changes=changes
        )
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


def _mend_version(version: Version, names: AgentNames, findings: Findings) -> list[Step]:
    written = version.steps
    if version.cut_off and not is_no_task(written[-1]):
        findings.problems.append(version.cut_off)
        return []
    numbering = Numbering(written)
    positions = numbering.unique()
    steps = [
        _read_step(source, position, numbering, positions, findings)
        for position, source in enumerate(written, 1)
    ]
    steps = staff(written, steps, names, findings)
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
    source: WrittenStep,
    position: int,
    numbering: Numbering,
    positions: dict[int, int],
    findings: Findings,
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
        if len({field.text for field in source.fields.get(name, ())}) > 1:
            findings.problem(
                "COUNTS_MISMATCH", f"step {position} gives its {name} twice", source.line(name)
            )
    if (
        len(source.fields.get("agent", ())) > 1
        and len(source.fields.get("expected_output", ())) > 1
    ):
        findings.problem(
            "COUNTS_MISMATCH",
            f"a task is missing after step {position}",
            source.fields["agent"][1].line,
        )
    expected = source.text("expected_output").strip()
    if not expected:
        findings.change(
            "OUTPUT_FILLED_IN",
            f"step {position} had no expected output, so its task stands in",
            line,
        )
    return Step(
        number=position,
        task=rewrite_references(task, positions),
        agent="",
        depends_on=numbering.resolve(source, position, findings),
        expected_output=rewrite_references(expected or " ".join(task.split()), positions),
        tool=read_tool(source),
        args=rewrite_references(read_arguments(source.text("args")), positions)
        if "args" in source.fields
        else None,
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


def _other_copies(chosen: Version, versions: Sequence[Version]) -> Iterator[Change]:
    """Report the copies that were passed over, and each task that only they have."""
    if len(versions) > 1:
        line = chosen.steps[0].task.line
        yield Change(
            "WRITTEN_AGAIN",
            f"the plan is written {len(versions)} times; kept the copy that starts here",
            line,
        )
    seen = {wording(step.task.text) for step in chosen.steps} | {""}
    for task in (step.task for version in versions for step in version.steps):
        if wording(task.text) not in seen:
            seen.add(wording(task.text))
            yield Change(
                "TASK_DROPPED",
                f"dropped a task that only another copy has: {task.text!r}",
                task.line,
            )
