"""What readers share. A reader turns records into runs, or raises `Unreadable`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import msgspec
from pydantic_core import from_json

from spin_dspy.data.runs import Run, State, Status, StepRecord
from spin_dspy.data.tool_errors import hidden_error

MAX_STEPS = 1_000
MAX_TEXT = 100_000  # characters in a query or a task; outputs may be longer

Text = Annotated[str, msgspec.Meta(max_length=MAX_TEXT)]
Id = str | int | float | None
Record = dict[str, Any]

QUERY_KEYS = ("query", "question", "input", "prompt", "request", "task", "goal", "objective")

STATUSES: dict[str, Status] = {
    "accomplished": "accomplished",
    "partially accomplished": "partially accomplished",
    "not accomplished": "not accomplished",
}


class Unreadable(ValueError):
    """A file or one of its rows is skipped. The message is the reason."""


class EmptyRun(Unreadable):
    """A sound log of a run that ended before its first step."""


class Location(NamedTuple):
    """Where a record lies."""

    path: str = ""  # absolute, with forward slashes; or the name of logs in memory
    shown: str = ""  # the path as the user spelled it
    in_table: bool = False  # every row has every column, so a null may only mean "absent"
    row: int | None = None  # its line or position, in a file that can hold many records

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def suffix(self) -> str:
        return f"#{self.row}" if self.row else ""


@dataclass(slots=True, eq=False)
class LoggedRun:
    """A run, with what it takes to name it and to join it to other logs."""

    run: Run
    content: int  # a hash that copies of the log share
    id: str | None = None
    scenario_id: str | None = None  # joins grades only: ids collide between domains
    group: str | None = None  # the minimal form's `scenario`, which joins paraphrases
    warnings: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # warnings that strict reading refuses
    arm: str | None = None  # the folder of an experiment's arm; equal logs of two arms are two runs
    conversation: str | None = None
    turn: int = 1  # among the runs of its record or trace
    started: float = 0.0
    opening: int | None = None  # a hash that all the logs of one growing turn share
    snapshot: bool = False  # another log holds more of this turn
    adds_to: tuple[str, str | None] | None = None  # the id of a saved run, and its folder's name
    origin: Location = field(default_factory=Location)
    copies: tuple["LoggedRun", ...] = ()

    @property
    def suffix(self) -> str:
        """What tells the run from the others in its file."""
        return self.origin.suffix + (f":{self.turn}" if self.turn > 1 else "")

    @property
    def shown(self) -> str:
        return self.origin.shown + self.suffix


class Reader(NamedTuple):
    """A format whose records hold whole runs. `recognises` tells them by their keys."""

    recognises: Callable[[Record], bool]
    read: Callable[[Record, Location], list[LoggedRun]]
    whole_file: bool = False  # given the first record, `read` reads the rest of the file itself


class PieceReader(NamedTuple):
    """A format whose records hold pieces of runs: spans, or single messages.

    `pieces` gives each with the id of its trace or conversation. Once every file has been read,
    `read` gets the pieces of one id together. Pieces with no id belong with those of their file.
    """

    recognises: Callable[[Record], bool]
    pieces: Callable[[Record], list[tuple[str | None, Any]]]
    read: Callable[[list[Any]], list[LoggedRun]]
    across_files: bool = True


def has(record: Record, *keys: str) -> bool:
    """Whether all the keys have values. Tables give every row every column, so null is absent."""
    return all(record.get(key) is not None for key in keys)


def first_of(record: Record, keys: Iterable[str]) -> Any:
    for key in keys:
        if (value := record.get(key)) is not None:
            return value
    return None


def decoded(value: Any, any_value: bool = False) -> Any:
    """Decode a list or an object, or with `any_value` anything, that a log holds as JSON text."""
    if not isinstance(value, str) or not (any_value or value.lstrip().startswith(("{", "["))):
        return value
    try:
        return from_json(value)
    except ValueError:
        return value


def logged_step(
    output: object = None, error: object = None, ran: bool = True, **fields: Any
) -> StepRecord:
    """Make a step's record. An error inside its output fails it, as a logged error does."""
    text = output_text(output)
    failure = output_text(error) if error else hidden_error(text)
    state: State = "done" if ran else "planned"
    if failure:
        state = "failed"
    return StepRecord(**fields, state=state, output=text, error=failure)


def content_hash(value: object) -> int:
    """Hash what was decoded and not the bytes, so that a copy saved another way is still one."""
    try:
        return hash(msgspec.msgpack.encode(value, order="sorted"))
    except OverflowError:  # an integer beyond 64 bits, which only the slower JSON can hold
        return hash(msgspec.json.encode(value, order="sorted"))


def id_text(value: object) -> str | None:
    """Give 7, 7.0 and "7" the same spelling."""
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else None
    return str(value).strip() or None if isinstance(value, str | int) else None


def output_text(output: object) -> str | None:
    """Turn a logged output into text, taking MCP's content blocks out of their wrapping."""
    if output is None or isinstance(output, str):
        return output
    blocks: list[Any] = output if isinstance(output, list) else [output]
    if blocks and all(isinstance(block, dict) and block.get("type") == "text" for block in blocks):
        return "\n".join(str(block.get("text", "")) for block in blocks)
    return msgspec.json.encode(output).decode()


def arguments(logged: object) -> Record | None:
    """Tool arguments, which providers and tables often hold as JSON text."""
    value = decoded(logged)
    return value if isinstance(value, dict) else None


def check_size(query: str, step_count: int) -> None:
    if not query or query.isspace():
        raise Unreadable("the run has no question")
    if len(query) > MAX_TEXT:
        raise Unreadable(f"the question is longer than the limit of {MAX_TEXT:,} characters")
    if step_count == 0:
        raise EmptyRun("the run has no steps")
    if step_count > MAX_STEPS:
        raise Unreadable(f"the run has {step_count:,} steps; the limit is {MAX_STEPS:,}")
