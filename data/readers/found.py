"""What a reader finds in a file, before the joins. A reader raises `Unreadable` otherwise."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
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


class Origin(NamedTuple):
    """Where a record lies."""

    path: str
    in_table: bool = False  # every row has every column, so a null may only mean "absent"


@dataclass(slots=True)
class FoundRun:
    run: Run
    content: int  # a hash that copies of the log share
    id: str | None = None
    scenario_id: str | None = None  # joins grades only: ids collide between domains
    group: str | None = None  # the minimal form's `scenario`, which joins paraphrases
    whole_file: bool = False  # the reader has read the file's other rows too
    warnings: tuple[str, ...] = ()
    arm: str | None = None  # equal logs of two arms of an experiment are two runs
    folder: str | None = None  # the arm's folder, which names its source
    turn: int = 1  # among the runs of one conversation
    opening: int | None = None  # a hash that all the logs of one growing turn share
    snapshot: bool = False  # another log holds more of this turn
    path: str = ""  # absolute, with forward slashes
    row: int | None = None  # its line or position, in a file that can hold many runs
    copies: tuple["FoundRun", ...] = ()

    @property
    def location(self) -> str:
        return self.path + self.suffix

    @property
    def suffix(self) -> str:
        """What tells the run from the others in its file."""
        return (f"#{self.row}" if self.row else "") + (f":{self.turn}" if self.turn > 1 else "")


@dataclass(frozen=True, slots=True)
class FoundPart:
    """A span or a message, which makes a run only with the others of its `group`."""

    piece: Any
    read: Callable[[list[Any]], Sequence[FoundRun]]  # takes all the pieces, in order
    group: str | None
    across_files: bool = True


@dataclass(frozen=True, slots=True)
class FoundScenario:
    question: str
    expected: str | None


@dataclass(frozen=True, slots=True)
class FoundGrade:
    """A judge's verdict on a whole run. `passed` is `None` where the judge itself failed."""

    passed: bool | None
    run_id: str | None = None
    scenario_id: str | None = None
    file: str | None = None


Found = FoundRun | FoundPart | FoundScenario | FoundGrade


def has(record: Record, *keys: str) -> bool:
    """Whether all the keys have values. Tables give every row every column, so null is absent."""
    return all(record.get(key) is not None for key in keys)


def first_of(record: Record, keys: Iterable[str]) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)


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
    state: State = "failed" if failure else "done" if ran else "planned"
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
