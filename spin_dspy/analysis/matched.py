"""An arm against the baseline, on the scenarios that both have."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from spin_dspy.analysis.arms import Arms, by_scenario, steps_taken
from spin_dspy.data.runs import Run
from spin_dspy.errors import InputError

PAPER_BASELINE = "[BASE]"
RESAMPLES = 2000


@dataclass(frozen=True, slots=True)
class Paired:
    """Two means over the same scenarios. `low` and `high` bound the difference at 95%."""

    scenarios: int
    baseline: float
    arm: float
    difference: float
    low: float
    high: float


@dataclass(frozen=True, slots=True)
class Comparison:
    """Of the `scenarios` that both arms logged, `empty_runs` have no steps to compare in one."""

    baseline: str
    scenarios: int
    empty_runs: int
    baseline_longer: int
    arm_longer: int
    ties: int
    paired: dict[str, Paired]


def _length(run: Run) -> float:
    return len(steps_taken(run))


def _covered(run: Run) -> float | None:
    if not run.label:
        return None
    return run.covered_at is not None and run.covered_at <= steps_taken(run)[-1].number


def _answered(run: Run) -> float | None:
    return run.answered_at is not None if run.answer_judged else None


_PAIRED = {"steps": _length, "covered": _covered, "answered": _answered}


def choose_baseline(arms: Arms, wanted: str | None) -> str:
    """The arm with `wanted` in its name. By default it is the paper's, or else the first."""
    if wanted is None:
        return next((source for source in arms if PAPER_BASELINE in source), next(iter(arms)))
    found = [wanted] if wanted in arms else [s for s in arms if wanted.casefold() in s.casefold()]
    if len(found) != 1:
        raise InputError(f"the baseline {wanted!r} must match one of: {', '.join(arms)}")
    return found[0]


def compare(arms: Arms, source: str, baseline: str, empty_logs: Sequence[str] = ()) -> Comparison:
    ours, theirs = by_scenario(arms[source], _length), by_scenario(arms[baseline], _length)
    gaps = [ours[scenario] - theirs[scenario] for scenario in ours.keys() & theirs.keys()]
    paired = {name: _pair(arms[source], arms[baseline], value) for name, value in _PAIRED.items()}
    empty = [_file_names(empty_logs, folder) for folder in (source, baseline)]
    held = [{PurePath(run.name).name for run in arms[folder]} for folder in (source, baseline)]
    empty_runs = len((empty[0] | empty[1]) & (held[0] | empty[0]) & (held[1] | empty[1]))
    return Comparison(
        baseline,
        scenarios=len(gaps) + empty_runs,
        empty_runs=empty_runs,
        baseline_longer=sum(gap < 0 for gap in gaps),
        arm_longer=sum(gap > 0 for gap in gaps),
        ties=gaps.count(0),
        paired={name: pair for name, pair in paired.items() if pair},
    )


def _file_names(logs: Sequence[str], source: str) -> set[str]:
    folder = PurePath(source).parts
    return {
        path.name for path in map(PurePath, logs) if path.parent.parts[-len(folder) :] == folder
    }


def _pair(
    runs: Sequence[Run], baseline: Sequence[Run], value: Callable[[Run], float | None]
) -> Paired | None:
    ours, theirs = by_scenario(runs, value), by_scenario(baseline, value)
    if not (scenarios := sorted(ours.keys() & theirs.keys())):
        return None
    new, old = np.array([(ours[scenario], theirs[scenario]) for scenario in scenarios]).T
    gaps, random = new - old, np.random.default_rng(0)
    means = [random.choice(gaps, len(gaps)).mean() for _ in range(RESAMPLES)]
    figures = (old.mean(), new.mean(), gaps.mean(), *np.quantile(means, [0.025, 0.975]))
    return Paired(len(scenarios), *map(float, figures))
