"""The protocol of a log format, and reading files with a list of them."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from spin_dspy.data.outcomes import LABEL_COLUMNS
from spin_dspy.data.readers import sources
from spin_dspy.data.readers.found import (
    EmptyRun,
    Found,
    FoundGrade,
    FoundPart,
    FoundRun,
    FoundScenario,
    Origin,
    Record,
    Unreadable,
)
from spin_dspy.errors import InputError

HOPELESS_AFTER = 100  # bad rows before the first good one: such a file is not a log
_KEYS_SHOWN = 6


class Reader(NamedTuple):
    """One log format. To add one, write its file and list it in `logs.READERS`.

    `recognises` tells its records by their keys. `read` returns what one record holds, or raises
    `Unreadable`, which skips that record alone. `join` runs once, after every file has been read.
    """

    recognises: Callable[[Record], bool]
    read: Callable[[Record, Origin], Sequence[Found]]
    join: Callable[["Collection"], None] = lambda _: None


class Skip(NamedTuple):
    file: str
    reason: str


@dataclass
class Collection:
    """Everything found so far. Paths are absolute, and `shown` spells one as the user did."""

    readers: Sequence[Reader]
    runs: list[FoundRun] = field(default_factory=list)
    scenarios: list[FoundScenario] = field(default_factory=list)
    grades: list[tuple[str, FoundGrade]] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    _parts: dict[object, tuple[str, int | None, list[FoundPart]]] = field(default_factory=dict)
    _typed: dict[str, str] = field(default_factory=dict)
    _visited: set[str] = field(default_factory=set)

    def add_path(self, given: str | os.PathLike[str]) -> None:
        if not os.path.exists(given):
            raise InputError(f"{given}: no such file or folder")
        root = Path(os.path.abspath(given)).as_posix()
        self._typed[root] = Path(given).as_posix()
        for path in sources.walk(root, self._visited) if os.path.isdir(root) else [root]:
            if sources.is_log(path) or path == root:
                self.add_file(path)
            else:
                self.ignored.append(self.shown(path))

    def add_file(self, path: str) -> None:
        if path not in self._visited:
            self._visited.add(path)
            self.add_rows(Origin(path.rstrip("/"), sources.is_table(path)), sources.rows(path))

    def add_rows(self, origin: Origin, rows: Iterable[tuple[int | None, object]]) -> None:
        """Read the rows of one file or table. A fault that they all share is reported once."""
        good = 0
        bad: list[tuple[int | None, str]] = []
        try:
            for row, record in rows:
                try:
                    if self._add(self._read(record, origin), origin.path, row):
                        return
                except EmptyRun:
                    self.empty.append(self.shown(origin.path) + (f"#{row}" if row else ""))
                except (Unreadable, msgspec.ValidationError, InputError) as error:
                    bad.append((row, str(error)))
                    if good or len(bad) < HOPELESS_AFTER:
                        continue
                    first = f"row {bad[0][0]}: {bad[0][1]}"
                    raise Unreadable(f"{first} (given up after {len(bad)} bad rows)") from error
                good += 1
            if not good and len({reason for _, reason in bad}) <= 1:
                raise Unreadable(bad[0][1] if bad else "it holds no rows")
        except (Unreadable, OSError) as error:
            self.skip(origin.path, error)
            return
        for row, reason in bad:
            self.skip(origin.path, f"row {row}: {reason}")

    def assemble(self) -> None:
        """Make runs of the spans and messages, now that all of them are in."""
        for key in list(self._parts):
            path, row, parts = self._parts.pop(key)
            try:
                self._add(parts[0].read([part.piece for part in parts]), path, row)
            except EmptyRun:
                self.empty.append(self.shown(path) + (f"#{row}" if row else ""))
            except (Unreadable, msgspec.ValidationError) as error:
                self.skip(path, f"row {row}: {error}" if row else error)

    def skip(self, path: str, reason: Exception | str) -> None:
        text = reason.strerror if isinstance(reason, OSError) and reason.strerror else str(reason)
        self.skipped.append(Skip(self.shown(path), text.removeprefix(f"{path}: ")))

    def shown(self, path: str) -> str:
        root = path
        while root and root not in self._typed:
            root = root.rpartition("/")[0]
        return self._typed.get(root, "") + path[len(root) :]

    def _read(self, record: object, origin: Origin) -> Sequence[Found]:
        if isinstance(record, FoundRun):
            return [record]
        if isinstance(record, list):
            record = {"messages": record}
        if not isinstance(record, dict):
            raise record if isinstance(record, Unreadable) else Unreadable("not a JSON object")
        for reader in self.readers:
            if reader.recognises(record):
                return reader.read(record, origin)
        if "run" in record and not record.keys().isdisjoint(LABEL_COLUMNS):
            raise Unreadable("an outcomes file, not a log: pass it with --outcomes")
        filled = [str(key)[:30] for key, value in record.items() if value is not None]
        keys = ", ".join(filled[:_KEYS_SHOWN]) or "none"
        raise Unreadable(
            f"not a known log format (its keys: {keys}); the minimal form needs `query` and `steps`"
        )

    def _add(self, findings: Sequence[Found], path: str, row: int | None) -> bool:
        """Keep what a record held, and return whether that was the whole file."""
        for found in findings:
            if isinstance(found, FoundScenario):
                self.scenarios.append(found)
            elif isinstance(found, FoundGrade):
                self.grades.append((path, found))
            elif isinstance(found, FoundPart):
                key = found.read, found.group, None if found.across_files else path
                first_row = (row or 1) if found.group else None
                self._parts.setdefault(key, (path, first_row, []))[2].append(found)
            else:
                found.path, found.row = path, None if found.whole_file else row
                self.runs.append(found)
                if found.whole_file:
                    return True
        return False
