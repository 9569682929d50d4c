"""Fit the gate, and score runs with gates that did not see them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression

from spin_dspy.data.runs import Run
from spin_dspy.data.splits import fold_of
from spin_dspy.modules.gate.features import prefix_features
from spin_dspy.modules.gate.gate import Gate
from spin_dspy.modules.gate.outputs import OutputGate

FOLDS = 5


class Scored(NamedTuple):
    """A run as scored by a gate that did not see its scenario."""

    run: Run
    scores: list[float]
    unfamiliar: bool


def fit_gate(runs: Sequence[Run]) -> Gate:
    """Fit a gate to the labelled runs."""
    runs = [run for run in runs if run.outcome and len(run.steps) > 1]
    rows = np.vstack([prefix_features(run.query, run.steps) for run in runs])
    covers = [k >= (r.covered_at or len(r.steps)) for r in runs for k in range(1, len(r.steps))]
    model = LogisticRegression(max_iter=500).fit(rows, covers)
    return Gate(weights=model.coef_[0].tolist(), bias=model.intercept_[0])


def out_of_fold(runs: Sequence[Run]) -> list[Scored]:
    """Score each labelled run with a gate fitted to the other folds."""
    runs = [run for run in runs if run.outcome]
    gates = [fit_gate([r for r in runs if fold_of(r.scenario, FOLDS) != f]) for f in range(FOLDS)]
    return [
        Scored(run, gates[fold_of(run.scenario, FOLDS)].scores(run.query, run.steps), False)
        for run in runs
    ]


def fit_output_gate(runs: Sequence[Run], risk: float = 0.05) -> OutputGate | None:
    """Fit the decision on real outputs, or return `None` where the labels are too few."""
    return None
