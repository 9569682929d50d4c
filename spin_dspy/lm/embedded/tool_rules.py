"""Rules that work from the tools' descriptions and schemas, in place of the model's judgement.

Left alone, it says yes to everything, pads plans with steps from its demos and names wrong agents.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from spin_dspy.errors import SpinError
from spin_dspy.lm.embedded.tool_matching import NEUTRAL, Match, actions_in, named_values, rank_tools
from spin_dspy.lm.tool import Tool
from spin_dspy.plan.steps import Plan, Step

LEAST_SIMILARITY = 0.05  # chosen on the sample's queries
MOST_STEPS = 8
_OPENERS = (
    "what|which|how|who|where|when|is|are|was|were|do|does|did|has|have|can|will|its|their|"
    "give|get|list|show|tell|find|say|check|name|look|report|forecast|predict|whether"
)
_BETWEEN_PARTS = re.compile(rf"(?i)[.?!;]\s+|,? (?:and )?then |(?:,? and|,) (?=(?:{_OPENERS})\b)")
CLOSE_SCORE = 0.05
OPTIONS_SHOWN = 12
# Such a query covers several things, or leaves it to an earlier step to find which is meant.
_SEVERAL = re.compile(r"(?i)\b(and|then|which|each|both|every|all|any\w*)\b|[.?;] +\w")
_CONDITION = re.compile(r"(?i)\b(if|unless|provided|in case)\b")

ToolsByAgent = Mapping[str, Sequence[Tool]]
Choice = tuple[Tool, dict[str, list[Any]]]  # the candidate values for each argument to give


def question_from_tools(query: str, tools: Sequence[Tool]) -> str | None:
    """Ask when every tool that fits the query needs a choice that the query does not make."""
    if not tools or _SEVERAL.search(query):
        return None
    matches = rank_tools(tools, query)
    close = [match for match in matches if match.score >= matches[0].score - CLOSE_SCORE]
    if not all(match.lacking for match in close):
        return None
    questions = []
    for name in close[0].lacking:
        options = close[0].tool.choices(name)
        listed = f" ({', '.join(map(str, options))})" if 0 < len(options) <= OPTIONS_SHOWN else ""
        questions.append(f"Which {name.replace('_', ' ')}{listed}?")
    return " ".join(questions)


def pick_from_words(query: str, task: str, tools: Sequence[Tool], earlier: Sequence[str]) -> Choice:
    """Values come from the task, then from each of the `earlier` outputs, then from the query."""
    best = rank_tools(tools, task, [*earlier, query])[0]
    tool = best.tool
    # A small planner copies steps from its demos, and a guessed value can do harm.
    if not tool.read_only and any(other.read_only for other in tools):
        if query and not actions_in(query):
            raise SpinError(f"{tool.name} was not called: the query asks for no such action")
        if _CONDITION.search(query):
            raise SpinError(f"{tool.name} was not called: this model cannot weigh a condition")
        if best.lacking:
            raise SpinError(f"{tool.name} was not called: no {best.lacking[0]} is named")
    wanted = [name for name in tool.arguments if name in best.values or name in tool.required]
    return tool, {name: best.values.get(name, []) for name in wanted}


def draft_from_tools(query: str, tools: ToolsByAgent, write: Callable[[], Plan]) -> Plan:
    """The model is asked to `write` a plan only where none can be read off the query."""
    return plan_from_tools(query, tools) or with_fitting_agents(write(), query, tools)


def plan_from_tools(query: str, tools: ToolsByAgent) -> Plan | None:
    """A plan read off the query, if each part fits a tool and every named value is used."""
    # A fragment such as "If so" is no request of its own.
    parts = [part for part in _BETWEEN_PARTS.split(query) if len(part.split()) > 2] or [query]
    if actions_in(query) or len(parts) > MOST_STEPS:
        return None
    steps: list[Step] = []
    for place, part in enumerate(parts):
        others = [*reversed(parts[:place]), *parts[place + 1 :]]
        match = _best_fit(tools, part, others, awaited=int(bool(steps)))
        if match is None or not match.tool.read_only:
            return None
        earlier = len(steps)
        for args in _calls(match):
            step = _step(len(steps) + 1, _owner(tools, match), match, args, earlier)
            if all(step.task != other.task for other in steps):
                steps.append(step)
            if len(steps) > MOST_STEPS:
                return None
    tasks = " ".join(step.task for step in steps).casefold()
    named = [str(value) for value in named_values(_all(tools), query) if value not in NEUTRAL]
    if not steps or any(value.casefold().removesuffix("s") not in tasks for value in named):
        return None
    return Plan(steps=steps, dialect="fork")


def with_fitting_agents(plan: Plan, query: str, tools: ToolsByAgent) -> Plan:
    """Give each step to the agent whose read-only tool fits it, where there is one."""
    steps = []
    for step in plan.steps:
        match = _best_fit(tools, step.task, [query], awaited=len(step.depends_on))
        agent = _owner(tools, match) if match and match.tool.read_only else step.agent
        steps.append(step.model_copy(update={"agent": agent}))
    return plan.model_copy(update={"steps": steps})


def _all(tools: ToolsByAgent) -> list[Tool]:
    return [tool for listed in tools.values() for tool in listed]


def _owner(tools: ToolsByAgent, match: Match) -> str:
    return next(agent for agent, listed in tools.items() if match.tool in listed)


def _best_fit(tools: ToolsByAgent, text: str, context: Sequence[str], awaited: int) -> Match | None:
    best = rank_tools(_all(tools), text, context, awaited)[0]
    fits = best.similarity >= LEAST_SIMILARITY and len(best.lacking) <= awaited
    # A free-form argument needs the query's own words, which these plans do not carry.
    listed = all(name in best.values or name in best.lacking for name in best.tool.required)
    return best if fits and listed else None


def _calls(match: Match) -> Iterator[dict[str, Any]]:
    """One call for each value, where the query names several: two assets, say."""
    known = {name: values for name, values in match.values.items() if name not in match.lacking}
    return (dict(zip(known, values, strict=True)) for values in product(*known.values()))


def _step(number: int, agent: str, match: Match, args: dict[str, Any], earlier: int) -> Step:
    details = [*map(str, args.values()), *(f"the {n} found in #S{earlier}" for n in match.lacking)]
    action = match.tool.name.replace("_", " ")
    return Step(
        number=number,
        task=f"{action.capitalize()}: {', '.join(details)}".removesuffix(": "),
        agent=agent,
        depends_on=[earlier] if match.lacking else [],
        expected_output=f"The result of {action}",
        tool=match.tool.name,
        args=None if match.lacking else args,
    )
