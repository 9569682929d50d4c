"""An agent made of tools: for each step it settles a tool and its arguments, and calls it."""

from collections.abc import Mapping, Sequence
from typing import Any

from spin_dspy.clipping import clip_with_note
from spin_dspy.errors import SpinError
from spin_dspy.execution.records import as_text
from spin_dspy.execution.redaction import without_keys
from spin_dspy.lm.tool import Tool
from spin_dspy.plan.agents import Agent
from spin_dspy.plan.references import awaits_an_output, placeholders
from spin_dspy.plan.steps import NO_TOOL, Step

MAX_DESCRIPTION = 600


class ToolCaller:
    """The `call` of an agent with tools."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.tools = {tool.name: tool for tool in tools}

    def choose(self, query: str, step: Step, inputs: Mapping[int, Any]) -> Step:
        """Take the plan's own tool and arguments where they are complete; else ask the model."""
        if step.tool == NO_TOOL:
            return step
        named = self.tools.get(step.tool or "")
        args = step.args or {}
        if missing := [number for number in placeholders(args, query) if number not in inputs]:
            # The model would have to guess the value.
            raise SpinError(f"its arguments use step {missing[0]}, which it does not depend on")
        given = named and (step.args is not None or not named.arguments)
        is_open = awaits_an_output(args, step.depends_on, query)
        if named and given and not named.problems(args) and not is_open:
            return step.model_copy(update={"args": args})
        from spin_dspy.modules.tool_picker import pick_tool

        tools = [named] if named else list(self.tools.values())
        tool, args = pick_tool(query, step.task, tools, for_a_prompt(inputs))
        return step.model_copy(update={"tool": tool, "args": args})

    def schemas(self) -> dict[str, dict[str, Any]]:
        """For `Agent.tools`. The planner reads what a tool does from its schema's description."""
        return {
            name: {**tool.schema, **({"description": tool.description} if tool.description else {})}
            for name, tool in self.tools.items()
        }

    def __call__(self, step: Step, inputs: Mapping[int, Any]) -> Any:
        if step.tool is None:
            step = self.choose("", step, inputs)
        if step.tool == NO_TOOL:
            # A step with no tool adds nothing, so it hands on what it was given.
            return "\n".join(map(as_text, inputs.values()))
        if step.tool not in self.tools:
            raise SpinError(f"{step.agent} has no tool {step.tool!r}")
        tool, args = self.tools[step.tool], step.args or {}
        if problems := tool.problems(args):
            raise SpinError(f"{tool.name} was not called: {'; '.join(problems)}")
        return tool.call(args)


def for_a_prompt(inputs: Mapping[int, Any]) -> dict[int, str]:
    return {number: without_keys(as_text(output)) for number, output in inputs.items()}


def tool_agent(name: str, description: str | None, tools: Sequence[Tool]) -> Agent:
    """For retries and resuming, a tool that declares nothing counts as having side effects."""
    caller = ToolCaller(tools)
    return Agent(
        name,
        clip_with_note(" ".join((description or "").split()), MAX_DESCRIPTION),
        caller,
        side_effects=any(tool.acts is not False for tool in tools),
        tools=caller.schemas(),
        tools_act={tool.name: tool.acts for tool in tools},
    )
