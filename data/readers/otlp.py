"""OpenTelemetry spans with the GenAI conventions, as OTLP JSON. A trace may span many lines."""

from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from spin_dspy.data.readers.messages import Responses, TokenCounts
from spin_dspy.data.readers.records import (
    LoggedRun,
    PieceReader,
    Record,
    decoded,
    first_of,
    has,
    id_text,
)
from spin_dspy.data.readers.spans import Kind, Span, trace_runs
from spin_dspy.data.readers.turns import token_effort
from spin_dspy.data.runs import Run

_KINDS: dict[str, Kind] = {
    "execute_tool": "tool",
    "chat": "model",
    "text_completion": "model",
    "generate_content": "model",
}
_INPUTS = ("gen_ai.tool.call.arguments", "gen_ai.input.messages")
_OUTPUTS = ("gen_ai.tool.call.result", "gen_ai.output.messages", "final_result")
_FAILED = (2, "STATUS_CODE_ERROR")


class _Attribute(Struct):
    key: str
    value: Any = None


class _Event(Struct):
    attributes: list[_Attribute] = []


class _Status(Struct):
    code: int | str = 0
    message: str = ""


class _Span(_Event, rename="camel", kw_only=True):
    trace_id: str
    span_id: str
    start_time_unix_nano: float
    end_time_unix_nano: float | None = None
    parent_span_id: str | None = None
    name: str = ""
    events: list[_Event] = []
    status: _Status | None = None


class _Scope(Struct):
    spans: list[_Span] = []


class _Resource(Struct, rename="camel"):
    scope_spans: list[_Scope] = []


class _Export(Struct, rename="camel"):
    resource_spans: list[_Resource]


def reader(responses: Responses) -> PieceReader:
    return PieceReader(_recognises, _pieces, partial(_read, responses))


def _read(responses: Responses, spans: list[Span]) -> list[LoggedRun]:
    """A trace of AssetOpsBench holds no steps, but only it has the tokens of a plan's run."""
    root = next((span for span in spans if span.run_id), None)
    if not (root and root.run_id and root.usage) or any(span.kind != "other" for span in spans):
        return trace_runs(responses, spans)
    run = Run("", [], effort=token_effort([root.usage]))
    return [LoggedRun(run, hash(root.trace), adds_to=(root.run_id, None))]


def _recognises(record: Record) -> bool:
    return has(record, "resourceSpans")


def _pieces(record: Record) -> list[tuple[str | None, Span]]:
    return [
        (span.trace_id, _span(span))
        for resource in msgspec.convert(record, _Export, strict=False).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


def _span(span: _Span) -> Span:
    # The conventions allow the messages on an event of the span, too.
    known = {a.key: _value(a.value) for held in (*span.events, span) for a in held.attributes}
    error = None
    if span.status and span.status.code in _FAILED:
        cause = span.status.message or first_of(known, ("exception.message", "error.type"))
        error = str(cause or "the span failed")
    usage = {key.removeprefix("gen_ai.usage."): value for key, value in known.items()}
    return Span(
        span.trace_id,
        span.span_id,
        span.parent_span_id,
        str(known.get("gen_ai.tool.name") or span.name.removeprefix("execute_tool ")),
        _KINDS.get(str(known.get("gen_ai.operation.name")), "other"),
        span.start_time_unix_nano / 1e9,
        span.end_time_unix_nano and span.end_time_unix_nano / 1e9,
        decoded(first_of(known, _INPUTS)),
        decoded(first_of(known, _OUTPUTS)),
        error,
        TokenCounts.of_span(usage),
        id_text(first_of(known, ("gen_ai.conversation.id", "session.id"))),
        id_text(known.get("agent.run_id")),
    )


def _value(wrapped: Any) -> Any:
    """Unwrap OTLP's `AnyValue`, which holds a value under the name of its type."""
    match wrapped:
        case {"arrayValue": {"values": list(values)}}:
            return [_value(value) for value in values]
        case {"kvlistValue": {"values": list(values)}}:
            return {a.key: _value(a.value) for a in msgspec.convert(values, list[_Attribute])}
        case {"intValue": number}:
            return msgspec.convert(number, int, strict=False)
        case dict():
            return next(iter(wrapped.values()), None)
    return None
