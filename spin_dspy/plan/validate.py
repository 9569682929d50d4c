"""The paper's strict rules, with its error codes."""

from collections.abc import Iterator, Mapping, Sequence

from spin_dspy.plan.agents import Agent, Agents, as_agents
from spin_dspy.plan.fields import REFERENCE, WrittenStep
from spin_dspy.plan.mend.tools import tool_problems
from spin_dspy.plan.parse import is_json, plain_lines, read_reply, split_header
from spin_dspy.plan.parse.lines import STRICT_NAMES, StrictField, strict_fields
from spin_dspy.plan.problems import Problem, Validation, quoted, size_problems
from spin_dspy.plan.steps import NO_TOOL


def validate(text: str, agents: Agents | None = None) -> Validation:
    """Check a plan as it stands, and mend nothing.

    A field is a line such as "#Task3: text", and other lines are ignored. The codes are:

    - `TASK_LINES_MISSING`, `TASK_NUMBERS_NOT_SEQ`, and the same for the other three fields.
    - `COUNTS_MISMATCH`, and `AGENT_UNKNOWN` where no allowed agent matches exactly.
    - `DEPENDENCY_FORMAT_INVALID`, `DEPENDENCY_OUT_OF_RANGE` and `DEPENDENCY_FORWARD_REFERENCE`.
    - `TOOL_UNKNOWN` and `ARGS_INVALID`, for an agent that lists its tools.
    - `JSON_INVALID`, `PLAN_CUT_OFF` and `PLAN_TOO_LARGE`, for a text that cannot be parsed.

    Args:
        text: The plan, in any dialect.
        agents: The names or `Agent`s that a step may have. By default, AssetOpsBench's four.

    >>> validate("#Task1: Fetch the readings", ["Sensors"]).problems[0].code
    'AGENT_LINES_MISSING'
    """
    allowed = {agent.name: agent for agent in as_agents(agents)}
    text = text or ""  # A provider gives None for a reply with no content.
    if too_large := size_problems(text):
        return Validation(too_large)
    fields = strict_fields(plain_lines(text))
    in_json = is_json(split_header(text)[1]) and not fields["Task"]
    has_tools = "#Tool" in text or any(agent.tools for agent in allowed.values())
    reply = read_reply(text if in_json or has_tools else "")
    if in_json:
        if faults := reply.problems or [copy.syntax for copy in reply.copies if copy.syntax]:
            return Validation(faults)
        fields = _json_fields(reply.steps)
    # A step that calls no tool needs no agent.
    nobodys = {step.label for step in reply.steps if step.tool() == NO_TOOL and not step.agent()}
    named = [agent for agent in fields["Agent"] if agent.number not in nobodys]
    problems = [*_numbering_problems(fields), *_agent_problems(named, allowed)]
    if fields["Task"]:
        problems += _dependency_problems(fields["Dependency"], len(fields["Task"]))
        for position, step in enumerate(reply.steps, 1):
            if (agent := allowed.get(step.text("agent"))) and agent.tools:
                problems += tool_problems(step, position, agent)
    return Validation(sorted(problems, key=lambda problem: problem.line or 0))


def _json_fields(steps: Sequence[WrittenStep]) -> dict[str, list[StrictField]]:
    fields: dict[str, list[StrictField]] = {name: [] for name in STRICT_NAMES}
    for position, step in enumerate(steps, 1):
        number = step.label if isinstance(step.label, int) else position
        needs = step.value("depends_on")
        listed = ", ".join(f"#S{need}" for need in needs or ()) or "None"
        dependency = step.text("depends_on") if needs is None else listed
        texts = [step.task.text, step.text("agent"), dependency, step.text("expected_output")]
        for entries, text in zip(fields.values(), texts, strict=True):
            if text:
                entries.append(StrictField(number, text, step.task.line))
    return fields


def _numbering_problems(fields: Mapping[str, list[StrictField]]) -> Iterator[Problem]:
    for name, entries in fields.items():
        if not entries:
            yield Problem(f"{name.upper()}_LINES_MISSING", f"no step has a #{name} field")
        for due, entry in enumerate(entries, 1):
            if entry.number != due:
                message = f"#{name}{entry.number} stands where #{name}{due} should"
                yield Problem(f"{name.upper()}_NUMBERS_NOT_SEQ", message, entry.line)
                break
    if len({len(entries) for entries in fields.values()}) > 1:
        counts = ", ".join(f"{len(entries)} #{name}" for name, entries in fields.items())
        message = f"each step needs one of each field, but there are {counts}"
        yield Problem("COUNTS_MISMATCH", message)


def _agent_problems(entries: list[StrictField], allowed: Mapping[str, Agent]) -> Iterator[Problem]:
    names = ", ".join(allowed)
    for number, text, line in entries:
        if text not in allowed:
            message = f"step {number} names the agent {quoted(text)}; choose one of: {names}"
            if text.strip() in allowed:
                message = f"step {number}'s agent {quoted(text)} has spaces around its name"
            yield Problem("AGENT_UNKNOWN", message, line)


def _dependency_problems(entries: list[StrictField], tasks: int) -> Iterator[Problem]:
    for number, text, line in entries:
        references = [int(digits) for digits in REFERENCE.findall(text)]
        if not references and text.strip() != "None":
            message = (
                f"step {number}'s dependency {quoted(text)} is neither None nor steps such as #S1"
            )
            yield Problem("DEPENDENCY_FORMAT_INVALID", message, line)
        for reference in references:
            start = f"step {number} depends on #S{reference}"
            if not 1 <= reference <= tasks:
                message = f"{start}, but the steps are 1 to {tasks}"
                yield Problem("DEPENDENCY_OUT_OF_RANGE", message, line)
            if reference >= number:
                message = f"{start}, which does not come before it"
                yield Problem("DEPENDENCY_FORWARD_REFERENCE", message, line)
