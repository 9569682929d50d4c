"""Writing a run's journal, and taking a run up again from one."""

import json
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import pydantic_core
from filelock import FileLock, Timeout
from pydantic import BaseModel

from spin_dspy.data.readers.journal import Event, Header, History, StepEvent, read_history
from spin_dspy.errors import InputError
from spin_dspy.execution.records import LiveRecord
from spin_dspy.plan.agents import Agent
from spin_dspy.plan.steps import Step

JOURNALS = Path(".spin-dspy", "journals")
NOT_REPEATED = "it was running when the run was cut short, and was not repeated"

Confirm = Callable[[Step], bool]


@dataclass
class Journal(History):
    """A history that grows. With a file, each event is on disk before the run moves on."""

    path: Path | None = None
    file: BinaryIO | None = None

    @property
    def id(self) -> str:
        return self.path.stem if self.path else ""

    def add(self, event: Event) -> None:
        super().add(event)
        self.write(event)

    def write(self, entry: BaseModel) -> None:
        if self.file:
            self.file.write(json.dumps(entry.model_dump(), default=str).encode() + b"\n")
            self.file.flush()
            os.fsync(self.file.fileno())

    def add_step(self, record: LiveRecord) -> None:
        output = _as_json(record) if self.file else None
        self.add(StepEvent(**{**dict(record), "output": output}))

    def restore(self, agents: Mapping[str, Agent], confirm: Confirm | None) -> list[LiveRecord]:
        """The records to go on from. A step that was in flight runs again, if that is safe."""
        records = []
        for step in self.steps:
            record = LiveRecord(**self.fields_of(step))
            if record.state == "running" and self._may_repeat(step, agents[step.agent], confirm):
                record = LiveRecord.of(step)
            elif record.state == "running":
                self.add_step(record := record.changed(state="failed", error=NOT_REPEATED))
            records.append(record)
        return records

    def _may_repeat(self, step: Step, agent: Agent, confirm: Confirm | None) -> bool:
        if not agent.side_effects:
            return True
        if confirm is None:
            raise InputError(
                f"run {self.id}: step {step.number} ({step.task}) may already have had its effect. "
                "Check, then pass confirm=lambda step: True to repeat it, or False not to"
            )
        return confirm(step)


@contextmanager
def new_journal(folder: str | Path | None, header: Header) -> Iterator[Journal]:
    """Start a journal in the folder or, with none, in memory only."""
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}.jsonl"
    path = None if folder is None else Path(folder, name)
    with _owned(path) if path else nullcontext() as file:
        (journal := Journal(header, path=path, file=file)).write(header)
        yield journal


@contextmanager
def resumed_journal(folder: str | Path | None, run: str | Path) -> Iterator[Journal]:
    with _owned(path := find_journal(folder, run)) as file:
        history = read_history(path)
        _end_last_line(file)
        yield Journal(**vars(history), path=path, file=file)


def find_journal(folder: str | Path | None, run: str | Path) -> Path:
    """`run` is a run's id, or the path of its journal."""
    folder = Path(folder or JOURNALS)
    for path in (folder / f"{run}.jsonl", Path(run)):
        if path.is_file():
            return path
    latest = sorted(path.stem for path in folder.glob("*.jsonl"))[-3:]
    hint = f"; the latest are {', '.join(latest)}" if latest else ""
    raise InputError(f"no journal of run {run} in {folder}{hint}")


@contextmanager
def _owned(path: Path) -> Iterator[BinaryIO]:
    """Two processes on one journal would both run its steps. A lock dies with its process."""
    lock = FileLock(path.with_suffix(".lock"), blocking=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
        file = path.open("a+b")
    except Timeout as error:
        raise InputError(f"{path}: this run is still going on in another process") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from error
    try:
        with file:
            yield file
    finally:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)


def _end_last_line(file: BinaryIO) -> None:
    """Drop a torn last line, or end a whole one, so that the next event starts its own."""
    file.seek(0)
    content = file.read()
    start = content.rfind(b"\n") + 1
    try:
        json.loads(content[start:])
    except ValueError:
        file.truncate(start)
    else:
        file.write(b"\n")


def _as_json(record: LiveRecord) -> Any:
    try:
        return pydantic_core.to_jsonable_python(record.output, fallback=str)
    except ValueError:
        return record.text
