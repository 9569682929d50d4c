"""Predictions of `dspy.ReAct`: its `history`, or the `trajectory` of older releases."""

from collections.abc import Iterator
from itertools import count, takewhile
from typing import Any

import msgspec
from msgspec import Struct

from spin_dspy.data.readers.calls import add_our_keys
from spin_dspy.data.readers.chat import conversation_runs
from spin_dspy.data.readers.collect import Reader
from spin_dspy.data.readers.found import (
    FoundRun,
    Origin,
    Record,
    Unreadable,
    content_hash,
    id_text,
    output_text,
)
from spin_dspy.data.readers.spans import question_in

_NOT_INPUTS = ("turn_budget", "next_thought", "tool_calls")
_OWN_KEYS = ("history", "trajectory", "answer", "reasoning", "termination_reason")
_FAILED = "Execution error in "  # how an old trajectory marks a tool that raised


class _Results(Struct):
    tool_call_results: list[Record] = []


class _Calls(Struct):
    tool_calls: list[Record] = []
    tool_call_results: _Results | None = None


def _recognises(record: Record) -> bool:
    match record:
        case {"trajectory": {"tool_name_0": _}} | {
            "history": {"messages": [{"tool_calls": _}, *_]}
        }:
            return True
    return False


def _read(record: Record, _: Origin) -> list[FoundRun]:
    is_old = isinstance(record.get("trajectory"), dict)
    messages = _from_trajectory(record) if is_old else _from_history(record["history"]["messages"])
    runs = conversation_runs(list(messages), id_text(record.get("id")))
    # ReAct numbers its calls the same way each time, so only the rest tells two trials apart.
    rest = {key: value for key, value in record.items() if key not in _OWN_KEYS}
    for found in runs:
        found.content = content_hash((found.content, rest))
    add_our_keys(runs, record)
    return runs


READER = Reader(_recognises, _read)


def _from_history(events: Any) -> Iterator[Record]:
    """The first event after each `submit` holds the inputs of a new question."""
    answered = True
    for event in msgspec.convert(events, list[Record]):
        if answered:
            asked = question_in({key: event[key] for key in event if key not in _NOT_INPUTS})
            yield {"role": "user", "content": asked.query if asked else ""}
        made = msgspec.convert(event.get("tool_calls") or {}, _Calls)
        calls = [call for call in made.tool_calls if call.get("name") != "submit"]
        yield {"role": "assistant", "tool_calls": calls}
        answered = False
        for result in (made.tool_call_results or _Results()).tool_call_results:
            value = result.get("value")
            if result.get("name") != "submit":
                yield {**result, "role": "tool", "content": value}
            elif not result.get("is_error"):
                answered = True
                outputs = list(value.values()) if isinstance(value, dict) else []
                answer = outputs[0] if len(outputs) == 1 else value
                yield {"role": "assistant", "content": output_text(answer)}


def _from_trajectory(record: Record) -> Iterator[Record]:
    outputs = (*_OWN_KEYS, "id", "source", "scenario")
    asked = question_in({key: value for key, value in record.items() if key not in outputs})
    if asked is None:
        raise Unreadable("this ReAct trajectory lacks its question: add it under `question`")
    yield {"role": "user", "content": asked.query}
    logged = record["trajectory"]
    for n in takewhile(lambda n: logged.get(f"tool_name_{n}") not in (None, "finish"), count()):
        call = {"name": logged[f"tool_name_{n}"], "args": logged.get(f"tool_args_{n}")}
        output = logged.get(f"observation_{n}")
        yield {"role": "assistant", "tool_calls": [call]}
        yield {"role": "tool", "content": output, "is_error": str(output).startswith(_FAILED)}
    yield {"role": "assistant", "content": output_text(record.get("answer"))}
