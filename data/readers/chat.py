"""Logs of chats: a list of messages, a request with its response, or a message a line."""

from functools import partial
from typing import Any

import msgspec

from spin_dspy.data.readers.calls import add_our_keys
from spin_dspy.data.readers.messages import (
    CONVERSATION_IDS,
    MESSAGE_LISTS,
    Responses,
    TokenCounts,
    asked_in,
    exchange,
    is_message,
    messages_in,
)
from spin_dspy.data.readers.records import (
    Location,
    LoggedRun,
    PieceReader,
    Reader,
    Record,
    Unreadable,
    decoded,
    first_of,
    has,
    id_text,
)
from spin_dspy.data.readers.turns import Conversation, token_effort, turn_runs


def reader(responses: Responses) -> Reader:
    return Reader(_recognises, partial(_read, responses))


def _sides(record: Record) -> tuple[Any, Any]:
    """A record's request and reply. Either may stand under its own key or at the top level."""
    reply = record if has(record, "choices") or has(record, "output") else None
    asked = {key: record[key] for key in (*MESSAGE_LISTS, "previous_response_id") if key in record}
    request = decoded(record.get("request")) or (
        asked if first_of(asked, MESSAGE_LISTS) else record
    )
    return request, decoded(record.get("response")) or reply


def _recognises(record: Record) -> bool:
    request, reply = _sides(record)
    return bool(messages_in(request) or (asked_in(request) and messages_in(reply)))


def _read(responses: Responses, record: Record, _: Location) -> list[LoggedRun]:
    request, reply = _sides(record)
    responses.add(request, reply)
    messages = exchange(responses.sent_with(request, reply), reply)
    # Beside a reply, `id` names only that request.
    return _runs(record, messages, None if messages_in(reply) else id_text(record.get("id")))


def _runs(record: Record, messages: list[Any], name: str | None) -> list[LoggedRun]:
    runs = _conversation_runs(record, messages, name)
    if record.get("usage") and len(runs) == 1:
        usage = msgspec.convert(record["usage"], TokenCounts, strict=False)
        runs[0].run.effort = {**token_effort([usage]), **runs[0].run.effort}
    add_our_keys(runs, record)
    return runs


def _conversation_runs(record: Record, messages: list[Any], name: str | None) -> list[LoggedRun]:
    conversation, read = _conversation_id(record), Conversation(messages)
    name = name or conversation
    runs = turn_runs(read.turns, read.unread, name, record.get("structured_response"), mark=name)
    for logged in runs:
        logged.conversation = conversation
    return runs


def _conversation_id(record: Record) -> str | None:
    return id_text(first_of(record, CONVERSATION_IDS))


def _keys_of_chats(record: Record) -> list[str]:
    values = {key: decoded(value) for key, value in record.items()}
    return [key for key, value in values.items() if isinstance(value, list) and messages_in(value)]


def _read_other_key(record: Record, _: Location) -> list[LoggedRun]:
    key, *others = _keys_of_chats(record)
    if others:
        raise Unreadable(f"both `{key}` and `{others[0]}` hold messages; name one `messages`")
    return _runs(record, messages_in(decoded(record[key])), id_text(record.get("id")))


MESSAGES = PieceReader(
    lambda record: is_message(record) and not has(record, "messages"),
    lambda record: [(_conversation_id(record), record)],
    lambda messages: _conversation_runs(messages[0], messages, None),
    across_files=False,
)
OTHER_KEYS = Reader(lambda record: bool(_keys_of_chats(record)), _read_other_key)
