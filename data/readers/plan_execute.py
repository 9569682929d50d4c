"""The state of LangGraph's plan-and-execute agent: what it did, and what its plan still held."""

from typing import Any

import msgspec
from msgspec import Struct

from spin_dspy.data.readers.calls import add_our_keys
from spin_dspy.data.readers.records import (
    Location,
    LoggedRun,
    Reader,
    Record,
    Text,
    check_size,
    content_hash,
    first_of,
    has,
    id_text,
    logged_step,
)
from spin_dspy.data.runs import Run


class _State(Struct):
    input: Text
    past_steps: list[tuple[Text, Any]]
    plan: list[Text] | None = None
    response: str | None = None


def _state(record: Record) -> Record:
    """A checkpoint or a snapshot holds the state under a key."""
    inner = first_of(record, ("values", "channel_values"))
    return inner if isinstance(inner, dict) else record


def _read(record: Record, _: Location) -> list[LoggedRun]:
    state = msgspec.convert(_state(record), _State)
    done = {task for task, _ in state.past_steps}
    tasks = [*state.past_steps, *((task, None) for task in state.plan or () if task not in done)]
    check_size(state.input, len(tasks))
    steps = [
        logged_step(
            output,
            ran=number <= len(state.past_steps),
            number=number,
            task=task,
            agent="",
            depends_on=[number - 1] if number > 1 else [],
        )
        for number, (task, output) in enumerate(tasks, 1)
    ]
    run = Run(state.input, steps, answer=state.response, inferred_dependencies=True)
    found = LoggedRun(run, content_hash(record), id_text(first_of(record, ("id", "thread_id"))))
    add_our_keys([found], record)
    return [found]


READER = Reader(lambda record: has(_state(record), "past_steps"), _read)
