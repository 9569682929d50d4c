"""What tracers share: a tree of timed spans, in which each tool's span is a step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from spin_dspy.data.readers import chat
from spin_dspy.data.readers.calls import Call, agent_run, share_tokens
from spin_dspy.data.readers.found import (
    QUERY_KEYS,
    EmptyRun,
    FoundRun,
    Unreadable,
    arguments,
    content_hash,
    first_of,
    output_text,
)

Kind = Literal["tool", "model", "other"]

_ANSWER_KEYS = ("answer", "response", "output", "result")


@dataclass(slots=True)
class Span:
    trace: str
    id: str
    parent: str | None
    name: str
    kind: Kind
    start: float  # in seconds
    end: float | None
    inputs: Any = None
    outputs: Any = None
    error: str | None = None
    usage: chat.Usage | None = None

    @property
    def seconds(self) -> float | None:
        return None if self.end is None else round(self.end - self.start, 6)

    @property
    def tokens(self) -> float:
        return self.usage.sent + self.usage.received if self.usage else 0


def trace_runs(listed: Iterable[Span]) -> list[FoundRun]:
    """Give the run of one trace's spans."""
    by_id = {span.id: span for span in listed}
    spans = sorted(by_id.values(), key=lambda span: (span.start, span.parent in by_id))
    if not spans:
        raise EmptyRun("the trace has no spans")
    root, above = spans[0], _enclosing(by_id)
    calls = _calls(spans, above)
    if not calls:
        return [_from_messages(spans)]
    asked = (question_in(span.inputs) for span in spans if span.kind != "tool")
    if (turn := next(filter(None, asked), None)) is None:
        raise Unreadable("the trace holds no question: turn on the capture of inputs or messages")
    run = agent_run(turn.query, calls)
    run.context = turn.context or None
    outer = [span for span in reversed(spans) if span.kind == "model" and span.id not in above]
    run.answer = next(filter(None, (_answer_in(span.outputs) for span in [root, *outer[:1]])), None)
    usages = [span.usage for span in spans if span.usage and _counts(span, above)]
    run.effort = chat.effort_of(calls, usages or list(filter(None, [root.usage])))
    if root.seconds is not None:
        run.effort = {**run.effort, "seconds": root.seconds}
    return [FoundRun(run, content_hash((root.trace, root.start, turn.query)), root.trace)]


def _enclosing(by_id: dict[str, Span]) -> dict[str, Span]:
    """For each span inside a tool's or a model's span, the outermost such span."""
    children: dict[str | None, list[Span]] = {}
    for span in by_id.values():
        children.setdefault(span.parent if span.parent in by_id else None, []).append(span)
    above: dict[str, Span] = {}
    waiting = list(children.get(None, ()))
    for span in waiting:
        outer = above.get(span.id, span)
        for child in children.get(span.id, ()):
            # Some clients run the tools inside the model's span. Those are steps all the same.
            if outer.kind == "tool" or (outer.kind == "model" and child.kind != "tool"):
                above[child.id] = outer
            waiting.append(child)
    return above


def _counts(span: Span, above: dict[str, Span]) -> bool:
    """Whether a span's tokens are a model call's own, and no enclosing call reports them too."""
    outer = above.get(span.id)
    return span.kind == "model" and not (outer and outer.kind == "model" and outer.usage)


def _calls(spans: Sequence[Span], above: dict[str, Span]) -> list[Call]:
    calls: dict[str, Call] = {}
    asked: list[tuple[float, list[Call]]] = []  # each reply's tokens, and the calls after it
    reply, round_, busy_until = "", 0, 0.0
    for span in spans:
        outer = above.get(span.id)
        tokens = span.tokens if _counts(span, above) else 0
        if outer and outer.id in calls:
            share_tokens([calls[outer.id]], tokens)
        elif outer and asked:
            asked[-1] = asked[-1][0] + tokens, asked[-1][1]
        elif span.kind == "model":
            asked.append((tokens, []))
            reply, round_ = output_text(span.outputs) or "", round_ + 1
        elif span.kind == "tool" and not outer:
            # Tools that one reply asked for are independent, even if they ran one after another.
            round_ += span.start >= busy_until and not _asked_for(span, reply)
            busy_until = max(busy_until, span.end or span.start)
            calls[span.id] = call = _call(span, round_)
            if asked:
                asked[-1][1].append(call)
    for tokens, made in asked:
        share_tokens(made, tokens)
    return list(calls.values())


def _asked_for(tool: Span, reply: str) -> bool:
    values = (arguments(tool.inputs) or {}).values()
    return tool.name in reply and all(value in reply for value in values if isinstance(value, str))


def _call(span: Span, round_: int) -> Call:
    call = Call(
        span.name, span.inputs, round_, None, span.outputs, span.error, seconds=span.seconds
    )
    match chat.unwrapped(span.inputs):
        case {"type": "tool_call", "args": args}:
            call.args = args
    match chat.unwrapped(span.outputs):
        case {"type": "tool", "content": content} as message:
            call.output = content
            call.error = span.error or (content if message.get("status") == "error" else None)
    return call


def _from_messages(spans: Sequence[Span]) -> FoundRun:
    """Where only the model's calls were traced, their messages still show the tools' calls."""
    models = [span for span in spans if span.kind == "model"]
    for span in [*models[-1:], spans[0]]:
        messages = chat.exchange(span.inputs, span.outputs)
        # Only the last turn is this trace's: the earlier ones had traces of their own.
        if chat.turns_of(messages)[-1].calls:
            found = chat.conversation_runs(messages)[-1]
            found.id, found.turn = span.trace, 1
            return found
    raise EmptyRun("it called no tool")


def question_in(inputs: Any) -> chat.Turn | None:
    """Find the user's request among a function's inputs."""
    if messages := chat.messages_in(inputs):
        turn = chat.turns_of(messages)[-1]
        return turn if turn.query else None
    if isinstance(inputs, dict):
        candidates = (first_of(inputs, (*QUERY_KEYS, "messages")), *inputs.values())
        return next(filter(None, map(question_in, candidates)), None)
    match inputs:
        case str(text) | [str(text)] if text.strip():
            return chat.Turn(text)
    return None


def _answer_in(outputs: Any) -> str | None:
    if messages := chat.messages_in(outputs):
        return chat.turns_of(messages)[-1].answer or None
    if isinstance(outputs, dict):
        texts = (value for value in outputs.values() if isinstance(value, str))
        outputs = first_of(outputs, _ANSWER_KEYS) or next(texts, None)
    return output_text(outputs)
