"""From chat messages to turns, and from each turn that calls tools to a run.

OpenAI, Anthropic, LangChain and OpenTelemetry differ only in the names of their keys, and tracers
mix them, so all are read here.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from spin_dspy.data.context import as_context
from spin_dspy.data.readers.calls import LoggedCall, call_steps, share_tokens
from spin_dspy.data.readers.messages import (
    ASIDES,
    ASSISTANT,
    CALLS,
    HOSTED_CALLS,
    MISSING_RESPONSE,
    RESULT_ENDINGS,
    SYSTEM,
    TOOL,
    USER,
    TokenCounts,
    unwrapped,
)
from spin_dspy.data.readers.records import (
    MAX_STEPS,
    EmptyRun,
    LoggedRun,
    Record,
    Unreadable,
    arguments,
    check_size,
    content_hash,
    first_of,
    id_text,
    output_text,
)
from spin_dspy.data.runs import Run
from spin_dspy.data.tool_errors import NO_CAUSE

MAX_CONVERSATION = 1_000_000  # characters said; every run holds all that came before it

_TEXTS = ("text", "input_text", "output_text", "refusal")
_ATTACHMENTS = (
    *("image", "image_url", "input_image", "audio", "input_audio", "video", "file", "input_file"),
    *("document", "search_result", "container_upload", "text-plain", "blob", "uri"),
)
_UNREAD_CALLS = ("toolCalls", "functionCall", "toolInvocations")  # as JavaScript libraries log them
_STRUCTURED_ANSWER = "Returning structured response:"  # LangChain's result for its made-up tool

# Where one library or another puts each thing.
_ARGUMENTS = ("arguments", "args", "input", "action", "operation", "queries", "code")
_OUTPUTS = ("content", "output", "response", "result", "results", "outputs")
_CALL_IDS = ("tool_call_id", "tool_use_id", "call_id", "id")

_Block = tuple[str, Record]
"""A piece of a message, after its kind: a text, an attachment, a call or a result."""


@dataclass
class ModelReply:
    """One call of the model, and the tool calls that it asked for."""

    usage: TokenCounts
    calls: list[LoggedCall]
    id: object = None


@dataclass(eq=False)
class Turn:
    """What a user asked, and all that the assistant did about it."""

    query: str = ""
    earlier: Sequence[tuple[str, str]] = ()  # who said what before it
    calls: list[LoggedCall] = field(default_factory=list)
    answer: str = ""
    replies: list[ModelReply] = field(default_factory=list)


class Conversation:
    """The turns in some messages, and under `unread` whatever in them is of an unknown kind."""

    def __init__(self, messages: Iterable[Any] = ()) -> None:
        self.turns = [Turn()]
        self.unread: list[str] = []
        self.said: list[tuple[str, str]] = []
        self._length = 0
        self._round = 0
        self.add(messages)

    @property
    def turn(self) -> Turn:
        return self.turns[-1]

    def add(self, messages: Iterable[Any]) -> None:
        for message in _records([unwrapped(message) for message in messages]):
            for key in filter(message.get, _UNREAD_CALLS):
                self.unread.append(f"a message's key `{key}` is not read")
            role = str(message.get("role") or message.get("type") or "none").casefold()
            if role == MISSING_RESPONSE:
                self.unread.append("its `previous_response_id` names a response that is not logged")
            elif role in USER:
                self._add_from_user(message)
            elif role in ASSISTANT or (role in TOOL and message.get("parts")):
                self._add_reply(message, self._blocks(message))
            elif role in TOOL:
                self._add_result(message)
            elif role in CALLS or role.endswith(RESULT_ENDINGS):
                self._add_reply(message, [(role, message)])  # a bare item of the Responses API
            elif role not in SYSTEM and role not in ASIDES:
                self.unread.append(f"a message of the kind `{role[:40]}` is not read")

    def _blocks(self, message: Record) -> Iterator[_Block]:
        listed = _records(message.get("tool_calls")) + _records(message.get("invalid_tool_calls"))
        if older := message.get("function_call"):
            listed += _records([older])
        for block in _parts(message.get("parts") or message.get("content")):
            kind = str(block.get("type") or ("text" if block.get("text") is not None else ""))
            if kind in CALLS:
                # LangChain repeats in `tool_calls` the calls that a provider puts in the content.
                same = None, block.get("id"), block.get("call_id")
                if not any(call.get("id") in same for call in listed):
                    yield kind, block
            elif kind in _TEXTS or kind in _ATTACHMENTS or kind.endswith(RESULT_ENDINGS):
                yield kind, block
            elif kind not in ASIDES:
                named = kind or ", ".join(map(str, block))
                self.unread.append(f"a call or content of the kind `{named[:40]}` is not read")
        for call in listed:
            yield "tool_call", call

    def _add_from_user(self, message: Record) -> None:
        texts, attachments = [], []
        for kind, block in self._blocks(message):
            if kind in _TEXTS:
                texts.append(_text(block))
            elif kind in _ATTACHMENTS:
                attachments.append(f"[{kind}]")
            elif kind in CALLS:
                self.unread.append("a tool call that the user made is not read")
            else:
                self._add_result(block)
        text = " ".join(texts).strip() or " ".join(attachments)
        if not text:
            return
        if self.said and self.said[-1][0] == "user" and not self.turn.calls:
            text = f"{self.said.pop()[1]}\n{text}"
            self.turn.query = text
        else:
            self.turns.append(Turn(text, tuple(self.said)))
        self._say("user", text)

    def _add_reply(self, message: Record, blocks: Iterable[_Block]) -> None:
        turn, before = self.turn, len(self.turn.calls)
        texts: list[str] = []
        answer_from = 0  # text before a call is no answer
        for kind, block in blocks:
            if kind in _TEXTS:
                texts.append(_text(block))
            elif kind in CALLS:
                self._add_call(kind, block)
                answer_from, turn.answer = len(texts), ""
            elif kind not in _ATTACHMENTS:
                self._add_result(block)
        if said := " ".join(texts).strip():
            self._say("assistant", said)
        if all(call.ran for call in turn.calls[before:]):
            turn.answer = "\n".join(texts[answer_from:]).strip() or turn.answer
        if logged := first_of(message, ("usage", "usage_metadata")):
            usage = msgspec.convert(logged, TokenCounts, strict=False)
            reply = ModelReply(usage, turn.calls[before:], message.get("id"))
            last = turn.replies[-1] if turn.replies else None
            # A reply that is logged a block a line repeats its usage on each.
            if last and last.id and (last.id, last.usage.sent) == (reply.id, usage.sent):
                reply.calls = turn.replies.pop().calls + reply.calls
            turn.replies.append(reply)

    def _say(self, role: str, text: str) -> None:
        self.said.append((role, text))
        self._length += len(text)
        if self._length > MAX_CONVERSATION:
            raise Unreadable(
                f"a conversation is longer than the limit of {MAX_CONVERSATION:,} characters"
            )

    def _add_call(self, kind: str, block: Record) -> None:
        (named,) = _records([first_of(block, ("function", "custom")) or block])
        if not named.get("name") and kind in ("tool_call", "function_call", "tool_use"):
            raise Unreadable("a tool call has no name")
        name = str(named.get("name") or kind.removesuffix("_call"))
        call_id = id_text(first_of(block, _CALL_IDS))
        call = LoggedCall(name, first_of(named, _ARGUMENTS), self._round, call_id, ran=False)
        self.turn.calls.append(call)
        if len(self.turn.calls) > MAX_STEPS:
            raise Unreadable(f"a turn has more tool calls than the limit of {MAX_STEPS:,}")
        if kind in HOSTED_CALLS and block.get("status") in (None, "completed", "failed"):
            self._finish(call, block)

    def _add_result(self, block: Record) -> None:
        """Give it to the call with its id. Old logs have none, and answer their calls in order."""
        call_id = id_text(first_of(block, _CALL_IDS))
        waiting = [call for turn in self.turns[:-3:-1] for call in turn.calls if not call.ran]
        matching = [call for call in waiting if call_id and call.id == call_id] or [
            call
            for call in waiting
            if None in (call.id, call_id) and block.get("name") in (None, call.name)
        ]
        if matching:
            self._finish(matching[0], block)
        else:
            self.unread.append("a tool's result is not read, since it answers no logged call")

    def _finish(self, call: LoggedCall, block: Record) -> None:
        call.ran, call.output = True, first_of(block, _OUTPUTS)
        call.error = _error(block, call.output)
        self._round += 1


def _records(listed: object) -> list[Record]:
    return msgspec.convert(listed, list[Record]) if listed else []


def _parts(content: Any) -> Iterator[Record]:
    for part in content if isinstance(content, list) else [content]:
        match part:
            case {"type": "message", "content": inner}:
                yield from _parts(inner)
            case dict():
                yield part
            case _ if part is not None:
                yield {"type": "text", "text": output_text(part)}


def _text(block: Record) -> str:
    return output_text(first_of(block, ("text", "content", "refusal"))) or ""


def _error(result: Record, output: Any) -> object:
    """How a result says that its tool failed. `logged_step` finds errors in an output's text."""
    match output:
        case {"type": str(kind)} if kind.endswith("_tool_result_error"):  # Anthropic's own tools
            return output.get("error_code") or output
    error = result.get("error")
    if error and error is not True:
        return error
    is_error = msgspec.convert(result.get("is_error") or False, bool, strict=False)
    if error or is_error or result.get("status") in ("error", "failed"):
        return output or NO_CAUSE
    return None


def turn_runs(
    turns: list[Turn], unread: list[str], name: str | None, answer: Any = None, mark: object = None
) -> list[LoggedRun]:
    """Give a run for each turn that calls tools, named `name`, `name:2` and so on.

    `answer` is the last turn's structured answer, where the log holds it beside the messages.
    Equal runs count as copies only if they have the same `mark`.
    """
    for turn in turns:
        for reply in turn.replies:
            share_tokens(reply.calls, reply.usage.total)
        _take_out_answer(turn, answer if turn is turns[-1] else None)
    runs = [_run(turn, mark) for turn in turns if turn.calls]
    if not runs:
        raise Unreadable(unread[0]) if unread else EmptyRun("it called no tool")
    for number, logged in enumerate(runs, 1):
        logged.id = f"{name}:{number}" if name and number > 1 else name
        logged.turn, logged.unread = number, unread
    return runs


def _take_out_answer(turn: Turn, answer: Any) -> None:
    """A structured answer comes as the call of a made-up tool, which is no step."""
    if not turn.calls or turn.answer or turn.calls[-1].started is not None:
        return
    last = turn.calls[-1]
    given = arguments(last.args)
    is_answer = given and isinstance(answer, dict) and given.items() <= answer.items()
    if is_answer or str(last.output).startswith(_STRUCTURED_ANSWER):
        turn.calls = [call for call in turn.calls if call.name != last.name]
        turn.answer = output_text(given) or ""


def _run(turn: Turn, mark: object) -> LoggedRun:
    check_size(turn.query, len(turn.calls))
    tokens = token_effort([reply.usage for reply in turn.replies])
    run = Run(
        turn.query,
        call_steps(turn.calls),
        answer=turn.answer or None,
        effort={"tool_calls": sum(call.ran for call in turn.calls), **tokens},
        context=as_context(turn.earlier) or None,
        inferred_dependencies=True,
        tool_loop=True,
    )
    opening = content_hash((run.context, turn.query, turn.calls[0].id, mark))
    made = [(c.id, c.name, c.args, c.output, c.ran, c.started) for c in turn.calls]
    return LoggedRun(run, content_hash((opening, made, turn.answer)), opening=opening)


def token_effort(usages: Sequence[TokenCounts]) -> dict[str, float]:
    sent, received = sum(usage.sent for usage in usages), sum(usage.received for usage in usages)
    return {"tokens_sent": sent, "tokens_received": received} if sent else {}
