"""Adapting the general gate to a user's logs, with no PyTorch: a small layer over its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from spin_dspy.data.runs import Run
from spin_dspy.data.splits import fold_of
from spin_dspy.optimizers.calibration import calibrate, calibrating, certifiable_risk
from spin_dspy.optimizers.measures import cut_score
from spin_dspy.plan.steps import Step
from spin_dspy.scorers.encoder import Reading
from spin_dspy.scorers.general import Adaptation, GeneralGate, features
from spin_dspy.selection import Outputs, Scores, lift, select

FOLDS = 5
# The penalty holds the vector's weights near 0. Scaled up, the log-odds all but escape it, so
# with little to learn from, the layer stays close to the gate as shipped.
LOG_ODDS_SCALE = 10.0

Readings = Sequence[tuple[Run, Reading | str]]


@dataclass(frozen=True)
class HeldOutGate:
    """Stands in for the gate on the runs it was fitted to, with scores from the other folds."""

    by_plan: dict[int, Scores]

    def __call__(self, query: str, steps: Sequence[Step], outputs: Outputs | None = None) -> Scores:
        return self.by_plan[id(steps)]


def adapt(gate: GeneralGate, runs: Sequence[Run], risk: float) -> tuple[GeneralGate, HeldOutGate]:
    """Add the layer if the logs can calibrate it, and it then cuts better than the gate as is."""
    readings = [(run, gate.encoder.read(run.query, run.steps)) for run in runs]
    plain = HeldOutGate({id(run.steps): gate.scores(run.steps, read) for run, read in readings})
    if certifiable_risk(runs, risk) != risk:
        return gate, plain
    # The matrices are small, and BLAS threads that wait on a busy core slow this many times over.
    with threadpool_limits(1):
        folds = [
            _fitted(gate, [pair for pair in readings if fold_of(pair[0].scenario, FOLDS) != fold])
            for fold in range(FOLDS)
        ]
        adapted = HeldOutGate(
            {
                id(run.steps): folds[fold_of(run.scenario, FOLDS)].scores(run.steps, read)
                for run, read in readings
            }
        )
        if _score_at_risk(adapted, runs, risk) <= _score_at_risk(plain, runs, risk):
            return gate, plain
        return _fitted(gate, readings), adapted


def _fitted(gate: GeneralGate, readings: Readings) -> GeneralGate:
    rows, needed = [], []
    for run, reading in readings:
        if run.needed and isinstance(reading, Reading):
            scored = [step.number not in run.unscored for step in run.steps]
            rows.append(features(reading)[scored])
            needed += [s.number in run.needed for s in run.steps if s.number not in run.unscored]
    if len(set(needed)) < 2:
        return gate
    x = np.vstack(rows)
    scale = np.where(np.arange(x.shape[1]) < 2, LOG_ODDS_SCALE, 1.0)
    model = LogisticRegression(solver="newton-cholesky").fit(x * scale, needed)
    layer = Adaptation(weights=(model.coef_[0] * scale).round(5).tolist(), bias=model.intercept_[0])
    return gate.model_copy(update={"adaptation": layer})


def _score_at_risk(gate: HeldOutGate, runs: Sequence[Run], risk: float) -> float:
    runs = calibrating(runs)
    scored = [(run.steps, gate(run.query, run.steps)) for run in runs]
    threshold = calibrate(runs, [lift(steps, scores.needed) for steps, scores in scored], risk)
    return cut_score(runs, [select(*plan, threshold).kept for plan in scored])
