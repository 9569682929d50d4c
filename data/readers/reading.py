"""Handing each record to the reader of its format. A bad record costs only itself.

To add a format, write a `Reader` and list it in `_readers`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from spin_dspy.data import shadow
from spin_dspy.data.log_summary import Logs
from spin_dspy.data.outcomes import LABEL_COLUMNS
from spin_dspy.data.readers import (
    artifact,
    assetopsbench,
    chat,
    journal,
    langsmith,
    minimal,
    mlflow_traces,
    otlp,
    plan_execute,
    plan_files,
    react,
)
from spin_dspy.data.readers.judgements import Judgements, is_judgement
from spin_dspy.data.readers.messages import NotReadYet, Responses
from spin_dspy.data.readers.records import (
    EmptyRun,
    Location,
    LoggedRun,
    PieceReader,
    Reader,
    Record,
    Unreadable,
)
from spin_dspy.data.readers.sources import Rows, sources_in
from spin_dspy.errors import InputError

HOPELESS_AFTER = 100  # bad rows before the first good one: such a file is not a log
_KEYS_SHOWN = 6
_FAULTS = (Unreadable, msgspec.ValidationError, InputError)

_Read = Callable[[], list[LoggedRun]]


def _readers(responses: Responses) -> list[Reader | PieceReader]:
    """Every format. The first that recognises a record reads it."""
    return [
        journal.READER,
        shadow.READER,
        minimal.READER,
        mlflow_traces.reader(responses),
        otlp.reader(responses),
        langsmith.reader(responses),
        react.READER,
        plan_execute.READER,
        assetopsbench.READER,
        artifact.READER,
        chat.MESSAGES,
        chat.reader(responses),
        plan_files.REPLIES,
        plan_files.PLAN_FILES,
        minimal.OTHER_KEYS,
        chat.OTHER_KEYS,
    ]


class LogReader:
    """Reads each file once, and notes in `logs` what gave no run."""

    def __init__(self, logs: Logs) -> None:
        self.judgements = Judgements()
        self._logs = logs
        self._responses = Responses()
        self._readers = _readers(self._responses)
        self._visited: set[str] = set()
        self._runs: list[LoggedRun] = []
        self._pieces: dict[object, tuple[PieceReader, Location, list[Any]]] = {}
        self._waiting: list[tuple[_Read, Location]] = []

    def read(self, given: Any) -> list[LoggedRun]:
        """Return the runs in anything that `read_logs` takes."""
        self._runs, self._pieces, self._waiting = [], {}, []
        for origin, rows in sources_in(given, self._visited, self._logs.ignored):
            self._read_rows(origin, rows)
        for reader, origin, pieces in self._pieces.values():
            self._keep_or_skip(partial(reader.read, pieces), origin)
        self._responses.all_read = True
        for read, origin in self._waiting:
            self._keep_or_skip(read, origin)
        return self._runs

    def _read_rows(self, file: Location, rows: Rows) -> None:
        """Read one file or table. A fault that all its rows share is reported once."""
        good = 0
        bad: list[tuple[int | None, str]] = []
        try:
            for row, record in rows:
                try:
                    reader = self._read_record(record, file._replace(row=row))
                except _FAULTS as error:
                    bad.append((row, str(error).removeprefix(f"{file.path}: ")))
                    if good or len(bad) < HOPELESS_AFTER:
                        continue
                    first = f"row {bad[0][0]}: {bad[0][1]}"
                    raise Unreadable(f"{first} (given up after {len(bad)} bad rows)") from error
                good += 1
                if isinstance(reader, Reader) and reader.whole_file:
                    break
            if not good and len({reason for _, reason in bad}) <= 1:
                raise Unreadable(bad[0][1] if bad else "it holds no rows")
        except (Unreadable, OSError) as error:
            self._logs.skip(file.shown, error)
            return
        for row, reason in bad:
            self._logs.skip(file.shown, f"row {row}: {reason}")

    def _read_record(self, record: object, origin: Location) -> Reader | PieceReader | None:
        """Return the reader that took the record, if one did."""
        if isinstance(record, LoggedRun):
            self._keep(lambda: [record], origin)
            return None
        fields = {"messages": record} if isinstance(record, list) else record
        if not isinstance(fields, dict):
            raise record if isinstance(record, Unreadable) else Unreadable("not a JSON object")
        reader = self._reader_of(fields)
        if isinstance(reader, Reader):
            origin = origin._replace(row=None) if reader.whole_file else origin
            self._keep(partial(reader.read, fields, origin), origin)
        elif reader:
            for name, piece in reader.pieces(fields):
                key = reader, name, None if name and reader.across_files else origin.path
                first = origin._replace(row=(origin.row or 1) if name else None)
                self._pieces.setdefault(key, (reader, first, []))[2].append(piece)
        elif is_judgement(fields):
            self.judgements.add(fields, origin)
        else:
            inside = Location(origin.path + origin.suffix, origin.shown + origin.suffix)
            self._read_rows(inside, enumerate(self._records_in(fields), 1))
        return reader

    def _reader_of(self, record: Record) -> Reader | PieceReader | None:
        return next((reader for reader in self._readers if reader.recognises(record)), None)

    def _records_in(self, holder: Record) -> list[object]:
        """The records of an object that only holds lists of them, under whatever keys."""
        lists = [value for value in holder.values() if isinstance(value, list)]
        records = [record for listed in lists if self._has_record(listed) for record in listed]
        if records:
            return records
        if "run" in holder and not holder.keys().isdisjoint(LABEL_COLUMNS):
            raise Unreadable("an outcomes file, not a log: pass it with --outcomes")
        filled = [str(key)[:30] for key, value in holder.items() if value is not None]
        keys = ", ".join(filled[:_KEYS_SHOWN]) or "none"
        raise Unreadable(
            f"not a known log format (its keys: {keys}); the minimal form needs `query` and `steps`"
        )

    def _has_record(self, listed: list[object]) -> bool:
        records = (item for item in listed[:HOPELESS_AFTER] if isinstance(item, dict))
        return any(self._reader_of(record) or is_judgement(record) for record in records)

    def _keep(self, read: _Read, origin: Location) -> None:
        try:
            for logged in read():
                logged.origin = origin
                self._runs.append(logged)
        except NotReadYet:
            self._waiting.append((read, origin))
        except EmptyRun:
            self._logs.empty.append(origin.shown + origin.suffix)

    def _keep_or_skip(self, read: _Read, origin: Location) -> None:
        try:
            self._keep(read, origin)
        except _FAULTS as error:
            self._logs.skip(origin.shown, f"row {origin.row}: {error}" if origin.row else error)
