"""Failure modes: the saved labels, and their table on the scenarios that all arms share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Literal

from pydantic import BaseModel, ValidationError

from spin_dspy.analysis.arms import Arms, by_scenario, has_repeats
from spin_dspy.data.outcomes import text_hash
from spin_dspy.data.runs import Run
from spin_dspy.errors import InputError, first_fault
from spin_dspy.files import MEGABYTE, read_text, write_text

VERSION = 1
MODES = {
    "1.1": "disobeys the task",
    "1.2": "disobeys its role",
    "1.3": "repeats a step",
    "1.4": "loses history",
    "1.5": "unaware of when to stop",
    "2.1": "resets the conversation",
    "2.2": "fails to ask for clarification",
    "2.3": "derails",
    "2.4": "withholds information",
    "2.5": "ignores another agent",
    "2.6": "acts against its reasoning",
    "3.1": "stops prematurely",
    "3.2": "no or wrong verification",
    "3.3": "weak verification",
}


class ModeLabel(BaseModel):
    """One line of a labels file. `run` is for people: a label finds its run by `run_hash`."""

    format: Literal["spin-failure-modes"] = "spin-failure-modes"
    version: int = VERSION
    run: str
    run_hash: str
    modes: list[str]
    labelled_by: str
    rationale: str = ""


class ModeLabels:
    """A JSON Lines file of labels, saved whole after each one so that a crash loses nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        lines = read_text(path, 100 * MEGABYTE).split("\n") if path.exists() else []
        labels = [self._read(line, number) for number, line in enumerate(lines, 1) if line.strip()]
        self._by_hash = {label.run_hash: label for label in labels}

    def of(self, run: Run) -> ModeLabel | None:
        return self._by_hash.get(_run_hash(run))

    def add(self, run: Run, modes: list[str], labelled_by: str, rationale: str) -> None:
        key = _run_hash(run)
        self._by_hash[key] = ModeLabel(
            run=run.name, run_hash=key, modes=modes, labelled_by=labelled_by, rationale=rationale
        )
        lines = (f"{label.model_dump_json()}\n" for label in self._by_hash.values())
        write_text(self.path, "".join(lines))

    def _read(self, line: str, number: int) -> ModeLabel:
        place = f"{self.path}, line {number}"
        try:
            if (version := _Versioned.model_validate_json(line).version) > VERSION:
                raise InputError(f"{place}: version {version} needs a newer spin-dspy")
            label = ModeLabel.model_validate_json(line)
        except ValidationError as error:
            cause = first_fault(error, "the line")
            raise InputError(f"{place}: not a failure-mode label: {cause}") from error
        if unknown := [mode for mode in label.modes if mode not in MODES]:
            raise InputError(f"{place}: there is no failure mode {unknown[0]!r}")
        return label


class _Versioned(BaseModel):
    version: int = VERSION


def _run_hash(run: Run) -> str:
    """Reruns have the same file names, and their outputs differ."""
    fields = [(step.task, step.agent, step.output, step.error) for step in run.steps]
    return text_hash([run.query, *(text or "" for texts in fields for text in texts)])


@dataclass(frozen=True, slots=True)
class ModeRates:
    """Shares of runs. `repeats_by_rule` is a check on the judge's mode 1.3."""

    scenarios: int
    labelled_by: list[str]
    modes_per_run: float
    repeats_by_rule: float
    shares: dict[str, float]


def on_shared_scenarios(arms: Arms) -> Arms:
    shared = set.intersection(*({run.scenario for run in runs} for runs in arms.values()))
    return {
        source: [run for run in runs if run.scenario in shared] for source, runs in arms.items()
    }


def mode_rates(arms: Arms, labels: ModeLabels) -> dict[str, ModeRates]:
    """Each arm's rates, on the scenarios that are labelled in every arm."""
    labelled = {source: [run for run in runs if labels.of(run)] for source, runs in arms.items()}
    return {
        source: _rates(runs, labels)
        for source, runs in on_shared_scenarios(labelled).items()
        if runs
    }


def _rates(runs: Sequence[Run], labels: ModeLabels) -> ModeRates:
    found = {run.name: label for run in runs if (label := labels.of(run))}

    def share(mode: str) -> float:
        return fmean(by_scenario(runs, lambda run: mode in found[run.name].modes).values())

    shares = {mode: share(mode) for mode in MODES}
    repeated = by_scenario(runs, has_repeats)
    judges = sorted({label.labelled_by for label in found.values()})
    return ModeRates(len(repeated), judges, sum(shares.values()), fmean(repeated.values()), shares)
