"""Picks the tool and the arguments for a step."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import dspy
from pydantic import WithJsonSchema

from spin_dspy.errors import ModelError, SpinError
from spin_dspy.lm.capabilities import capabilities
from spin_dspy.lm.models import using
from spin_dspy.modules.tool import Tool
from spin_dspy.signatures.tool_picker import FillArguments, PickTool

TRIES = 3
# Characters of earlier outputs that a prompt holds.
RESULTS_SHOWN = 12_000
RESULTS_SHOWN_EMBEDDED = 600
_CONDITION = re.compile(r"(?i)\b(if|unless|provided|in case)\b")


class ToolPicker(dspy.Module):
    """Returns `.tool` and `.args`. A choice that breaks the schema goes back with its problems.

    The last choice is returned even if it is faulty: the caller checks it before any call.
    """

    def __init__(self) -> None:
        super().__init__()
        self.pick = dspy.Predict(PickTool)
        self.fill = dspy.Predict(FillArguments)

    def forward(
        self, query: str, task: str, tools: Sequence[Tool], inputs: Mapping[int, str]
    ) -> dspy.Prediction:
        if len(tools) == 1 and not tools[0].arguments:
            return dspy.Prediction(tool=tools[0].name, args={})
        if (lm := dspy.settings.lm) is None:
            raise ModelError(
                "the step gives no complete tool and arguments, and no model is set to pick them; "
                "run it inside `with spin.model():`"
            )
        with using(lm):
            choose = self._ask if capabilities().reliable else self._match
            tool, args = choose(query, task, tools, inputs)
        return dspy.Prediction(tool=tool, args=args)

    def _ask(
        self, query: str, task: str, tools: Sequence[Tool], inputs: Mapping[int, str]
    ) -> tuple[str, dict[str, Any]]:
        by_name = {tool.name: tool for tool in tools}
        catalogue = "\n".join(f"{t.name}: {t.description} {json.dumps(t.schema)}" for t in tools)
        results = _results(inputs, RESULTS_SHOWN)
        problems = "none"
        for _ in range(TRIES):
            choice = self.pick(
                tools=catalogue, query=query, results=results, task=task, problems=problems
            )
            name = choice.tool.strip()
            faults = (
                by_name[name].problems(choice.arguments) if name in by_name else ["no such tool"]
            )
            if not faults:
                break
            problems = f"{name} with {json.dumps(choice.arguments)}: {'; '.join(faults)}"
        return name, choice.arguments

    def _match(
        self, query: str, task: str, tools: Sequence[Tool], inputs: Mapping[int, str]
    ) -> tuple[str, dict[str, Any]]:
        """The small model is asked only for the values that the words leave open."""
        from spin_dspy.modules.tool_matching import actions_in, rank_tools

        latest_first = [inputs[number][:RESULTS_SHOWN] for number in sorted(inputs, reverse=True)]
        best = rank_tools(tools, task, [*latest_first, query])[0]
        tool = best.tool
        # A small planner copies steps from its demos, and a guessed value can do harm.
        if not tool.read_only and any(other.read_only for other in tools):
            if query and not actions_in(query):
                raise SpinError(f"{tool.name} was not called: the query asks for no such action")
            if _CONDITION.search(query):
                raise SpinError(f"{tool.name} was not called: this model cannot weigh a condition")
            if best.lacking:
                raise SpinError(f"{tool.name} was not called: no {best.lacking[0]} is named")
        args = {name: found[0] for name, found in best.values.items() if len(found) == 1}
        wanted = [n for n in tool.arguments if n in best.values or n in tool.required]
        if unsettled := [name for name in wanted if name not in args]:
            properties = {
                name: {"enum": best.values[name]} if name in best.values else tool.schema_of(name)
                for name in unsettled
            }
            schema = {"type": "object", "properties": properties, "required": unsettled}
            narrowed = FillArguments.with_updated_fields(
                "arguments", type_=Annotated[dict, WithJsonSchema(schema)]
            )
            args |= self.fill(
                signature=narrowed,
                tool=f"{tool.name}: {tool.description[:200]}",
                results=_results(inputs, RESULTS_SHOWN_EMBEDDED),
                task=task[:RESULTS_SHOWN_EMBEDDED],
            ).arguments
        return tool.name, {name: args[name] for name in wanted if name in args}


def _results(inputs: Mapping[int, str], characters: int) -> str:
    share = characters // max(len(inputs), 1)
    return "\n".join(f"Step {number}: {text[:share]}" for number, text in inputs.items())
