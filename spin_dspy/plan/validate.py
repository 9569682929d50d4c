"""The paper's strict rules."""

import re
from typing import NamedTuple

from spin_dspy.plan.agents import Agents, as_agents
from spin_dspy.plan.problems import Problem, Report, quoted, size_problems

FIELDS = ("Task", "Agent", "Dependency", "ExpectedOutput")
_FIELD = re.compile(r"#(Task|Agent|Server|Dependency|ExpectedOutput)([0-9]{1,99}): (.+)")
_REFERENCE = re.compile(r"#S([0-9]{1,99})")


class _Line(NamedTuple):
    number: int
    value: str
    line: int


def validate(text: str, agents: Agents | None = None) -> Report:
    if too_large := size_problems(text):
        return Report(too_large)
    fields: dict[str, list[_Line]] = {name: [] for name in (*FIELDS, "Server")}
    for line, content in enumerate(text.split("\n"), 1):
        if match := _FIELD.match(content):
            fields[match[1]].append(_Line(int(match[2]), match[3], line))
    servers = fields.pop("Server")
    fields["Agent"] = fields["Agent"] or servers
    problems = []
    for name, lines in fields.items():
        if not lines:
            problems.append(Problem(f"{name.upper()}_LINES_MISSING", f"no #{name}N line"))
        elif [x.number for x in lines] != list(range(1, len(lines) + 1)):
            problems.append(Problem(f"{name.upper()}_NUMBERS_NOT_SEQ", "not numbered 1, 2, 3"))
    if len({len(lines) for lines in fields.values()}) > 1:
        problems.append(Problem("COUNTS_MISMATCH", "the fields differ in count"))
    names = {agent.name for agent in as_agents(agents)}
    for x in fields["Agent"]:
        if x.value not in names:
            problems.append(Problem("AGENT_UNKNOWN", f"unknown agent {quoted(x.value)}", x.line))
    tasks = len(fields["Task"])
    for x in fields["Dependency"] if tasks else ():
        references = [int(n) for n in _REFERENCE.findall(x.value)]
        if not references and x.value.strip() != "None":
            problems.append(Problem("DEPENDENCY_FORMAT_INVALID", quoted(x.value), x.line))
        for reference in references:
            if not 1 <= reference <= tasks:
                problems.append(Problem("DEPENDENCY_OUT_OF_RANGE", f"#S{reference}", x.line))
            if reference >= x.number:
                problems.append(Problem("DEPENDENCY_FORWARD_REFERENCE", f"#S{reference}", x.line))
    return Report(problems)
