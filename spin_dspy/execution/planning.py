"""What comes before a run executes: the question, the plan and its cut."""

from collections.abc import Mapping

from spin_dspy.data.readers.journal import Header
from spin_dspy.execution.executor import check_runnable
from spin_dspy.execution.program import Program
from spin_dspy.execution.tools import ToolCaller
from spin_dspy.lm.capabilities import capabilities
from spin_dspy.lm.tool import Tool
from spin_dspy.modules.clarifier import Clarifier
from spin_dspy.plan.agents import Agent
from spin_dspy.plan.text import render


def question_about(query: str, agents: Mapping[str, Agent]) -> str | None:
    tools = [tool for listed in _tools_by_agent(agents).values() for tool in listed]
    return Clarifier()(query, list(agents.values()), tools).question


def plan_run(
    spin: Program, query: str, agents: Mapping[str, Agent], draft: str | None, stop: bool
) -> Header:
    """The plan and its cut. Without `stop`, or in shadow mode, every step is kept."""
    if draft is None:
        draft = draft_from_tools(spin, query, agents)
    planner = spin if stop else spin.with_settings(criticise=False, shadow=0)
    result = planner(query=query, draft=draft, agents=list(agents.values()))
    check_runnable(result.plan.steps, agents)
    return Header(
        query=query,
        plan=result.plan,
        kept=[step.number for step in result.steps],
        stop_early=stop and not result.shadowed,
    )


def draft_from_tools(spin: Program, query: str, agents: Mapping[str, Agent]) -> str | None:
    """A draft that leans on the tools' schemas. `None` for a model that needs no such help."""
    tools = _tools_by_agent(agents)
    with spin.model():
        rule = capabilities().plan_by_rule
    if not tools or not rule:
        return None
    return render(rule(query, tools, lambda: spin.write_plan(query, list(agents.values()))))


def _tools_by_agent(agents: Mapping[str, Agent]) -> dict[str, list[Tool]]:
    """Empty unless all have tools: another agent may do what no schema shows."""
    tools = {
        name: list(agent.call.tools.values())
        for name, agent in agents.items()
        if isinstance(agent.call, ToolCaller)
    }
    return tools if len(tools) == len(agents) else {}
