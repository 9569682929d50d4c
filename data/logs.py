"""From files and folders of logs, in any mix of formats, to labelled runs."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, TypeAlias

from spin_dspy.data.outcomes import apply_outcomes
from spin_dspy.data.readers import (
    artifact,
    assetopsbench,
    chat,
    joins,
    journal,
    judgements,
    langsmith,
    minimal,
    mlflow_traces,
    objects,
    otlp,
    plan_execute,
    plan_files,
    react,
)
from spin_dspy.data.readers.collect import Collection, Skip
from spin_dspy.data.readers.found import Origin
from spin_dspy.data.readers.names import RunIndex, name_runs
from spin_dspy.data.runs import Run
from spin_dspy.errors import InputError

PathName: TypeAlias = str | os.PathLike[str]

# The first reader that recognises a record reads it.
READERS = (
    journal.READER,
    minimal.READER,
    mlflow_traces.READER,
    otlp.READER,
    langsmith.READER,
    react.READER,
    plan_execute.READER,
    assetopsbench.READER,
    artifact.READER,
    chat.READER,
    judgements.REPORTS,
    judgements.JUDGE_LOGS,
    judgements.SCENARIOS,
    plan_files.REPLIES,
    plan_files.PLAN_FILES,
    minimal.OTHER_KEYS,
)

LINES_SHOWN = 30  # of each kind, in a summary or an error
FILES_APART = 10  # more files than this with one fault share a line
NAMES_SHOWN = 3


@dataclass(frozen=True)
class Named:
    """Logs in memory, with the name that messages and figures by source give them."""

    name: str
    logs: Any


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
        if inferred := sum(run.inferred_dependencies for run in runs):
            lines.append(
                f"dependencies are inferred for {_count(inferred, 'run')}: "
                "a step depends on every step whose result was known before it"
            )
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
    paths: Any,
    outcomes: PathName | Iterable[PathName] = (),
    strict: bool = False,
) -> Logs:
    """Read logs, and join what belongs together.

    `paths` is one of these or a list of them: a file, a folder (read in depth), a Hugging Face
    dataset, a DataFrame, an MLflow trace, a `dspy.ReAct` prediction, a `Run` or a dictionary.

    A later outcomes file overrides an earlier one, and any overrides a label in a log or a bundled
    one. Raises `InputError` for a missing path, a faulty outcomes file, logs without a single run,
    and with `strict` for any skip.
    """
    collection = Collection(READERS)
    _add_sources(collection, paths, "dataset")
    collection.assemble()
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
        for warning in dict.fromkeys(found.warnings):
            about[warning].append(collection.shown(found.location))
    return [f"{_some(files)}: {warning}" for warning, files in about.items()]


def _add_sources(collection: Collection, given: Any, name: str) -> None:
    """Add paths, tables and objects. Lists of them may be nested, or be generators."""
    if _is_path(given):
        collection.add_path(given)
    elif isinstance(given, Named):
        _add_sources(collection, given.logs, given.name)
    elif hasattr(given, "num_columns") and isinstance(given, Mapping):
        for part, dataset in given.items():
            _add_sources(collection, dataset, f"{name}/{part}")
    elif _is_table(given):
        collection.add_rows(Origin(name, in_table=True), enumerate(objects.table_rows(given), 1))
    elif _is_record(given):
        collection.add_rows(Origin(name), [(1, objects.as_record(given))])
    elif not isinstance(given, Iterable) or isinstance(given, bytes):
        raise InputError(f"logs must be paths, tables, traces or runs, not {type(given).__name__}")
    else:
        for are_records, listed in groupby(enumerate(given, 1), lambda item: _is_record(item[1])):
            if are_records:
                collection.add_rows(Origin(name), ((n, objects.as_record(r)) for n, r in listed))
                continue
            for position, source in listed:
                is_list = isinstance(source, list | tuple)
                suffix = f"/{position}" if is_list else position if position > 1 else ""
                _add_sources(collection, source, f"{name}{suffix}")


def _is_path(given: object) -> bool:
    return isinstance(given, str | os.PathLike)


def _is_table(given: object) -> bool:
    return hasattr(type(given), "num_columns") or hasattr(type(given), "itertuples")


def _is_record(given: object) -> bool:
    can_open = any(
        hasattr(type(given), name) for name in ("to_dict", "toDict", "_asdict", "model_dump")
    )
    return (can_open or isinstance(given, Mapping | Run)) and not _is_table(given)


def _check_skips(collection: Collection, strict: bool) -> None:
    reasons = _first([f"  {line}" for line in _skip_lines(collection.skipped)])
    if not collection.runs:
        reasons += _first(
            [f"  {file}: the run has no steps, or called no tool" for file in collection.empty]
        )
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
