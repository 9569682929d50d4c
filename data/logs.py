"""From files and folders of logs, in any mix of formats, to labelled runs."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from spin_dspy.data.outcomes import apply_outcomes
from spin_dspy.data.readers import (
    artifact,
    assetopsbench,
    joins,
    journal,
    judgements,
    minimal,
    plan_files,
    tables,
)
from spin_dspy.data.readers.collect import Collection, Skip
from spin_dspy.data.readers.found import Origin
from spin_dspy.data.readers.names import RunIndex, name_runs
from spin_dspy.data.runs import Run
from spin_dspy.errors import InputError

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict

PathName: TypeAlias = str | os.PathLike[str]
Source: TypeAlias = "PathName | Dataset | DatasetDict"

# The first reader that recognises a record reads it.
READERS = (
    journal.READER,
    minimal.READER,
    assetopsbench.READER,
    artifact.READER,
    judgements.REPORTS,
    judgements.JUDGE_LOGS,
    judgements.SCENARIOS,
    plan_files.REPLIES,
    plan_files.PLAN_FILES,
)

LINES_SHOWN = 30  # of each kind, in a summary or an error
FILES_APART = 10  # more files than this with one fault share a line
NAMES_SHOWN = 3


@dataclass
class Logs:
    """The runs that were read, and an account of everything else."""

    runs: list[Run]
    skipped: list[Skip] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    copies: list[str] = field(default_factory=list)  # logs left out as copies of another
    empty: list[str] = field(default_factory=list)  # logs of runs that have no steps
    ignored: list[str] = field(default_factory=list)  # files of types that are never logs

    def summary(self) -> list[str]:
        """Say what was read, what was skipped and why, and every warning."""
        runs = self.runs
        labelled = sum(run.label is not None for run in runs)
        graded = sum(run.passed is not None for run in runs)
        scenarios = _count(len({run.scenario for run in runs}), "scenario")
        lines = [f"read {_count(len(runs), 'run')} of {scenarios}: {labelled:,} labelled"]
        if graded:
            lines[0] += f", {graded:,} with a logged grade"
        if synthetic := sum(run.synthetic for run in runs):
            lines[0] += f", {synthetic:,} synthetic"
        sources = Counter(run.source for run in runs)
        lines += _first([f"  {name}: {_count(count, 'run')}" for name, count in sources.items()])
        for title, files in (
            ("copies, counted once", self.copies),
            ("runs with no steps, left out", self.empty),
            ("not logs", self.ignored),
        ):
            if files:
                lines.append(f"{title}: {_some(files)}")
        lines += _first([f"skipped {line}" for line in _skip_lines(self.skipped)])
        return lines + _first([f"warning: {warning}" for warning in self.warnings])


def read_logs(
    paths: "Source | Iterable[Source]",
    outcomes: PathName | Iterable[PathName] = (),
    strict: bool = False,
) -> Logs:
    """Read files, folders (in depth) and Hugging Face datasets, and join what belongs together.

    A later outcomes file overrides an earlier one, and any overrides a label in a log or a bundled
    one. Raises `InputError` for a missing path, a faulty outcomes file, logs without a single run,
    and with `strict` for any skip.
    """
    collection = _collect(paths)
    for reader in READERS:
        reader.join(collection)
    collection.runs = joins.drop_copies(collection.runs)
    joins.join_scenarios(collection)
    name_runs(collection.runs)
    index = RunIndex(collection.runs)
    joins.join_grades(collection, index)
    _check_skips(collection, strict)
    warnings = _run_warnings(collection) + collection.warnings
    for path in [outcomes] if isinstance(outcomes, str | os.PathLike) else outcomes:
        warnings += apply_outcomes(Path(path), index)
    copies = [collection.shown(copy.location) for f in collection.runs for copy in f.copies]
    runs = [found.run for found in collection.runs]
    return Logs(runs, collection.skipped, warnings, copies, collection.empty, collection.ignored)


def _run_warnings(collection: Collection) -> list[str]:
    """Give each warning once, with the runs that it is about."""
    about = defaultdict(list)
    for found in collection.runs:
        for warning in found.warnings:
            about[warning].append(collection.shown(found.location))
    return [f"{_some(files)}: {warning}" for warning, files in about.items()]


def _collect(paths: "Source | Iterable[Source]") -> Collection:
    collection = Collection(READERS)
    single = isinstance(paths, str | os.PathLike | Mapping) or hasattr(paths, "features")
    listed: Any = [paths] if single else paths
    for position, source in enumerate(listed, 1):
        name = "dataset" if position == 1 else f"dataset{position}"
        if isinstance(source, str | os.PathLike):
            collection.add_path(source)
        elif hasattr(source, "num_columns") and isinstance(source, Mapping):
            for part, dataset in source.items():
                collection.add_rows(
                    Origin(f"{name}/{part}", True), enumerate(tables.dataset_rows(dataset), 1)
                )
        elif hasattr(source, "num_columns") and hasattr(source, "features"):
            collection.add_rows(Origin(name, True), enumerate(tables.dataset_rows(source), 1))
        else:
            raise InputError(f"logs must be paths or datasets, not {type(source).__name__}")
    return collection


def _check_skips(collection: Collection, strict: bool) -> None:
    reasons = _first([f"  {line}" for line in _skip_lines(collection.skipped)])
    if not collection.runs:
        reasons += _first([f"  {file}: the run has no steps" for file in collection.empty])
        if others := len(collection.scenarios) + len(collection.grades):
            reasons.append(f"  {others:,} scenarios or grades were read, which only add to runs")
        hint = ["  looked for .json, .jsonl, .parquet and .txt files, and saved datasets"]
        raise InputError("\n".join(["no runs were found in the logs", *(reasons or hint)]))
    if strict and reasons:
        raise InputError("\n".join(["strict reading allows no skip:", *reasons]))


def _skip_lines(skipped: Iterable[Skip]) -> list[str]:
    """One line a file, but a folder full of one fault must not hide the other faults."""
    alike = defaultdict(list)
    for file, reason in skipped:
        alike[os.path.dirname(file), reason].append(file)
    lines = []
    for (folder, reason), files in alike.items():
        if len(files) <= FILES_APART:
            lines += [f"{file}: {reason}" for file in files]
        else:
            names = _some([os.path.basename(file) for file in files])
            lines.append(f"{len(files):,} files in {folder or '.'} ({names}): {reason}")
    return lines


def _some(names: Sequence[str]) -> str:
    hidden = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {hidden:,} more" if hidden > 0 else "")


def _first(lines: Sequence[str]) -> list[str]:
    hidden = len(lines) - LINES_SHOWN
    return [*lines[:LINES_SHOWN], *([f"  and {hidden:,} more"] if hidden > 0 else [])]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
