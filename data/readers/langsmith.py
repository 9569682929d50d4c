"""LangSmith's runs, which are spans: one a row, or a root with its `child_runs`."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Struct

from spin_dspy.data.readers import chat
from spin_dspy.data.readers.collect import Reader
from spin_dspy.data.readers.found import FoundPart, Origin, Record, decoded, has
from spin_dspy.data.readers.spans import Kind, Span, trace_runs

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
    prompt_tokens: float | None = None
    completion_tokens: float | None = None
    child_runs: "list[_Run] | None" = None


def _read(record: Record, _: Origin) -> list[FoundPart]:
    run = msgspec.convert(record, _Run, strict=False)
    trace_id = run.trace_id or run.id
    return [FoundPart(span, trace_runs, trace_id) for span in _spans(run, trace_id, None)]


READER = Reader(lambda record: has(record, "run_type", "start_time"), _read)


def _spans(run: _Run, trace_id: str, parent: str | None) -> Iterator[Span]:
    kind = _KINDS.get(run.run_type, "other")
    inputs, outputs = decoded(run.inputs), decoded(run.outputs) or None
    if kind == "tool":  # the tracer wraps whatever is not a dictionary
        inputs, outputs = _sole(inputs, "input"), _sole(outputs, "output")
    usage = None
    if run.prompt_tokens:
        usage = chat.Usage(run.prompt_tokens, run.completion_tokens)
    elif kind == "model":
        usage = next(iter(chat.turns_of(chat.messages_in(outputs))[-1].usages), None)
    start, end = _seconds(run.start_time), _seconds(run.end_time) if run.end_time else None
    parent = run.parent_run_id or parent
    yield Span(
        trace_id, run.id, parent, run.name, kind, start, end, inputs, outputs, run.error, usage
    )
    for child in run.child_runs or ():
        yield from _spans(child, trace_id, run.id)


def _sole(value: Any, key: str) -> Any:
    return value[key] if isinstance(value, dict) and list(value) == [key] else value


def _seconds(time: datetime) -> float:
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
