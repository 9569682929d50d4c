"""Reading files and datasets into what they hold, noting each skip with its reason."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from spin_dspy.data import hf
from spin_dspy.data.readers import sources
from spin_dspy.data.readers.artifact_layout import is_effort_file
from spin_dspy.data.readers.formats import read_record
from spin_dspy.data.readers.found import (
    EmptyRun,
    Found,
    FoundGrade,
    FoundRun,
    FoundScenario,
    Record,
    Unreadable,
    check_size,
    content_hash,
)
from spin_dspy.data.readers.plan_files import read_plan_file
from spin_dspy.errors import InputError
from spin_dspy.files import MEGABYTE

if TYPE_CHECKING:
    from datasets import Dataset

MAX_PLAN_FILE = 10 * MEGABYTE
HOPELESS_AFTER = 100  # bad rows before the first good one: such a file is not a log


class Skip(NamedTuple):
    file: str
    reason: str


@dataclass
class Collection:
    """Everything found so far. Paths are absolute, and `shown` spells one as the user did."""

    runs: list[FoundRun] = field(default_factory=list)
    scenarios: list[FoundScenario] = field(default_factory=list)
    grades: list[tuple[str, FoundGrade]] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    _typed: dict[str, str] = field(default_factory=dict)
    _visited: set[str] = field(default_factory=set)

    def add_path(self, given: str | os.PathLike[str]) -> None:
        if not os.path.exists(given):
            raise InputError(f"{given}: no such file or folder")
        root = Path(os.path.abspath(given)).as_posix()
        self._typed[root] = Path(given).as_posix()
        if not os.path.isdir(root):
            self.add_file(root, named=True)
            return
        for path in sources.walk(root, self._visited):
            self.add_file(path)

    def add_file(self, path: str, named: bool = False) -> None:
        if path in self._visited or is_effort_file(path):
            return
        self._visited.add(path)
        kind = path.rpartition(".")[2].lower()
        try:
            if kind == "json":
                self._add_rows(path, sources.json_rows(path))
            elif kind in ("jsonl", "ndjson"):
                self._add_lines(path)
            elif kind == "parquet":
                self._add_table(path, hf.parquet_rows(path))
            elif path.endswith("/"):
                self._add_table(path[:-1], hf.saved_dataset_rows(path))
            elif kind == "txt":
                self._add(path, None, read_plan(path))
            elif named:
                raise Unreadable("not a .json, .jsonl, .parquet or .txt file")
            else:
                self.ignored.append(self.shown(path))
        except EmptyRun:
            self.empty.append(self.shown(path))
        except (Unreadable, InputError, OSError) as error:
            self.skip(path, error)

    def add_dataset(self, name: str, dataset: "Dataset") -> None:
        try:
            self._add_table(name, hf.dataset_rows(dataset))
        except Unreadable as error:
            self.skip(name, error)

    def skip(self, path: str, reason: Exception | str) -> None:
        text = reason.strerror if isinstance(reason, OSError) and reason.strerror else str(reason)
        self.skipped.append(Skip(self.shown(path), text.removeprefix(f"{path}: ")))

    def shown(self, path: str) -> str:
        root = path
        while root and root not in self._typed:
            root = root.rpartition("/")[0]
        return self._typed.get(root, "") + path[len(root) :]

    def _add_lines(self, path: str) -> None:
        rows = sources.line_rows(path)
        first = next(rows, None)
        if first is None:
            raise Unreadable("the file is empty")
        if not isinstance(first[1], dict) and sources.is_one_document(path):
            self._add_rows(path, sources.json_rows(path))
        elif isinstance(first[1], dict) and first[1].get("format") == "spin-journal":
            from spin_dspy.data.readers.journal import read_journal

            run = read_journal(Path(path))
            check_size(run.query, len(run.steps))
            content = content_hash((first[1], [dict(step) for step in run.steps]))
            self._add(path, None, FoundRun(run, content, run.name or None))
        else:
            self._add_rows(path, chain([first], rows))

    def _add_table(self, path: str, rows: Iterable[Record]) -> None:
        unclear = 0

        def counted() -> Iterator[Record]:
            nonlocal unclear
            for row in rows:
                unclear += row.get("covered_at", 0) is None and row.get("labelled") is None
                yield row

        self._add_rows(path, enumerate(counted(), 1))
        if unclear:
            self.warnings.append(
                f"{self.shown(path)}: rows with an empty covered_at ({unclear}) are read as plans "
                "that never cover their query; if they are unlabelled, set `labelled` to false"
            )

    def _add_rows(self, path: str, rows: Iterable[tuple[int | None, object]]) -> None:
        good = 0
        bad: list[tuple[int | None, str]] = []
        for row, record in rows:
            try:
                if isinstance(record, Unreadable):
                    raise record
                self._add(path, row, read_record(record))
                good += 1
            except EmptyRun:
                self.empty.append(self.shown(path) + (f"#{row}" if row else ""))
                good += 1
            except Unreadable as error:
                bad.append((row, str(error)))
                if not good and len(bad) >= HOPELESS_AFTER:
                    first = f"row {bad[0][0]}: {bad[0][1]}"
                    raise Unreadable(f"{first} (given up after {len(bad)} bad rows)") from error
        if not good and len({reason for _, reason in bad}) <= 1:
            raise Unreadable(bad[0][1] if bad else "it holds no rows")
        for row, reason in bad:
            self.skip(path, f"row {row}: {reason}")

    def _add(self, path: str, row: int | None, found: Found) -> None:
        if isinstance(found, FoundRun):
            found.path, found.row = path, row
            self.runs.append(found)
        elif isinstance(found, FoundScenario):
            self.scenarios.append(found)
        else:
            self.grades.append((path, found))


def read_plan(path: str) -> FoundRun:
    text = sources.as_text(sources.read_bytes(path, MAX_PLAN_FILE))
    return read_plan_file(text, path.rpartition("/")[2])
