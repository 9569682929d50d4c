"""Runs of the current AssetOpsBench and its forks: plan-execute steps, and agents' turns."""

from typing import Any

import msgspec
from msgspec import Struct

from spin_dspy.data.readers.collect import Reader
from spin_dspy.data.readers.found import (
    FoundRun,
    Id,
    Origin,
    Record,
    Text,
    arguments,
    check_size,
    content_hash,
    has,
    id_text,
    logged_step,
    output_text,
)
from spin_dspy.data.runs import Run, StepRecord

_NO_TOOL = (None, "", "none", "None", "NONE", "null")
_ARGUMENTS_IN_TASK = 300  # characters


class _Step(Struct):
    """A step of `plan`, or of `trajectory`, which adds what came of it."""

    task: Text
    step: int | None = None
    step_number: int | None = None
    server: str | None = None
    agent: str | None = None
    tool: str | None = None
    tool_args: Record | str | None = None
    dependencies: list[int] | None = None
    expected_output: str | None = None
    response: Any = None
    error: Any = None
    duration_ms: float | None = None


class _Call(Struct):
    name: Text
    input: Record | str | None = None
    arguments: Record | str | None = None
    output: Any = None


class _Turn(Struct):
    tool_calls: list[_Call] | None = None
    input_tokens: float | None = None
    output_tokens: float | None = None


class _Scenario(Struct):
    id: Id = None
    characteristic_form: str | None = None


class _Usage(Struct):
    requests: float | None = None
    input_tokens: float | None = None
    output_tokens: float | None = None


class _RunnerMeta(Struct):
    duration_seconds: float | None = None


class _Header(Struct):
    question: Text
    answer: str | None = None
    run_id: Id = None
    scenario_id: Id = None
    scenario: _Scenario | Id = None
    runner: Any = None
    model: Any = None
    usage: _Usage | None = None
    runner_meta: _RunnerMeta | None = None


class _Planned(Struct):
    plan: list[_Step] | None = None
    trajectory: list[_Step] | None = None


class _Turns(Struct):
    turns: list[_Turn] | None = None


def _recognises(record: Record) -> bool:
    return any(has(record, "question", key) for key in ("trajectory", "history", "plan"))


def _read(record: Record, _: Origin) -> list[FoundRun]:
    header = msgspec.convert(record, _Header, strict=False)
    history = record.get("trajectory") or record.get("history") or []
    if isinstance(history, list) and history and _is_turn(history[0]):
        history = {"turns": history}
    logged: _Turns | _Planned
    if isinstance(history, dict):
        logged = msgspec.convert(history, _Turns, strict=False)
        steps, effort = _from_turns(logged.turns or [], header.answer)
    else:
        logged = msgspec.convert(record | {"trajectory": history}, _Planned, strict=False)
        steps, effort = _from_plan(logged.plan or [], logged.trajectory or [])
    check_size(header.question, len(steps))
    scenario = header.scenario
    if not isinstance(scenario, _Scenario):
        scenario = _Scenario(scenario)
    run = Run(
        header.question,
        steps,
        answer=header.answer,
        expected=scenario.characteristic_form,
        effort=effort | _reported_effort(header),
    )
    scenario_id = id_text(scenario.id if header.scenario_id is None else header.scenario_id)
    return [FoundRun(run, content_hash((header, logged)), id_text(header.run_id), scenario_id)]


READER = Reader(_recognises, _read)


def _is_turn(entry: object) -> bool:
    return (
        isinstance(entry, dict)
        and not entry.get("task")
        and ("tool_calls" in entry or "role" in entry)
    )


def _from_plan(
    plan: list[_Step], results: list[_Step]
) -> tuple[list[StepRecord], dict[str, float]]:
    """Pair by step number: steps run in the order of their dependencies, or not at all."""
    waiting: dict[int, list[_Step]] = {}
    for place, result in enumerate(results, 1):
        waiting.setdefault(result.step or result.step_number or place, []).append(result)
    pairs: list[tuple[_Step, _Step | None]] = []
    positions: dict[int, int] = {}
    for position, planned in enumerate(plan, 1):
        number = planned.step or planned.step_number or position
        positions.setdefault(number, position)
        ran = waiting.get(number)
        pairs.append((planned, ran.pop(0) if ran else None))
    pairs += [(result, result) for unplanned in waiting.values() for result in unplanned]
    steps = [_record(number, *pair, positions) for number, pair in enumerate(pairs, 1)]
    effort: dict[str, float] = {}
    if results:
        effort["tool_calls"] = sum([result.tool not in _NO_TOOL for result in results])
    if durations := [result.duration_ms for result in results if result.duration_ms is not None]:
        effort["seconds"] = sum(durations) / 1000
    return steps, effort


def _record(
    number: int, planned: _Step, result: _Step | None, positions: dict[int, int]
) -> StepRecord:
    ran = result or planned
    tool = None if ran.tool in _NO_TOOL else ran.tool
    output = output_text(ran.response)
    if tool is None and ran.tool is not None and planned.expected_output in (None, output):
        output = None  # the `none` tool echoes the expected output, which is no evidence
    return logged_step(
        output,
        ran.error,
        ran=result is not None,
        number=number,
        task=planned.task,
        agent=ran.server or ran.agent or "",
        depends_on=[positions.get(step, step) for step in planned.dependencies or ()],
        expected_output=planned.expected_output or "",
        tool=tool,
        args=arguments(ran.tool_args),
        seconds=None if ran.duration_ms is None else ran.duration_ms / 1000,
    )


def _from_turns(
    turns: list[_Turn], answer: str | None
) -> tuple[list[StepRecord], dict[str, float]]:
    """An agent writes no plan, so each of its tool calls stands for a step."""
    calls = [call for turn in turns for call in turn.tool_calls or ()]
    effort: dict[str, float] = {"tool_calls": len(calls), "api_calls": len(turns)}
    if any(turn.input_tokens for turn in turns):
        effort["tokens_sent"] = sum(turn.input_tokens or 0 for turn in turns)
        effort["tokens_received"] = sum(turn.output_tokens or 0 for turn in turns)
    steps = [_call_record(number, call) for number, call in enumerate(calls, 1)]
    if turns and answer and not steps:
        task = "Answer without calling a tool"
        steps = [StepRecord(number=1, task=task, agent="", state="done", output=answer)]
    return steps, effort


def _call_record(number: int, call: _Call) -> StepRecord:
    # Some runners qualify a tool's name, as in mcp__iot__sites.
    server, _, tool = call.name.removeprefix("mcp__").rpartition("__")
    args = arguments(call.input or call.arguments)
    listed = ", ".join(f"{name}={value}" for name, value in (args or {}).items())
    task = f"Call {tool} with {listed[:_ARGUMENTS_IN_TASK]}" if listed else f"Call {tool}"
    agent = server or tool
    return logged_step(call.output, number=number, task=task, agent=agent, tool=tool, args=args)


def _reported_effort(header: _Header) -> dict[str, float]:
    usage = header.usage or _Usage()
    reported = {
        "api_calls": usage.requests,
        "tokens_sent": usage.input_tokens,
        "tokens_received": usage.output_tokens,
        "seconds": (header.runner_meta or _RunnerMeta()).duration_seconds,
    }
    return {name: amount for name, amount in reported.items() if amount is not None}
