"""Choosing the band of gate scores in which the critic is asked."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import LogisticRegression

from spin_dspy.data.runs import Run
from spin_dspy.modules.stop_rule import StopRule, logit, sigmoid
from spin_dspy.optimizers.calibration import NEVER_STOP
from spin_dspy.optimizers.measures import kept_steps
from spin_dspy.optimizers.metrics import PREMATURE_PENALTY, cut_score

# How far the band may reach below and above the gate's own threshold, in log-odds.
REACH_BELOW = (0.5, 1.0, 2.0, 3.0, 5.0)
REACH_ABOVE = (0.01, 1.0)
STANDARD_ERRORS = 1.645  # a band must beat the gate alone by more than luck would
MOST_ASKED = 0.25  # of the prefixes that the paper's loop would ask about
THRESHOLDS_TRIED = 100

Scores = Sequence[Sequence[float]]


def no_gate(runs: Sequence[Run]) -> list[list[float]]:
    """Stand-in gate scores, inside the band that is everything."""
    return [[0.5] * (len(run.steps) - 1) for run in runs]


def critic_alone(runs: Sequence[Run], critic: Scores) -> StopRule:
    """The rule for a critic with no gate: rescaled, at its best threshold on these runs."""
    odds = np.array([logit(score) for row in critic for score in row])
    covers = [
        run.covered_at is not None and kept >= run.covered_at
        for run in runs
        for kept in range(1, len(run.steps))
    ]
    slope, shift = 1.0, 0.0
    if len(set(covers)) == 2 and odds.std():
        fitted = LogisticRegression().fit((odds[:, None] - odds.mean()) / odds.std(), covers)
        # A critic that is wrong more often than right is not trusted upside down.
        slope = max(float(fitted.coef_[0, 0]), 0.01) / odds.std()
        shift = float(fitted.intercept_[0]) - slope * odds.mean()
    rule = StopRule(threshold=NEVER_STOP, low=0.0, high=1.0, slope=slope, shift=shift)
    return _at_best_threshold(rule, runs, no_gate(runs), critic)


def combined(rule: StopRule, gate: Scores, critic: Scores) -> list[list[float]]:
    return [
        [rule.place(c) if rule.in_band(g) else g for g, c in zip(*rows, strict=True)]
        for rows in zip(gate, critic, strict=True)
    ]


def cuts(rule: StopRule, gate: Scores, critic: Scores) -> list[int]:
    return [kept_steps(row, rule.threshold) for row in combined(rule, gate, critic)]


def in_band(rule: StopRule, gate: Scores, kept: Sequence[int]) -> list[list[int]]:
    """For each run, the prefixes that the critic decides on the way to the cut."""
    return [
        [k for k, score in enumerate(row[:cut], 1) if rule.in_band(score)]
        for row, cut in zip(gate, kept, strict=True)
    ]


def choose_band(
    gate_rule: StopRule, alone: StopRule, runs: Sequence[Run], gate: Scores, critic: Scores
) -> StopRule:
    """Return the gate's own rule unless some band does clearly better on these runs."""
    without = cuts(_at_best_threshold(gate_rule, runs, gate, critic), gate, critic)
    centre = logit(gate_rule.threshold)
    best, best_gain = gate_rule, 0.0
    for below in REACH_BELOW:
        for above in REACH_ABOVE:
            band = {"low": sigmoid(centre - below), "high": sigmoid(centre + above)}
            rule = _at_best_threshold(alone.model_copy(update=band), runs, gate, critic)
            kept = cuts(rule, gate, critic)
            calls = sum(map(len, in_band(rule, gate, kept)))
            gain = _assured_gain(runs, kept, without)
            if rule.uses_critic and calls <= MOST_ASKED * sum(kept) and gain > best_gain + 1e-9:
                best, best_gain = rule, gain
    return best


def _at_best_threshold(
    rule: StopRule, runs: Sequence[Run], gate: Scores, critic: Scores
) -> StopRule:
    scores = combined(rule, gate, critic)
    values = np.unique([score for row in scores for score in row if score > 0])
    # From the highest down, so that a tie goes to the more careful threshold.
    tried = [NEVER_STOP, *values[::-1][:: len(values) // THRESHOLDS_TRIED + 1]]
    best = max(tried, key=lambda at: cut_score(runs, [kept_steps(row, at) for row in scores]))
    return rule.model_copy(update={"threshold": float(best)})


def _assured_gain(runs: Sequence[Run], new: Sequence[int], old: Sequence[int]) -> float:
    """The gain in `cut_score`, less a margin for its spread over scenarios."""
    covered = [
        (run, run.covered_at, s_new, s_old)
        for run, s_new, s_old in zip(runs, new, old, strict=True)
        if run.covered_at
    ]
    waste = sum(len(run.steps) - c for run, c, _, _ in covered) or 1
    gains: dict[str, float] = defaultdict(float)
    for run, c, s_new, s_old in covered:
        gains[run.scenario] += (max(s_old, c) - max(s_new, c)) / waste
        gains[run.scenario] -= PREMATURE_PENALTY * ((s_new < c) - (s_old < c)) / len(covered)
    values = np.array([*gains.values()] or [0.0])
    return float(values.sum() - STANDARD_ERRORS * values.std() * len(values) ** 0.5)
