"""LangSmith's runs, which are spans: one a row, or a root with its `child_runs`."""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from spin_dspy.data.readers.messages import CONVERSATION_IDS, Responses, TokenCounts, messages_in
from spin_dspy.data.readers.records import PieceReader, Record, decoded, first_of, has, id_text
from spin_dspy.data.readers.spans import Kind, Span, trace_runs
from spin_dspy.data.readers.turns import Conversation

_KINDS: dict[str, Kind] = {"tool": "tool", "llm": "model"}


class _Run(Struct):
    id: str
    name: str
    run_type: str
    start_time: datetime
    end_time: datetime | None = None
    trace_id: str | None = None
    parent_run_id: str | None = None
    inputs: Any = None
    outputs: Any = None
    error: str | None = None
    extra: Any = None
    prompt_tokens: float | None = None
    completion_tokens: float | None = None
    child_runs: "list[_Run] | None" = None


def reader(responses: Responses) -> PieceReader:
    return PieceReader(_recognises, _pieces, partial(trace_runs, responses))


def _recognises(record: Record) -> bool:
    return has(record, "run_type", "start_time")


def _pieces(record: Record) -> list[tuple[str | None, Span]]:
    run = msgspec.convert(record, _Run, strict=False)
    trace_id = run.trace_id or run.id
    return [(trace_id, span) for span in _spans(run, trace_id, None)]


def _spans(run: _Run, trace_id: str, parent: str | None) -> Iterator[Span]:
    kind = _KINDS.get(run.run_type, "other")
    inputs, outputs = decoded(run.inputs), decoded(run.outputs) or None
    if kind == "tool":  # the tracer wraps whatever is not a dictionary
        inputs, outputs = _sole(inputs, "input"), _sole(outputs, "output")
    usage = None
    if run.prompt_tokens:
        usage = TokenCounts(run.prompt_tokens, run.completion_tokens)
    elif kind == "model" and (replies := Conversation(messages_in(outputs)).turn.replies):
        usage = replies[0].usage
    yield Span(
        trace_id,
        run.id,
        run.parent_run_id or parent,
        run.name,
        kind,
        _seconds(run.start_time),
        _seconds(run.end_time) if run.end_time else None,
        inputs,
        outputs,
        run.error,
        usage,
        _thread(run),
    )
    for child in run.child_runs or ():
        yield from _spans(child, trace_id, run.id)


def _thread(run: _Run) -> str | None:
    match decoded(run.extra):
        case {"metadata": dict(metadata)}:
            return id_text(first_of(metadata, CONVERSATION_IDS))
    return None


def _sole(value: Any, key: str) -> Any:
    return value[key] if isinstance(value, dict) and list(value) == [key] else value


def _seconds(time: datetime) -> float:
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
