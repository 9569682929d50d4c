"""Picks the tool and the arguments for a step."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import dspy
from pydantic import WithJsonSchema

from spin_dspy.errors import ModelError
from spin_dspy.lm.capabilities import capabilities
from spin_dspy.lm.models import using
from spin_dspy.lm.tool import Tool
from spin_dspy.signatures.running import FillArguments, PickTool

TRIES = 3
SEARCHED = 12_000  # characters of each earlier output in which a rule looks for values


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
            if rule := capabilities().pick_by_rule:
                latest_first = [inputs[n][:SEARCHED] for n in sorted(inputs, reverse=True)]
                return self._fill(*rule(query, task, tools, latest_first), task, inputs)
            return self._ask(query, task, tools, inputs)

    def _ask(
        self, query: str, task: str, tools: Sequence[Tool], inputs: Mapping[int, str]
    ) -> dspy.Prediction:
        by_name = {tool.name: tool for tool in tools}
        catalogue = "\n".join(f"{t.name}: {t.description} {json.dumps(t.schema)}" for t in tools)
        results = _results(inputs)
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
        return dspy.Prediction(tool=name, args=choice.arguments)

    def _fill(
        self, tool: Tool, candidates: dict[str, list[Any]], task: str, inputs: Mapping[int, str]
    ) -> dspy.Prediction:
        """The model is asked only for the values that a rule left open."""
        args = {name: values[0] for name, values in candidates.items() if len(values) == 1}
        properties = {
            name: {"enum": values} if values else tool.schema_of(name)
            for name, values in candidates.items()
            if name not in args
        }
        if properties:
            schema = {"type": "object", "properties": properties, "required": list(properties)}
            narrowed = Annotated[dict, WithJsonSchema(schema)]
            args |= self.fill(
                signature=FillArguments.with_updated_fields("arguments", type_=narrowed),
                tool=f"{tool.name}: {tool.description[:200]}",
                results=_results(inputs),
                task=task[: _room()],
            ).arguments
        return dspy.Prediction(tool=tool.name, args={n: args[n] for n in candidates if n in args})


def _room() -> int:
    return capabilities().context_characters // 10


def _results(inputs: Mapping[int, str]) -> str:
    share = _room() // max(len(inputs), 1)
    return "\n".join(f"Step {number}: {text[:share]}" for number, text in inputs.items())
