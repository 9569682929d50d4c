"""Giving each step its agent, and dealing with steps that have none."""

import re
from collections.abc import Sequence

from spin_dspy.plan.agent_names import AgentNames, names_nobody
from spin_dspy.plan.problems import quoted
from spin_dspy.plan.steps import NO_TOOL, Step
from spin_dspy.plan.written import Findings, WrittenStep

_PRESENTS = (
    r"summari[sz]e|present|document|display|output|report|return|finali[sz]e|format|share"
    r"|(?:generate|provide|write) (?:an? |the )?(?:\w+ )?(?:summary|final answer)"
)
_ONLY_PRESENTS = re.compile(rf"(?:{_PRESENTS})\b", re.IGNORECASE)
_REWORKS = re.compile(
    rf"(?:{_PRESENTS}|extract|filter|combine|compile|merge|intersect|parse)\b", re.IGNORECASE
)
_NO_TASK = re.compile(
    r"\W{0,9}(?:none|n/a)\W{0,9}$"
    r"|(?:there (?:is|are) |since .{0,200})?no (?:further|additional|more|other)"
    r" (?:task|step|action)",
    re.IGNORECASE,
)


def is_no_task(step: WrittenStep) -> bool:
    """Whether a step only says that the plan is over."""
    return bool(_NO_TASK.match(step.task.text)) and names_nobody(step.text("agent"))


def staff(
    written: Sequence[WrittenStep], steps: Sequence[Step], names: AgentNames, findings: Findings
) -> list[Step]:
    """The steps with allowed agents, less those that no agent has any work in."""
    agents: dict[int, str] = {}
    for source, step in zip(written, steps, strict=True):
        agents[step.number] = _named(source, step, names, findings) or _implied(
            source, step, agents, names, findings
        )
    kept: list[Step] = []
    needed: set[int] = set()
    for source, step in reversed(list(zip(written, steps, strict=True))):
        if not agents[step.number] and step.number not in needed and _can_go(source, step):
            message = f"dropped step {step.number}, which has no agent and no work: {step.task!r}"
            findings.change("STEP_WITHOUT_AGENT", message, source.task.line)
            continue
        if not agents[step.number]:
            _complain(source, step, names, findings)
        needed.update(step.depends_on)
        kept.append(step.model_copy(update={"agent": agents[step.number]}))
    return kept[::-1]


def _texts(source: WrittenStep) -> list[str]:
    return [field.text for field in source.fields.get("agent", ())]


def _named(source: WrittenStep, step: Step, names: AgentNames, findings: Findings) -> str:
    readings = {tuple(names.candidates(text)) for text in _texts(source)}
    if len(readings) != 1 or len(candidates := readings.pop()) != 1:
        return ""
    if _texts(source) != [candidates[0]]:
        written = quoted(" / ".join(_texts(source)))
        message = f"step {step.number}'s agent {written} read as {candidates[0]!r}"
        findings.change("AGENT_RENAMED", message, source.line("agent"))
    return candidates[0]


def _is_unassigned(source: WrittenStep) -> bool:
    return all(names_nobody(text) or _restates(text, source.task.text) for text in _texts(source))


def _restates(agent: str, task: str) -> bool:
    """Some planners describe the work again where the agent should be."""
    return bool(_ONLY_PRESENTS.match(agent)) and (" the " in agent or task.startswith(agent))


def _implied(
    source: WrittenStep, step: Step, agents: dict[int, str], names: AgentNames, findings: Findings
) -> str:
    """For a step that names nobody, the one agent that the plan itself points to."""
    if not _is_unassigned(source) or any(map(names.candidates, _texts(source))):
        return ""
    if step.tool not in (None, NO_TOOL):
        owners = {name for name, agent in names.agents.items() if step.tool in agent.tools}
        reason = "the only one with its tool"
    elif step.tool == NO_TOOL or _REWORKS.match(step.task):
        owners = {agents[number] for number in step.depends_on}
        reason = "whose output is all that it works on"
    else:
        return ""
    if len(owners) != 1 or not (owner := owners.pop()) or names.agents[owner].side_effects:
        return ""
    message = f"step {step.number} had no agent, and goes to {owner!r}, {reason}"
    findings.change("AGENT_FILLED_IN", message, source.line("agent"))
    return owner


def _can_go(source: WrittenStep, step: Step) -> bool:
    presents = _ONLY_PRESENTS.match(step.task) and step.tool in (None, NO_TOOL) and step.number > 1
    return is_no_task(source) or bool(presents and _is_unassigned(source))


def _complain(source: WrittenStep, step: Step, names: AgentNames, findings: Findings) -> None:
    texts = _texts(source)
    written, line = quoted(" / ".join(texts)), source.line("agent")
    candidates = list(dict.fromkeys(name for text in texts for name in names.candidates(text)))
    choices = f"choose one of: {', '.join(candidates if len(candidates) > 1 else names.agents)}"
    if candidates:
        findings.problem(
            "AGENT_AMBIGUOUS",
            f"step {step.number} names more than one agent, {written}; {choices}",
            line,
        )
    elif texts:
        findings.problem(
            "AGENT_UNKNOWN", f"step {step.number} names the agent {written}; {choices}", line
        )
    else:
        findings.problem("AGENT_LINES_MISSING", f"step {step.number} has no agent; {choices}", line)
