"""Predictions of `dspy.ReAct`: its `history`, or the `trajectory` of older releases."""

from collections.abc import Iterator, Sequence
from itertools import count, takewhile
from typing import Any

import msgspec
from msgspec import Struct

from spin_dspy.data.readers.calls import add_our_keys
from spin_dspy.data.readers.records import (
    QUERY_KEYS,
    Location,
    LoggedRun,
    Reader,
    Record,
    Unreadable,
    first_of,
    id_text,
    output_text,
)
from spin_dspy.data.readers.turns import Conversation, turn_runs

ANSWER_KEYS = ("answer", "response", "output", "result")

# What ReAct adds to the inputs and outputs of its signature.
_OWN_KEYS = (
    *("history", "trajectory", "reasoning", "termination_reason"),
    *("turn_budget", "next_thought", "tool_calls"),
)
_FAILED = "Execution error in "  # how an old trajectory marks a tool that raised


class _Results(Struct):
    tool_call_results: list[Record] = []


class _Calls(Struct):
    tool_calls: list[Record] = []
    tool_call_results: _Results | None = None


def _recognises(record: Record) -> bool:
    match record:
        case {"trajectory": {"tool_name_0": _}}:
            return True
        case {"history": {"messages": list(events)}}:
            return any(isinstance(event, dict) and "tool_calls" in event for event in events)
    return False


def _read(record: Record, _: Location) -> list[LoggedRun]:
    if isinstance(record.get("trajectory"), dict):
        read = Conversation(_from_trajectory(record))
    else:
        read = Conversation(history_messages(record["history"]["messages"]))
    # ReAct numbers its calls the same way each time, so only the rest tells two trials apart.
    rest = {key: value for key, value in record.items() if key not in (*_OWN_KEYS, "answer")}
    runs = turn_runs(read.turns, read.unread, id_text(record.get("id")), mark=rest)
    add_our_keys(runs, record)
    return runs


READER = Reader(_recognises, _read)


def fields_text(fields: Record, names: Sequence[str]) -> str:
    """The field with one of these names, or the only text. Of several texts, none is chosen."""
    if isinstance(named := first_of(fields, names), str):
        return named
    texts = {k: v for k, v in fields.items() if isinstance(v, str) and v and k not in _OWN_KEYS}
    if len(texts) == 1:
        return texts.popitem()[1]
    return "\n".join(f"{name}: {text}" for name, text in texts.items())


def asked_calls(event: Record) -> list[Record]:
    """The calls in one of ReAct's replies. `submit` only returns the answer."""
    made = msgspec.convert(event.get("tool_calls") or {}, _Calls)
    return [call for call in made.tool_calls if call.get("name") != "submit"]


def history_messages(events: Any) -> Iterator[Record]:
    """Turn a `dspy.History` into chat messages. The event that opens a turn holds its inputs."""
    for event in msgspec.convert(events, list[Record]):
        made = msgspec.convert(event.get("tool_calls") or {}, _Calls)
        results = (made.tool_call_results or _Results()).tool_call_results
        submitted = [r for r in results if r.get("name") == "submit" and not r.get("is_error")]
        outputs = submitted[-1].get("value") if submitted else {}
        if not isinstance(outputs, dict):
            outputs = {"answer": outputs}
        if "tool_calls" not in event:  # an earlier question and its answer, as DSPy documents them
            asked = first_of(event, QUERY_KEYS)
            outputs = {k: v for k, v in event.items() if asked is not None and v is not asked}
        inputs = {key: value for key, value in event.items() if key not in outputs}
        yield {"role": "user", "content": fields_text(inputs, QUERY_KEYS)}
        yield {"role": "assistant", "tool_calls": asked_calls(event)}
        for result in results:
            if result.get("name") != "submit":
                yield {**result, "role": "tool", "content": result.get("value")}
        if outputs:
            answer = next(iter(outputs.values())) if len(outputs) == 1 else outputs
            yield {"role": "assistant", "content": output_text(answer)}


def _from_trajectory(record: Record) -> Iterator[Record]:
    question = first_of(record, QUERY_KEYS)
    if not isinstance(question, str):
        raise Unreadable("this ReAct trajectory lacks its question: add it under `question`")
    yield {"role": "user", "content": question}
    logged = record["trajectory"]
    for n in takewhile(lambda n: logged.get(f"tool_name_{n}") not in (None, "finish"), count()):
        call = {"name": logged[f"tool_name_{n}"], "args": logged.get(f"tool_args_{n}")}
        output = logged.get(f"observation_{n}")
        yield {"role": "assistant", "tool_calls": [call]}
        yield {"role": "tool", "content": output, "is_error": str(output).startswith(_FAILED)}
    yield {"role": "assistant", "content": output_text(record.get("answer"))}
