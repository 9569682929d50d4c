"""Journals: JSON Lines that a run writes as it goes. The first line holds the plan."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from spin_dspy.data.readers.records import (
    Location,
    LoggedRun,
    Reader,
    Record,
    check_size,
    content_hash,
)
from spin_dspy.data.runs import Run, State, StepRecord
from spin_dspy.errors import InputError, first_fault
from spin_dspy.files import MEGABYTE, read_text
from spin_dspy.plan.steps import Plan, Step

FORMAT = "spin-journal"
VERSION = 3  # the earlier ones only lack fields that have defaults
MAX_BYTES = 500 * MEGABYTE


class Header(BaseModel):
    """The whole plan, and the numbers of the steps that were kept before any of it ran."""

    format: str = FORMAT
    version: int = VERSION
    query: str
    context: str = ""  # the turns before the query
    plan: Plan
    kept: list[int]
    reasons: dict[int, str] = {}  # why each of the others was cut
    always_run: list[int] = []  # the steps that run even after a failure
    key: str = ""  # the steps' idempotency keys derive from it
    stop_early: bool = False
    synthetic: bool = False


class StepEvent(BaseModel):
    event: Literal["step"] = "step"
    number: int
    state: State
    tool: str | None = None
    args: dict[str, Any] | None = None
    output: Any = None
    output_type: str | None = None  # set where `output` is only text about an object
    error: str | None = None
    seconds: float | None = None


class FallbackEvent(BaseModel):
    event: Literal["fallback"] = "fallback"
    steps: list[Step]  # numbered on from the run's last step


class StopEvent(BaseModel):
    event: Literal["stop"] = "stop"
    reason: str
    answered: bool = False  # judged on real outputs, and not just predicted


class RetryEvent(BaseModel):
    """A resumed run set these failed and skipped steps back to planned."""

    event: Literal["retry"] = "retry"
    numbers: list[int]


class EndEvent(BaseModel):
    event: Literal["end"] = "end"
    answer: str | None = None
    cites: list[int] = []  # none where no answer was found


Event = StepEvent | FallbackEvent | StopEvent | RetryEvent | EndEvent
_EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])


@dataclass
class History:
    """What a journal says so far."""

    header: Header
    latest: dict[int, StepEvent] = field(default_factory=dict)
    fallbacks: list[FallbackEvent] = field(default_factory=list)
    stop: StopEvent | None = None
    end: EndEvent | None = None

    def add(self, event: Event) -> None:
        match event:
            case StepEvent():
                self.latest[event.number] = event
            case FallbackEvent():
                self.fallbacks.append(event)
            case StopEvent():
                self.stop = event
            case RetryEvent():
                # What was decided because of the failures no longer stands.
                self.latest = {n: e for n, e in self.latest.items() if n not in event.numbers}
                self.fallbacks = [fallback for fallback in self.fallbacks if fallback.steps]
                self.stop = self.stop if self.answered or self.fallbacks else None
                self.end = None
            case EndEvent():
                self.end = event

    @property
    def answered(self) -> bool:
        return self.stop is not None and self.stop.answered

    @property
    def steps(self) -> list[Step]:
        added = [step for fallback in self.fallbacks for step in fallback.steps]
        return [*self.header.plan.steps, *added]

    @property
    def latest_plan(self) -> list[Step]:
        """The steps of the last fallback that added any, or else the first plan's."""
        added = [fallback.steps for fallback in self.fallbacks if fallback.steps]
        return added[-1] if added else self.header.plan.steps

    def fields_of(self, step: Step) -> dict[str, Any]:
        """The fields of a step's record, as of its latest event."""
        return {**dict(step), **dict(self.latest.get(step.number, {}))}

    @property
    def already_cut(self) -> bool:
        """Whether a stop or a fallback kept any of the plan from running."""
        kept = set(self.header.kept)
        pending = any(s.number not in kept and s.number not in self.latest for s in self.steps)
        replanned = any(fallback.steps for fallback in self.fallbacks)
        return pending or replanned or self.stop is not None


def read_history(path: Path) -> History:
    """Read a journal. A last line that a crash tore is left out."""
    lines = read_text(path, MAX_BYTES).split("\n")
    history = None
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError) as error:
            if number == len(lines):
                break
            raise InputError(f"{path}, line {number}: not JSON") from error
        try:
            if history is None:
                history = History(_header(path, fields))
            else:
                history.add(_EVENT.validate_python(fields))
        except ValidationError as error:
            raise InputError(f"{path}, line {number}: {first_fault(error, 'entry')}") from error
    if history is None:
        raise InputError(f"{path}: the journal holds no plan")
    return history


def _header(path: Path, fields: Any) -> Header:
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise InputError(f'{path}: not a journal: its first line lacks "format": "{FORMAT}"')
    if fields.get("version") not in range(1, VERSION + 1):
        raise InputError(
            f"{path}: journal version {fields.get('version')!r}, but this spin-dspy reads "
            f"up to version {VERSION}; upgrade it"
        )
    return Header.model_validate(fields)


def read_journal(path: Path) -> Run:
    """The run as a log: steps are numbered by position, and outputs are text."""
    history = read_history(path)
    position = {step.number: place for place, step in enumerate(history.steps, 1)}
    records = []
    for step in history.steps:
        fields = history.fields_of(step)
        if not isinstance(fields.get("output"), str | None):
            fields["output"] = json.dumps(fields["output"], ensure_ascii=False)
        fields["number"] = position[step.number]
        fields["depends_on"] = [position[n] for n in step.depends_on if n in position]
        records.append(StepRecord(**fields))
    return Run(
        history.header.query,
        records,
        name=path.name,
        already_cut=history.already_cut,
        synthetic=history.header.synthetic,
        answer=history.end.answer if history.end else None,
        context=history.header.context or None,
    )


def _read(header: Record, origin: Location) -> list[LoggedRun]:
    run = read_journal(Path(origin.path))
    check_size(run.query, len(run.steps))
    content = content_hash((header, [dict(step) for step in run.steps]))
    return [LoggedRun(run, content, run.name)]


READER = Reader(lambda record: record.get("format") == FORMAT, _read, whole_file=True)
