"""How good a set of cuts is: what they save and what they lose.

A plan has n steps, of which s are kept. Its first c steps cover the query, and the real outputs of
its first a steps answer it. `kept` gives s for each run, in the order of `runs`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from spin_dspy.data.runs import Run
from spin_dspy.plan.graph import first_repeat

RESAMPLES = 1000
FIXED_STOPS = (1, 2, 3, 4)

Interval = tuple[float, float]


@dataclass(frozen=True, slots=True)
class Measures:
    """Shares between 0 and 1. A measure is `None` where no run counts towards it."""

    steps_saved: float | None  # Σ(n - s) / Σn
    waste_removed: float | None  # Σ(n - max(s, c)) / Σ(n - c), over the runs with a c
    premature: float | None  # the share of the runs with a c where s < c
    answers_lost: float | None  # the share of the runs with an a where s < a


NAMES = tuple(field.name for field in fields(Measures))


def kept_steps(scores: Sequence[float], threshold: float) -> int:
    """Return the length of the first prefix whose score reaches the threshold, else the plan's.

    >>> kept_steps([0.1, 0.9, 0.2], 0.8), kept_steps([0.1], 0.8)
    (2, 2)
    """
    return next((k for k, score in enumerate(scores, 1) if score >= threshold), len(scores) + 1)


def measure(runs: Sequence[Run], kept: Sequence[int]) -> Measures:
    """Score the cuts."""
    totals = _fractions(runs, kept).sum(axis=0)
    return Measures(*(float(part / whole) if whole else None for part, whole in totals))


def auc(runs: Sequence[Run], scores: Sequence[Sequence[float]]) -> float | None:
    """Return how often a covering prefix outscores one that does not cover, ties counting half.

    Only prefixes shorter than their plan count, and only labelled runs.
    """
    covering: list[float] = []
    lacking: list[float] = []
    for run, row in zip(runs, scores, strict=True):
        if run.label:
            for k, score in zip(range(1, len(run.steps)), row, strict=False):
                covers = run.covered_at is not None and k >= run.covered_at
                (covering if covers else lacking).append(score)
    if not covering or not lacking:
        return None
    lacking.sort()
    below = np.searchsorted(lacking, covering, "left") + np.searchsorted(lacking, covering, "right")
    return float(below.mean() / (2 * len(lacking)))


def intervals(runs: Sequence[Run], kept: Sequence[int]) -> dict[str, Interval]:
    """Return a 95% interval for each defined measure, by resampling whole scenarios."""
    return _middle_95(_resample(runs, kept))


def paired_intervals(
    runs: Sequence[Run], kept_new: Sequence[int], kept_old: Sequence[int]
) -> dict[str, Interval]:
    """Return a 95% interval for new minus old, both scored on the same resampled scenarios."""
    return _middle_95(_resample(runs, kept_new) - _resample(runs, kept_old))


def baselines(runs: Sequence[Run]) -> dict[str, list[int]]:
    """Return the cuts of the rules that need no learning, and of the oracle."""
    lengths = [len(run.steps) for run in runs]
    repeats = [first_repeat(run.steps) for run in runs]
    return {
        "whole plan": lengths,
        **{f"stop after {k}": [min(k, n) for n in lengths] for k in FIXED_STOPS},
        "stop at the first repeat": [
            repeat - 1 if repeat else n for repeat, n in zip(repeats, lengths, strict=True)
        ],
        "oracle": [run.covered_at or len(run.steps) for run in runs],
    }


def _fractions(runs: Sequence[Run], kept: Sequence[int]) -> np.ndarray:
    """Return each run's part of each measure's numerator and denominator."""
    rows = []
    for run, s in zip(runs, kept, strict=True):
        n, c, a = len(run.steps), run.covered_at, run.answered_at
        rows.append(
            [
                (n - s, n),
                (n - max(s, c), n - c) if c else (0, 0),
                (s < c, 1) if c else (0, 0),
                (s < a, 1) if a else (0, 0),
            ]
        )
    return np.array(rows, dtype=float).reshape(-1, len(NAMES), 2)


def _resample(runs: Sequence[Run], kept: Sequence[int]) -> np.ndarray:
    """Return the measures of each resample, NaN where undefined. The seed makes calls pair up."""
    scenarios, index = np.unique([run.scenario for run in runs], return_inverse=True)
    count = len(scenarios)
    totals = np.zeros((count, len(NAMES), 2))
    np.add.at(totals, index, _fractions(runs, kept))
    random = np.random.default_rng(0)
    draws = (
        np.bincount(random.integers(count, size=count), minlength=count) for _ in range(RESAMPLES)
    )
    sums = np.array([np.tensordot(times, totals, axes=1) for times in draws])
    with np.errstate(invalid="ignore"):
        return sums[..., 0] / sums[..., 1]


def _middle_95(resampled: np.ndarray) -> dict[str, Interval]:
    found = {}
    for name, values in zip(NAMES, resampled.T, strict=True):
        if not np.isnan(values).all():
            low, high = np.nanquantile(values, [0.025, 0.975])
            found[name] = (float(low), float(high))
    return found
