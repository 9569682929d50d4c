"""What tracers share: a tree of timed spans.

The model's messages say what was asked and which calls it made. A tool's span adds the call's
result and time, or is a step of its own where code ran the tool.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any, Literal

from spin_dspy.data.readers import react
from spin_dspy.data.readers.calls import LoggedCall
from spin_dspy.data.readers.messages import Responses, TokenCounts, exchange, messages_in, unwrapped
from spin_dspy.data.readers.records import (
    QUERY_KEYS,
    EmptyRun,
    LoggedRun,
    Unreadable,
    arguments,
    first_of,
    output_text,
)
from spin_dspy.data.readers.turns import Conversation, ModelReply, Turn, token_effort, turn_runs

Kind = Literal["tool", "model", "other"]

MAX_DEPTH = 200


@dataclass(slots=True, eq=False)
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
    usage: TokenCounts | None = None
    conversation: str | None = None
    run_id: str | None = None  # of the run that AssetOpsBench saves apart from its trace

    @property
    def seconds(self) -> float | None:
        return None if self.end is None else round(self.end - self.start, 6)


def trace_runs(responses: Responses, listed: Sequence[Span]) -> list[LoggedRun]:
    """Give a run for each turn in one trace's spans."""
    by_id = {span.id: span for span in listed}
    spans = sorted(by_id.values(), key=lambda span: (span.start, span.parent in by_id))
    if not spans:
        raise EmptyRun("the trace has no spans")
    root, trace = spans[0], _Trace(spans, responses)
    turns, unread = trace.turns, trace.unread
    # A graph's final state holds results that no model was shown, and stands in for absent spans.
    final = Conversation(exchange(messages_in(root.inputs), root.outputs))
    if not turns:
        turns, unread = [final.turn], unread or final.unread
    elif final.turn.query == turns[-1].query and root.kind == "other":
        _add_known_calls(turns[-1], final.turn.calls)
    if any(turn.calls and not turn.query for turn in turns):
        raise Unreadable("the trace holds no question: turn on the capture of inputs or messages")
    state = arguments(root.outputs) or {}
    answer = state.get("structured_response", state)
    runs = turn_runs(turns, unread, root.trace, answer, mark="trace")
    conversation = next((span.conversation for span in spans if span.conversation), root.trace)
    for logged in runs:
        logged.conversation, logged.started = conversation, root.start
        if any(span.kind == "tool" for span in spans):
            logged.opening = None  # only a trace of one request is a snapshot of a turn
    if len(runs) == 1 and root.kind == "other":
        run = runs[0].run
        run.answer = _answer_in(root.outputs) or run.answer
        run.effort = {**token_effort([root.usage] if root.usage else []), **run.effort}
        if root.seconds is not None:
            run.effort = {**run.effort, "seconds": root.seconds}
    return runs


class _Trace:
    """Goes through the calls of models and tools in time, and gathers them into `turns`."""

    def __init__(self, spans: list[Span], responses: Responses) -> None:
        self.turns: list[Turn] = []
        self.unread: list[str] = []
        self._paths = _paths(spans)
        usages = _outer_usages(self._paths)
        self._tools = {span.name for span in usages if span.kind == "tool"}
        self._seen: dict[Span, Turn] = {}  # the last turn in each model's messages
        self._made: dict[Span, list[LoggedCall]] = {}  # the calls that its reply asked for
        self._read_models([span for span in usages if span.kind == "model"], responses)
        self._stated = cache(self._stated_by)
        self._by_question: dict[object, Turn] = {}
        self._waiting: list[LoggedCall] = []  # asked for, and with no span so far
        self._busy_until = 0.0
        self._gather(usages)

    def _read_models(self, spans: list[Span], responses: Responses) -> None:
        for span in spans:
            responses.add(span.inputs, span.outputs)
        for span in spans:
            read = Conversation(responses.sent_with(span.inputs, span.outputs))
            given = len(read.turn.calls)
            match span.outputs:
                case {"tool_calls": dict()}:
                    read.add([{"role": "assistant", "tool_calls": react.asked_calls(span.outputs)}])
                case _:
                    read.add(messages_in(span.outputs))
            for call in read.turn.calls:
                call.round = span.id, call.round
            self._seen[span], self._made[span] = read.turn, read.turn.calls[given:]
            self.unread += read.unread

    def _gather(self, usages: dict[Span, list[TokenCounts]]) -> None:
        # A tool that runs before any model belongs to what the first one was asked.
        seen = next((turn for turn in self._seen.values() if turn.query), Turn())
        since_model: list[LoggedCall] = []  # these share the tokens of the last model's reply
        spent: list[ModelReply] = []  # by calls that belong to no turn so far
        for span, used in usages.items():
            if span.kind == "model":
                seen = self._seen[span]
                turn = self._add_model(span, seen)
                calls = since_model = list(self._made[span])
            elif call := self._asked_for(span):
                turn, calls = self.turns[-1], [call]
            else:
                turn = self._turn_of(span, seen)
                calls = [self._add_unasked(span, turn)]
                since_model += calls
            if span.kind == "tool":
                self._busy_until = max(self._busy_until, span.end or span.start)
            spent += [ModelReply(usage, calls) for usage in used]
            if turn:
                turn.replies += spent
                spent = []
        for turn in self.turns:
            turn.calls = _in_order_of_starting(turn.calls)
        if self.turns:
            self.turns[-1].replies += spent

    def _add_model(self, span: Span, seen: Turn) -> Turn | None:
        """A model that calls no tool, such as a router or a closing check, opens no turn."""
        turn = self._turn_of(span, seen) if seen.calls else self._by_question.get(_question(seen))
        if turn:
            made = self._made[span]
            _add_known_calls(turn, seen.calls[: len(seen.calls) - len(made)])
            turn.calls += made
            turn.answer = seen.answer
            self._waiting = [call for call in self._waiting if not call.ran] + made
        return turn

    def _asked_for(self, span: Span) -> LoggedCall | None:
        """Find the call that a tool's span carried out, and give it the span's result."""
        ran = _call(span)
        named = [call for call in self._waiting if call.name == ran.name]
        exact = [call for call in named if arguments(call.args) == arguments(ran.args)]
        # A tracer may name the span after the function, and not after the tool.
        renamed = [call for call in self._waiting if not call.ran and call.name not in self._tools]
        call = next(iter(exact or named or renamed), None)
        if call:
            self._waiting = [other for other in self._waiting if other is not call]
            call.ran, call.output, call.error = True, ran.output, ran.error
            call.started, call.seconds = ran.started, ran.seconds
        return call

    def _add_unasked(self, span: Span, turn: Turn) -> LoggedCall:
        call = _call(span)
        if turn.calls and span.start < self._busy_until:
            call.round = turn.calls[-1].round  # tools that overlap in time are independent
        turn.calls.append(call)
        return call

    def _turn_of(self, span: Span, seen: Turn) -> Turn:
        """The turn that a span works on. `seen` is what its model, or the last one, was asked.

        All the work under a span that states a question is one turn, whatever prompts it takes,
        until a model with tools goes on to a later turn of the same conversation.
        """
        stated = next(filter(None, map(self._stated, self._paths[span])), None)
        is_model = span.kind == "model"
        if seen.query and _question(seen) in self._by_question and (is_model or not stated):
            return self._by_question[_question(seen)]
        asked_before = {("user", turn.query) for turn in self._seen.values()}
        follows = any(said in asked_before for said in seen.earlier[len(self._history) :])
        if stated and not (follows and is_model):
            earlier = stated.earlier or (seen.earlier if stated.query in seen.query else ())
            turn = self._by_question.get(stated) or Turn(stated.query, earlier)
        elif seen.query and (is_model or follows or not self.turns):
            turn = Turn(seen.query, seen.earlier)
        else:
            turn = self.turns[-1] if self.turns else Turn(self._texts_above(span))
        if turn not in self.turns:
            self.turns.append(turn)
        if stated:
            self._by_question[stated] = turn
        if seen.query:
            self._by_question.setdefault(_question(seen), turn)
        return turn

    @property
    def _history(self) -> Sequence[tuple[str, str]]:
        """What was said before the trace began."""
        return next(iter(self._seen.values()), Turn()).earlier

    def _stated_by(self, span: Span) -> Turn | None:
        """The question among a span's inputs, unless the model with the tools never saw it."""
        if span.kind == "tool" or self._seen.get(span, Turn()).query:
            return None
        stated = _question_in(span.inputs)
        asked = [turn for turn in self._seen.values() if turn.query]
        if stated and any(turn.calls for turn in asked):
            return stated if any(stated.query in turn.query for turn in asked) else None
        return stated

    def _texts_above(self, span: Span) -> str:
        """With no model's messages and no named question, the query is all the text given."""
        for outer in self._paths[span]:
            match outer.inputs if outer.kind != "tool" else None:
                case str(text) | [str(text)] if text.strip():
                    return text
                case dict(fields) if text := react.fields_text(fields, QUERY_KEYS):
                    return text
        return ""


def _paths(spans: list[Span]) -> dict[Span, list[Span]]:
    """Each span with those around it, from the outermost to itself."""
    by_id: dict[str | None, Span] = {span.id: span for span in spans}
    paths = {}
    for span in spans:
        path = [span]
        while (parent := by_id.get(path[-1].parent)) and len(path) <= MAX_DEPTH:
            path.append(parent)
        if parent:
            raise Unreadable(f"its spans are nested more than {MAX_DEPTH} deep")
        paths[span] = path[::-1]
    return paths


def _outer_usages(paths: dict[Span, list[Span]]) -> dict[Span, list[TokenCounts]]:
    """Each tool's or model's span that is part of no other, with the tokens spent inside it.

    Some clients run the tools inside the model's span. Those are steps all the same.
    """
    usages: dict[Span, list[TokenCounts]] = {}
    for span, path in paths.items():
        tools = [each for each in path if each.kind == "tool"]
        models = [each for each in path if each.kind == "model"]
        outer = next(iter(tools or models), None)
        if outer:
            used = usages.setdefault(outer, [])
            counted = any(s.usage and s.kind == "model" for s in path[path.index(outer) : -1])
            if span.kind == "model" and span.usage and not counted:
                used.append(span.usage)
    return usages


def _question(turn: Turn) -> object:
    return turn.query, tuple(turn.earlier)


def _question_in(inputs: Any) -> Turn | None:
    """The user's messages, or the input that is named as a question, with any history beside it."""
    if messages := messages_in(inputs):
        turn = Conversation(messages).turn
        return turn if turn.query and not turn.answer else None  # or else it is only history
    if not isinstance(inputs, dict):
        return None
    named = first_of(inputs, (*QUERY_KEYS, "messages"))
    if not isinstance(named, str):
        return next(filter(None, map(_question_in, inputs.values())), None)
    match inputs.get("history"):
        case {"messages": list(events)}:
            history = Conversation(react.history_messages(events))
        case _:
            history = Conversation(next(filter(None, map(messages_in, inputs.values())), []))
    return Turn(named.strip(), history.said) if named.strip() else None


def _add_known_calls(turn: Turn, shown: Sequence[LoggedCall]) -> None:
    """Take from a history of messages the calls, results and failures that the turn lacks."""
    place = 0
    unmatched = list(turn.calls)
    for call in shown:
        alike = [c for c in unmatched if c.name == call.name and c.id in (call.id, None)]
        known = next((c for c in alike if c.id == call.id), alike[0] if alike else None)
        if known is None:
            turn.calls.insert(place, call)
            place += 1
            continue
        unmatched.remove(known)
        place = max(place, turn.calls.index(known) + 1)
        known.id, known.ran = call.id, known.ran or call.ran
        known.output = call.output if known.output is None else known.output
        known.error = known.error or call.error


def _in_order_of_starting(calls: list[LoggedCall]) -> list[LoggedCall]:
    """Number the calls of one reply as a tracer's page shows them, which is where people label."""
    ordered = []
    for _, together in groupby(calls, lambda call: call.round):
        ordered += sorted(together, key=lambda call: call.started or math.inf)
    return ordered


def _call(span: Span) -> LoggedCall:
    call = LoggedCall(span.name, span.inputs, span.id, None, span.outputs, span.error)
    call.started, call.seconds = span.start, span.seconds
    match unwrapped(span.inputs):
        case {"type": "tool_call", "args": args}:
            call.args = args
    match unwrapped(span.outputs):
        case {"type": "tool", "content": content} as message:
            call.output = content
            call.error = span.error or (content if message.get("status") == "error" else None)
    return call


def _answer_in(outputs: Any) -> str | None:
    if messages := messages_in(outputs):
        return Conversation(messages).turn.answer
    if isinstance(outputs, dict):
        named = first_of(outputs, react.ANSWER_KEYS)
        return output_text(named) or react.fields_text(outputs, ())
    return output_text(outputs)
