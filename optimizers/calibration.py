"""Choose the stopping threshold by conformal risk control.

A scenario's loss is the share of its runs that are stopped prematurely. With m scenarios, the
threshold is the lowest one for which (Σ loss + 1) / (m + 1) is within the risk. The 1 stands for
the next scenario, which might be lost whole.
"""

import math
from collections import Counter
from collections.abc import Sequence

from spin_dspy.data.runs import Run
from spin_dspy.errors import InputError

NEVER_STOP = 2.0  # above any probability
_ROUNDING = 1e-9


def scenarios_needed(risk: float) -> int:
    """Return the fewest calibration scenarios with which any stop is allowed at this risk.

    >>> scenarios_needed(0.02)
    49
    """
    if not _ROUNDING < risk < 1:
        raise InputError(f"the risk must be above 0 and below 1, such as 0.02, not {risk}")
    return max(1, math.ceil(1 / risk - 1 - _ROUNDING))


def calibration_scenarios(runs: Sequence[Run]) -> int:
    """Count the scenarios that have an uncut plan which covers its query."""
    return len({run.scenario for run in runs if _calibrates(run)})


def require_support(runs: Sequence[Run], risk: float) -> None:
    """Raise `InputError` unless there are enough scenarios to calibrate at this risk."""
    needed, found = scenarios_needed(risk), calibration_scenarios(runs)
    if found >= needed:
        return
    advice = f"Label {needed - found} more"
    if found:
        supported = math.ceil(1000 / (found + 1)) / 1000
        advice += f", or ask for a risk of {supported:g} or more, which these support"
    raise InputError(
        f"a risk of {risk:g} needs {needed} calibration scenarios, and these logs have {found}. "
        f"A scenario counts if it has a plan that nothing had cut and that has a covered_at. "
        f"{advice}."
    )


def calibrate(runs: Sequence[Run], scores: Sequence[Sequence[float]], risk: float) -> float:
    """Return the lowest threshold that keeps the expected loss within the risk.

    `scores` holds each run's prefix scores from a scorer that was not fitted to its scenario. Only
    those before `covered_at` are read. A result above 1 means never stop. The result is always
    above 0, so a score of 0 is a way to forbid a stop.
    """
    dangers = [
        (run.scenario, max(row[: (run.covered_at or 1) - 1], default=0.0))
        for run, row in zip(runs, scores, strict=True)
        if _calibrates(run)
    ]
    return lowest_safe_threshold(dangers, risk)


def lowest_safe_threshold(dangers: Sequence[tuple[str, float]], risk: float) -> float:
    """Calibrate on each run's scenario and the highest score at which a stop would be wrong."""
    sizes = Counter(scenario for scenario, _ in dangers)
    if len(sizes) < scenarios_needed(risk):
        return NEVER_STOP
    allowance = risk * (len(sizes) + 1) - 1 + _ROUNDING
    for scenario, score in sorted(dangers, key=lambda danger: -danger[1]):
        allowance -= 1 / sizes[scenario]
        if allowance < 0:
            return _just_above(score)
    return _just_above(0.0)


def _just_above(score: float) -> float:
    return float(score) + _ROUNDING


def _calibrates(run: Run) -> bool:
    return run.covered_at is not None and not run.already_cut
