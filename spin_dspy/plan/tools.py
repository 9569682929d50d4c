"""A step's tool and arguments, and checking them against an agent's catalogue."""

import ast
import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from spin_dspy.errors import InputError
from spin_dspy.plan.agents import Agent
from spin_dspy.plan.problems import Problem, quoted
from spin_dspy.plan.references import mentioned_steps
from spin_dspy.plan.steps import NO_TOOL
from spin_dspy.plan.written import WrittenStep

MAX_DEPTH = 50
_SAYS_NONE = ("", "none", "null", "n/a")


def read_tool(step: WrittenStep) -> str | None:
    if "tool" not in step.fields:
        return None
    name = step.text("tool").strip("*`'\" ")
    return NO_TOOL if name.lower() in _SAYS_NONE else name


def read_arguments(text: str) -> dict[str, Any] | None:
    """The JSON object in a field, also in quotes, a fence or Python's spelling. None if none."""
    text = text.strip().strip("`").removeprefix("json").strip("`'\n ")
    if text.lower() in _SAYS_NONE:
        return {}
    for parse in (json.loads, _python_literal):
        try:
            value = json.loads(json.dumps(parse(text), allow_nan=False))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
        return value if isinstance(value, dict) and _depth(value) <= MAX_DEPTH else None
    return None


def _python_literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # about escapes in the planner's strings
        return ast.literal_eval(text)


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        level = [
            item for held in level for item in (held.values() if isinstance(held, dict) else held)
        ]
        depth += 1
    return depth


def tool_problems(step: WrittenStep, position: int, agent: Agent) -> Iterator[Problem]:
    """What is wrong with a step's tool call, if its agent has a catalogue."""
    tool = read_tool(step)
    if not agent.tools or tool is None or tool == NO_TOOL:
        return
    if tool not in agent.tools:
        known = ", ".join(agent.tools)
        message = f"step {position} names the tool {quoted(tool)}; {agent.name} has: {known}"
        yield Problem("TOOL_UNKNOWN", message, step.line("tool"))
    elif "args" in step.fields:
        arguments = read_arguments(step.text("args"))
        if arguments is None:
            yield unreadable_arguments(step, position)
            return
        for fault in _schema_faults(arguments, agent.tools[tool], tool):
            yield Problem(
                "ARGS_INVALID",
                f"step {position}'s arguments for {tool}: {fault}",
                step.line("args"),
            )


def unreadable_arguments(step: WrittenStep, position: int) -> Problem:
    message = f"step {position}'s arguments are not a JSON object: {quoted(step.text('args'))}"
    return Problem("ARGS_INVALID", message, step.line("args"))


def _schema_faults(arguments: dict[str, Any], schema: Mapping[str, Any], tool: str) -> list[str]:
    # Imported here because most plans are checked with no catalogue.
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        validator = validator_for(dict(schema), Draft202012Validator)
        validator.check_schema(dict(schema))
        # An empty registry keeps a `$ref` from being fetched over the network.
        errors = list(validator(dict(schema), registry=Registry()).iter_errors(arguments))
    except (SchemaError, Unresolvable, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"the schema of the tool {tool!r} cannot be used: {cause}") from error
    # A value such as "{step_2}" is filled in at run time, so its type is not known yet.
    return [
        f"{'.'.join(map(str, error.path))}: {error.message}" if error.path else error.message
        for error in errors
        if not (isinstance(error.instance, str) and mentioned_steps(error.instance))
    ]
