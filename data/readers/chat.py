"""Chat messages with tool calls, as OpenAI, Anthropic, LangChain and OpenTelemetry spell them.

The four differ only in the names of their keys, and tracers mix them, so one reader takes all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from spin_dspy.data.readers.calls import (
    Call,
    add_our_keys,
    agent_run,
    merge_snapshots,
    share_tokens,
)
from spin_dspy.data.readers.collect import Reader
from spin_dspy.data.readers.found import (
    MAX_STEPS,
    EmptyRun,
    Found,
    FoundPart,
    FoundRun,
    Id,
    Origin,
    Record,
    Unreadable,
    content_hash,
    decoded,
    first_of,
    has,
    id_text,
)

CONTEXT = 2_000  # characters kept of the earlier turns

_USER, _ASSISTANT, _TOOL = ("user", "human"), ("assistant", "ai", "model"), ("tool", "function")
_ROLES = (*_USER, *_ASSISTANT, *_TOOL, "system", "developer")
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use", "tool_call", "function_call")
_RESULTS = ("tool_result", "tool_call_response", "function_call_output")
_TEXTS = ("text", "input_text", "output_text")
_MESSAGE_TYPES = ("human", "ai", "system", "tool", "reasoning", *_CALLS, *_RESULTS)
_MESSAGE_LISTS = ("messages", "conversation", "input")
_CONVERSATION_IDS = ("conversation_id", "thread_id", "session_id", "sessionId")


class Usage(Struct):
    prompt_tokens: float | None = None
    completion_tokens: float | None = None
    input_tokens: float | None = None
    output_tokens: float | None = None
    cache_read_input_tokens: float | None = None  # Anthropic counts these two apart
    cache_creation_input_tokens: float | None = None

    @property
    def sent(self) -> float:
        cached = (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        return (self.prompt_tokens or self.input_tokens or 0) + cached

    @property
    def received(self) -> float:
        return self.completion_tokens or self.output_tokens or 0


class _Block(Struct):
    """A piece of a message: text, a call or a result."""

    type: str | None = None
    text: Any = None
    content: Any = None
    id: Id = None
    call_id: Id = None
    tool_call_id: Id = None
    tool_use_id: Id = None
    name: str | None = None
    function: "_Block | None" = None
    arguments: Any = None
    args: Any = None
    input: Any = None
    output: Any = None
    response: Any = None
    result: Any = None
    is_error: bool | None = None
    status: Any = None


class _Message(_Block):
    role: str | None = None
    parts: Any = None
    tool_calls: list[_Block] | None = None
    function_call: _Block | None = None
    usage: Usage | None = None
    usage_metadata: Usage | None = None


@dataclass
class Turn:
    """What a user asked, and all that the assistant did about it."""

    query: str
    context: str = ""
    calls: list[Call] = field(default_factory=list)
    answer: str = ""
    usages: list[Usage] = field(default_factory=list)
    round: int = 0

    def add_call(self, block: _Block) -> None:
        named = block.function or block
        if not named.name:
            raise Unreadable("a tool call has no name")
        args = named.arguments or named.args or named.input
        call_id = id_text(block.call_id or block.id)
        self.calls.append(Call(named.name, args, self.round, call_id, ran=False))
        if len(self.calls) > MAX_STEPS:
            raise Unreadable(f"a turn has more tool calls than the limit of {MAX_STEPS:,}")
        self.answer = ""  # text before a call is no answer

    def add_result(self, block: _Block) -> None:
        """Give it to the call with its id. Old logs have none, and answer their calls in order."""
        ids = block.tool_call_id, block.tool_use_id, block.call_id, block.id
        call_id = id_text(next(filter(None, ids), None))
        waiting = [call for call in self.calls if not call.ran]
        matching = [call for call in waiting if call.id == call_id] or [
            call
            for call in waiting
            if None in (call.id, call_id) and block.name in (None, call.name)
        ]
        if matching:
            call, values = matching[0], (block.content, block.output, block.response, block.result)
            call.ran, call.output = True, next((v for v in values if v is not None), None)
            if block.is_error or block.status == "error":
                call.error = call.output or "the tool reported an error"
        self.round += 1

    def following(self, text: str) -> "Turn":
        said = f"{self.context}\nUser: {self.query}\nAssistant: {self.answer}"
        return Turn(text or self.query, said[-CONTEXT:].strip())


def turns_of(messages: Sequence[Any]) -> list[Turn]:
    turns = [Turn("")]
    for message in msgspec.convert(list(map(unwrapped, messages)), list[_Message], strict=False):
        turn, role = turns[-1], (message.role or message.type or "").casefold()
        blocks = list(_blocks(message, role))
        texts = (block.text or block.content for block in blocks if block.type in _TEXTS)
        text = "\n".join(text for text in texts if isinstance(text, str)).strip()
        has_results = any(_is_result(block) for block in blocks)
        if role in _USER and not has_results:
            if turn.query and (turn.calls or turn.answer):
                turns.append(turn.following(text))
            else:
                turn.query = f"{turn.query}\n{text}".strip()
            continue
        earlier = len(turn.calls)
        for block in blocks:
            if block.type in _CALLS:
                turn.add_call(block)
            elif _is_result(block):
                turn.add_result(block)
        if role in _ASSISTANT and text and all(call.ran for call in turn.calls[earlier:]):
            turn.answer = text
        if usage := message.usage or message.usage_metadata:
            turn.usages.append(usage)
            share_tokens(turn.calls[earlier:], usage.sent + usage.received)
    return turns


def _is_result(block: _Block) -> bool:
    return (block.type or "").endswith(_RESULTS)


def _blocks(message: _Message, role: str) -> Iterator[_Block]:
    if role in _TOOL and not message.parts:
        yield msgspec.structs.replace(message, type="tool_result")
        return
    if message.type in _CALLS or _is_result(message):
        yield message  # OpenAI's Responses API has no message around them
        return
    content = message.parts or message.content or []
    for part in content if isinstance(content, list) else [content]:
        is_block = isinstance(part, dict)
        block = msgspec.convert(part, _Block, strict=False) if is_block else _Block("text", part)
        # LangChain repeats in `tool_calls` the calls that Anthropic puts in the content.
        if not (message.tool_calls and block.type in _CALLS):
            yield block
    for call in filter(None, [*(message.tool_calls or ()), message.function_call]):
        yield msgspec.structs.replace(call, type="tool_call")


def unwrapped(message: Any) -> Any:
    """Take a message out of the wrappers that LangChain and transcripts put around one."""
    match message:
        case str(text):
            return {"role": "user", "content": text}
        case [str(role), content]:
            return {"role": role, "content": content}
        case {"role": str()}:
            return message
        case {"lc": _, "id": [*_, str(kind)], "kwargs": dict(fields)}:
            return {"type": kind.partition("Message")[0].lower()} | fields
        case {"type": str(kind), "data": dict(fields)}:
            return {"type": kind} | fields
        case {"message": dict(inner)} | {"__lc_escaped__": dict(inner)}:
            return unwrapped(inner)
    return message


def _is_message(record: Any) -> bool:
    found = None if isinstance(record, str) else unwrapped(record)
    return isinstance(found, dict) and (
        str(found.get("role")).casefold() in _ROLES or found.get("type") in _MESSAGE_TYPES
    )


def messages_in(holder: Any) -> list[Any]:
    """The messages in a request, a reply or a graph's state. Empty if it holds none."""
    match holder:
        case [list(batch)] if batch and not isinstance(batch[0], str):
            return messages_in(batch)
        case list():
            return holder if any(map(_is_message, holder[:3])) else []
        case {"choices": [{"message": dict(reply)}, *_]}:
            return [{"role": "assistant", **reply, "usage": holder.get("usage")}]
        case {"generations": [list(replies), *_]}:
            return replies[:1]
        case {"output": [*items, dict(last)]} if _is_message(last):
            return [*items, {"usage": holder.get("usage"), **last}]
        case {"values": dict(state)} | {"channel_values": dict(state)} | {"body": dict(state)}:
            return messages_in(state)
        case dict():
            listed = messages_in(decoded(first_of(holder, _MESSAGE_LISTS)))
            return listed or ([holder] if _is_message(holder) else [])
    return []


def exchange(request: Any, response: Any) -> list[Any]:
    """A request's messages and then the reply's, unless the reply repeats them, as a state does."""
    asked, replied = messages_in(request), messages_in(response)
    if not asked and isinstance(request, dict) and isinstance(request.get("input"), str):
        asked = [request["input"]]
    repeats = isinstance(response, dict) and "messages" in response and len(replied) > len(asked)
    return replied if repeats else asked + replied


def conversation_runs(messages: Sequence[Any], conversation: str | None = None) -> list[FoundRun]:
    """Give a run for each turn that calls tools."""
    runs = []
    for number, turn in enumerate((turn for turn in turns_of(messages) if turn.calls), 1):
        run = agent_run(turn.query, turn.calls)
        run.answer, run.context = turn.answer or None, turn.context or None
        run.effort = effort_of(turn.calls, turn.usages)
        opening = content_hash((conversation, turn.context, turn.query, turn.calls[0].id))
        made = [(call.id, call.name, call.args, call.output, call.ran) for call in turn.calls]
        content = content_hash((opening, made, turn.answer))
        name = conversation and (conversation if number == 1 else f"{conversation}:{number}")
        runs.append(FoundRun(run, content, name, turn=number, opening=opening))
    if not runs:
        raise EmptyRun("it called no tool")
    return runs


def effort_of(calls: Sequence[Call], usages: Sequence[Usage]) -> dict[str, float]:
    effort: dict[str, float] = {"tool_calls": sum(call.ran for call in calls)}
    if sent := sum(usage.sent for usage in usages):
        effort |= {"tokens_sent": sent, "tokens_received": sum(u.received for u in usages)}
    return effort


def _sides(record: Record) -> tuple[Any, Any]:
    """A record's request and reply. Either may stand under its own key or at the top level."""
    asked = {key: record[key] for key in _MESSAGE_LISTS if record.get(key) is not None}
    reply = record if has(record, "choices") or has(record, "output") else None
    request = decoded(record.get("request")) or asked or record
    return request, decoded(record.get("response")) or reply


def _recognises(record: Record) -> bool:
    request, reply = _sides(record)
    return _is_message(record) or bool(messages_in(request) or exchange(request, reply)[1:])


def _read(record: Record, _: Origin) -> Sequence[Found]:
    conversation = id_text(first_of(record, _CONVERSATION_IDS))
    if _is_message(record) and not has(record, "messages"):
        return [FoundPart(record, _read_rows, conversation, across_files=False)]
    request, reply = _sides(record)
    if not messages_in(reply):  # beside a reply, `id` names only that request
        conversation = id_text(record.get("id")) or conversation
    runs = conversation_runs(exchange(request, reply), conversation)
    if record.get("usage") and len(runs) == 1:
        usage = msgspec.convert(record["usage"], Usage, strict=False)
        runs[0].run.effort = {**effort_of([], [usage]), **runs[0].run.effort}
    add_our_keys(runs, record)
    return runs


def _read_rows(messages: list[Record]) -> list[FoundRun]:
    return conversation_runs(messages, id_text(first_of(messages[0], _CONVERSATION_IDS)))


READER = Reader(_recognises, _read, lambda collection: merge_snapshots(collection.runs))
