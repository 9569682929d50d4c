"""From files and folders of logs, in any mix of formats, to labelled runs."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

from spin_dspy.data.log_summary import Logs, first_lines, skip_lines, some_names
from spin_dspy.data.outcomes import apply_outcomes
from spin_dspy.data.readers import artifact, joins, saved_runs
from spin_dspy.data.readers.names import RunIndex, name_runs
from spin_dspy.data.readers.reading import LogReader
from spin_dspy.data.readers.sources import Named
from spin_dspy.errors import InputError

__all__ = ["Logs", "Named", "PathName", "read_logs"]

PathName: TypeAlias = str | os.PathLike[str]
NAME_CHARACTERS = 100


def read_logs(
    paths: Any,
    outcomes: PathName | Iterable[PathName] = (),
    strict: bool = False,
    bundled_labels: bool = True,
) -> Logs:
    """Read logs into runs, and join what belongs together.

    Args:
        paths: One of these, or a list of them: a file, a folder (read in depth), a Hugging Face
            dataset, a DataFrame, an MLflow trace, a `dspy.ReAct` prediction, a dictionary or a
            `Run`. A `Run` comes back as it is, but for a name, source or scenario that it lacks.
        outcomes: Files of labels. A later one overrides an earlier one, and any overrides a label
            in a log or a bundled one.
        strict: Refuse logs in which a file, a row, or a kind of call or message is not read.
        bundled_labels: Give the SPIN artifact's runs the labels that come with this package.

    Raises:
        InputError: For a missing path, a faulty outcomes file, or logs without a single run.

    >>> read_logs({"query": "Is pump 7 hot?", "steps": ["Read its sensor"]}).runs[0].query
    'Is pump 7 hot?'
    """
    logs = Logs([], name=_name_of(paths))
    reading = LogReader(logs)
    runs = artifact.join(reading.read(paths), logs, bundled_labels)
    runs += reading.read(artifact.scenario_files(runs))
    runs = saved_runs.join(joins.drop_copies(runs), logs)
    joins.give_scenarios(runs)
    name_runs(runs)
    logs.runs = [logged.run for logged in runs]
    logs.copies = [copy.shown for logged in runs for copy in logged.copies]
    unread = _once_each((logged.shown, logged.unread) for logged in runs)
    logs.warnings = unread + _once_each((logged.shown, logged.warnings) for logged in runs)
    index = RunIndex(runs)
    reading.judgements.join(runs, index, logs)

    faults = first_lines([f"  {line}" for line in skip_lines(logs.skipped) + unread])
    if not runs:
        raise _no_runs(faults, logs.empty, reading.judgements.count)
    if strict and faults:
        raise InputError("\n".join(["strict reading allows no skip:", *faults]))
    for path in [outcomes] if isinstance(outcomes, str | os.PathLike) else outcomes:
        logs.warnings += apply_outcomes(Path(path), index)
    return logs


def _name_of(paths: Any) -> str:
    given = paths if isinstance(paths, list | tuple) else [paths]
    names = [Path(path).resolve().stem for path in given if isinstance(path, str | os.PathLike)]
    return some_names(list(dict.fromkeys(names)))[:NAME_CHARACTERS] if names else "runs in memory"


def _once_each(warnings_by_file: Iterable[tuple[str, list[str]]]) -> list[str]:
    """Give each warning once, with the logs that it is about."""
    about = defaultdict(list)
    for file, warnings in warnings_by_file:
        for warning in dict.fromkeys(warnings):
            about[warning].append(file)
    return [f"{some_names(files)}: {warning}" for warning, files in about.items()]


def _no_runs(faults: list[str], empty: list[str], judgements: int) -> InputError:
    no_steps = [f"  {file}: the run has no steps, or called no tool" for file in empty]
    reasons = faults + first_lines(no_steps)
    if judgements:
        reasons.append(f"  {judgements:,} scenarios or grades were read, which only add to runs")
    hint = ["  looked for .json, .jsonl, .parquet and .txt files, and saved datasets"]
    return InputError("\n".join(["no runs were found in the logs", *(reasons or hint)]))
