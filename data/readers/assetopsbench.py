"""Runs of the current AssetOpsBench and its forks: plan-execute steps, and agents' turns."""

from collections import defaultdict
from typing import Any

import msgspec
from msgspec import Struct

from spin_dspy.data.outcomes import LABEL_COLUMNS
from spin_dspy.data.readers.calls import LoggedCall, call_steps, share_tokens
from spin_dspy.data.readers.judgements import tool_names
from spin_dspy.data.readers.logged_steps import run_of_rows
from spin_dspy.data.readers.records import (
    Id,
    Location,
    LoggedRun,
    Reader,
    Record,
    Text,
    check_size,
    content_hash,
    first_of,
    has,
    id_text,
    output_text,
)
from spin_dspy.data.runs import Run, StepRecord
from spin_dspy.plan.fields import field_of, names_needs

_NO_TOOL = (None, "", "none", "None", "NONE", "null")
_AS_RUN = ("server", "agent", "tool", "tool_args", "response", "error")
# The runner's logs hold only the steps that it was given, so our adapter marks a cut in them: as
# `already_cut` (in version 0.1, in each step), and with this after the last expected output.
CUT_MARK = " [spin-dspy skipped other steps]"


class _Step(Struct):
    """What the runner logs of a step, beside the plan's own keys."""

    step: int | None = None
    step_number: int | None = None
    tool: str | None = None
    expected_output: str | None = None
    response: Any = None
    duration_ms: float | None = None
    already_cut: bool | None = None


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
    expected_tools: Any = None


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
    already_cut: bool | None = None


class _Turns(Struct):
    turns: list[_Turn] | None = None


def _recognises(record: Record) -> bool:
    history = first_of(record, ("trajectory", "history"))
    if has(record, "question") and history is not None:
        return not _is_chat(history)
    # A `plan` with no step numbers, or with a label, is the minimal form.
    plan = record.get("plan")
    return (
        has(record, "question")
        and isinstance(plan, list)
        and all(isinstance(step, dict) and _number(step) for step in plan)
        and record.keys().isdisjoint(LABEL_COLUMNS)
    )


def _number(step: Record) -> str | None:
    return id_text(first_of(step, ("step", "step_number")))


def _is_chat(history: object) -> bool:
    """An agent's turns are all the model's, and hold their own results. A chat has other roles."""
    entries = history if isinstance(history, list) else []
    return any(isinstance(e, dict) and e.get("role") in ("user", "tool") for e in entries)


def _read(record: Record, _: Location) -> list[LoggedRun]:
    header = msgspec.convert(record, _Header, strict=False)
    history = record.get("trajectory") or record.get("history") or []
    if isinstance(history, list) and history and _is_turn(history[0]):
        history = {"turns": history}
    warnings: list[str] = []
    if isinstance(history, dict):
        run = _from_turns(header, msgspec.convert(history, _Turns, strict=False).turns or [])
    else:
        plan, results = msgspec.convert([record.get("plan") or [], history], list[list[Record]])
        run = _from_plan(header.question, plan, results, warnings)
    scenario = header.scenario
    if not isinstance(scenario, _Scenario):
        scenario = _Scenario(scenario)
    run.already_cut |= bool(header.already_cut)
    run.answer, run.expected = header.answer, scenario.characteristic_form
    run.expected_tools = tool_names(scenario.expected_tools)
    run.effort = {**run.effort, **_reported_effort(header)}
    scenario_id = id_text(scenario.id if header.scenario_id is None else header.scenario_id)
    # The whole record is hashed: a repeated trial may differ only in a timing that we do not read.
    content, run_id = content_hash(record), id_text(header.run_id)
    return [LoggedRun(run, content, run_id, scenario_id, warnings=warnings)]


READER = Reader(_recognises, _read)


def _is_turn(entry: object) -> bool:
    return (
        isinstance(entry, dict)
        and not entry.get("task")
        and ("tool_calls" in entry or "role" in entry)
    )


def _from_plan(query: str, plan: list[Record], results: list[Record], warnings: list[str]) -> Run:
    """Pair by step number: steps run in the order of their dependencies, or not at all."""
    waiting = defaultdict(list)
    for place, result in enumerate(results, 1):
        waiting[_number(result) or str(place)].append(result)
    pairs: list[tuple[Record, Record]] = []
    for place, planned in enumerate(plan, 1):
        ran = waiting[_number(planned) or str(place)]
        pairs.append((planned, ran.pop(0) if ran else {}))
    pairs += [(result, result) for unplanned in waiting.values() for result in unplanned]
    run = run_of_rows(query, [_row(*pair) for pair in pairs], warnings)
    for place, (_, result) in enumerate(pairs):
        if result and run.steps[place].state == "planned":
            run.steps[place] = run.steps[place].model_copy(update={"state": "done"})
    # The runner fills a step's arguments in only when it runs it, after any cut.
    run.planned = [
        step
        if planned is not result and planned.get("tool_args")
        else step.model_copy(update={"args": None})
        for step, (planned, result) in zip(run.steps, pairs, strict=True)
    ]
    logged = msgspec.convert([*plan, *results], list[_Step], strict=False)
    run.already_cut = any(
        step.already_cut or (step.expected_output or "").endswith(CUT_MARK) for step in logged
    )
    done = logged[len(plan) :]
    effort: dict[str, float] = {}
    if done:
        effort["tool_calls"] = sum(step.tool not in _NO_TOOL for step in done)
    if durations := [step.duration_ms for step in done if step.duration_ms is not None]:
        effort["seconds"] = sum(durations) / 1000
    run.effort = effort
    return run


def _row(planned: Record, result: Record) -> Record:
    """A step as the plan has it, with the server, tool and arguments that it ran with."""
    row = {key: value for key, value in planned.items() if field_of(key) or names_needs(key)}
    row |= {key: result[key] for key in _AS_RUN if result.get(key) is not None}
    step = msgspec.convert(planned | result, _Step, strict=False)
    expected = step.expected_output and step.expected_output.removesuffix(CUT_MARK)
    row["expected_output"] = expected
    if step.tool in _NO_TOOL:
        row["tool"] = None
        # The `none` tool echoes the expected output, which is no evidence.
        if step.tool is not None and expected in (None, output_text(step.response)):
            row["response"] = None
    if step.duration_ms is not None:
        row["seconds"] = step.duration_ms / 1000
    return row


def _from_turns(header: _Header, turns: list[_Turn]) -> Run:
    calls: list[LoggedCall] = []
    for number, turn in enumerate(turns):
        made = [
            LoggedCall(c.name, c.input or c.arguments, number, output=c.output)
            for c in turn.tool_calls or ()
        ]
        share_tokens(made, (turn.input_tokens or 0) + (turn.output_tokens or 0))
        calls += made
    effort: dict[str, float] = {"tool_calls": len(calls), "api_calls": len(turns)}
    if any(turn.input_tokens for turn in turns):
        effort["tokens_sent"] = sum(turn.input_tokens or 0 for turn in turns)
        effort["tokens_received"] = sum(turn.output_tokens or 0 for turn in turns)
    steps = call_steps(calls)
    if turns and header.answer and not steps:
        task = "Answer without calling a tool"
        steps = [StepRecord(number=1, task=task, agent="", state="done", output=header.answer)]
    check_size(header.question, len(steps))
    return Run(header.question, steps, effort=effort, inferred_dependencies=True, tool_loop=True)


def _reported_effort(header: _Header) -> dict[str, float]:
    usage = header.usage or _Usage()
    reported = {
        "api_calls": usage.requests,
        "tokens_sent": usage.input_tokens,
        "tokens_received": usage.output_tokens,
        "seconds": (header.runner_meta or _RunnerMeta()).duration_seconds,
    }
    return {name: amount for name, amount in reported.items() if amount is not None}
