"""Finding chat messages in requests, replies and states, and taking them out of their wrappers."""

import math
from typing import Any

import msgspec
from msgspec import Struct

from spin_dspy.data.readers.records import Record, decoded, first_of

MESSAGE_LISTS = ("messages", "conversation", "input")
CONVERSATION_IDS = ("conversation_id", "thread_id", "session_id", "sessionId")
MISSING_RESPONSE = "missing response"  # the type of a message that stands for one

USER, ASSISTANT, TOOL = ("user", "human"), ("assistant", "ai", "model"), ("tool", "function")
SYSTEM = ("system", "developer")

# The provider runs these itself, and logs each with its result.
HOSTED_CALLS = (
    *("mcp_call", "web_search_call", "file_search_call"),
    *("code_interpreter_call", "image_generation_call"),
)
CALLS = (
    *HOSTED_CALLS,
    *("tool_use", "server_tool_use", "mcp_tool_use", "tool_call", "server_tool_call"),
    *("function_call", "custom_tool_call", "computer_call", "apply_patch_call"),
    *("shell_call", "local_shell_call"),
)
RESULT_ENDINGS = ("tool_result", "tool_call_response", "_call_output")
# These are neither a step nor a turn.
ASIDES = (
    *("reasoning", "thinking", "redacted_thinking", "mcp_list_tools", "mcp_approval_request"),
    *("mcp_approval_response", "tool_search_call", "tool_search_output"),
)
_ROLES = (*USER, *ASSISTANT, *TOOL, *SYSTEM)
_TYPES = ("human", "ai", "system", "tool", *CALLS, *ASIDES)


class TokenCounts(Struct):
    prompt_tokens: float | None = None
    completion_tokens: float | None = None
    input_tokens: float | None = None
    output_tokens: float | None = None
    cache_read_input_tokens: float | None = None
    cache_creation_input_tokens: float | None = None

    def __post_init__(self) -> None:
        """Tables write NaN for a missing count, which would spoil every sum."""
        for name in self.__struct_fields__:
            if not math.isfinite(getattr(self, name) or 0):
                setattr(self, name, None)

    @classmethod
    def of_span(cls, logged: Any) -> "TokenCounts | None":
        """MLflow and OpenTelemetry count cached tokens among the input's, for every provider."""
        usage = msgspec.convert(logged or {}, cls, strict=False)
        sent = usage.prompt_tokens or usage.input_tokens
        return cls(sent, usage.received) if sent or usage.received else None

    @property
    def sent(self) -> float:
        """Anthropic's `input_tokens` leaves out the cached ones. `prompt_tokens` never does."""
        cached = (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        return self.prompt_tokens or (self.input_tokens or 0) + cached

    @property
    def received(self) -> float:
        return self.completion_tokens or self.output_tokens or 0

    @property
    def total(self) -> float:
        return self.sent + self.received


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
            return fields | {"type": kind.partition("Message")[0].lower()}
        case {"type": str(kind), "data": dict(fields)}:
            return {"type": kind} | fields
        case {"message": dict(inner)} | {"__lc_escaped__": dict(inner)}:
            return unwrapped(inner)
    return message


def is_message(record: Any) -> bool:
    found = None if isinstance(record, str) else unwrapped(record)
    if not isinstance(found, dict):
        return False
    role, kind = str(found.get("role")).casefold(), str(found.get("type"))
    return role in _ROLES or kind in _TYPES or kind.endswith(RESULT_ENDINGS)


def messages_in(holder: Any) -> list[Any]:
    """The messages in a request, a reply or a graph's state. Empty if it holds none."""
    match holder:
        case [list(batch)] if batch and not isinstance(batch[0], str):
            return messages_in(batch)
        case list():
            return holder if any(map(is_message, holder)) else []
        case {"choices": [{"message": dict(reply)}, *_]}:
            return [{"role": "assistant", **reply, "usage": holder.get("usage")}]
        case {"generations": [list(replies), *_]}:
            return replies[:1]
        case {"output": dict(reply)} if is_message(reply) and not is_message(holder):
            return [reply]
        case {"output": list(items)} if _is_response(holder):
            return [{"role": "assistant", "content": items, "usage": holder.get("usage")}]
        case {"output": list(items)} if not is_message(holder) and messages_in(items):
            return items
        case {"values": dict(state)} | {"channel_values": dict(state)} | {"body": dict(state)}:
            return messages_in(state)
        case dict():
            listed = messages_in(decoded(first_of(holder, MESSAGE_LISTS)))
            return listed or ([holder] if is_message(holder) else [])
    return []


def _is_response(holder: Record) -> bool:
    """Whether `output` is the items of one reply of OpenAI's Responses API."""
    items = holder.get("output")
    if not isinstance(items, list) or is_message(holder):
        return False
    kinds = [item.get("type") if isinstance(item, dict) else None for item in items]
    return holder.get("object") == "response" or any(
        kind == "message" or kind in CALLS for kind in kinds
    )


def asked_in(request: Any) -> list[Any]:
    """A request's messages. The Responses API also takes a bare text as its `input`."""
    match request:
        case {"input": str(text)} | {"body": {"input": str(text)}}:
            return messages_in(request) or [text]
    return messages_in(request)


class NotReadYet(Exception):
    """A request continues a response that may still come later in the logs."""


class Responses:
    """The logged replies of OpenAI's Responses API, where a request names only the one before."""

    def __init__(self) -> None:
        self.all_read = False
        self._by_id: dict[str, tuple[str | None, list[Any]]] = {}

    def add(self, request: Any, response: Any) -> None:
        match _body(response):
            case {"id": str(name), "output": list()}:
                messages = asked_in(request) + messages_in(response)
                self._by_id[name] = _previous(request, response), messages

    def sent_with(self, request: Any, response: Any) -> list[Any]:
        """All the messages that the model was given: the chain's, and then the request's."""
        messages, previous, seen = asked_in(request), _previous(request, response), set()
        while previous in self._by_id and previous not in seen:
            seen.add(previous)
            previous, earlier = self._by_id[previous]
            messages = earlier + messages
        if previous and not self.all_read:
            raise NotReadYet
        return [{"type": MISSING_RESPONSE}, *messages] if previous else messages


def _body(holder: Any) -> Any:
    return holder.get("body") or holder if isinstance(holder, dict) else holder


def _previous(request: Any, response: Any) -> str | None:
    for holder in (request, response):
        match _body(holder):
            case {"previous_response_id": str(name)}:
                return name
    return None


def exchange(asked: list[Any], response: Any) -> list[Any]:
    """A request's messages and then the reply's, unless the reply repeats them, as a state does."""
    replied = messages_in(response)
    repeats = isinstance(response, dict) and "messages" in response and len(replied) > len(asked)
    return replied if repeats else asked + replied
