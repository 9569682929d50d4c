"""Fit the decision on real outputs, and calibrate it on the answers that it would lose."""

from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import LogisticRegression

from spin_dspy.data.runs import Run, StepRecord
from spin_dspy.data.splits import fold_of
from spin_dspy.modules.misses import looks_like_a_miss
from spin_dspy.optimizers.budget import shuffled_by_scenario
from spin_dspy.optimizers.calibration import highest_safe_threshold, scenarios_needed
from spin_dspy.scorers.linear.gate import MAX_STEPS
from spin_dspy.scorers.linear.outputs import AnswerScorer, describe_outputs

FOLDS = 5
MOST_RUNS = 500  # outputs are long, and embedding them is the slow part of a compile
INVERSE_PENALTY = 3.0


def fit_answer_scorer(
    runs: Sequence[Run], scores: Sequence[Sequence[float]], risk: float
) -> tuple[AnswerScorer, float] | None:
    """Return the scorer and its threshold, or `None` where the labels are too few.

    `scores` are the gate's for each run, out of fold, as they will be for a new query.
    """
    executed = [
        (run, row)
        for run, row in zip(runs, scores, strict=True)
        if run.answer_judged and len(run.steps) <= MAX_STEPS
    ]
    if len(executed) > MOST_RUNS:
        taken = {id(run) for run in shuffled_by_scenario(run for run, _ in executed)[:MOST_RUNS]}
        executed = [(run, row) for run, row in executed if id(run) in taken]
    calibrating = _calibrating(executed)
    if len({run.scenario for run, _ in calibrating}) < scenarios_needed(risk):
        return None
    rows, answers, folds = [], [], []
    for run, row in executed:
        records = _until_answered(run)
        described = describe_outputs(run.query, records, row)
        for kept, (record, features) in enumerate(zip(records, described, strict=True), 1):
            if not looks_like_a_miss(record):  # a miss scores 0 whatever the model says
                rows.append(features)
                answers.append(kept == run.answered_at)
                folds.append(fold_of(run.scenario, FOLDS))
    x, y = np.array(rows), np.array(answers)
    without = [np.array(folds) != fold for fold in range(FOLDS)]
    if any(len(set(y[used])) < 2 for used in without):
        return None
    scorers = [_fit(x[used], y[used]) for used in without]
    too_early = []
    for run, row in calibrating:
        too_soon = _until_answered(run)[:-1]
        scorer = scorers[fold_of(run.scenario, FOLDS)]
        too_early.append(
            (run.scenario, 1 - max(scorer(run.query, too_soon, row)) if too_soon else 1.0)
        )
    # Where few answers come late, any threshold is safe, but an answer must still be likely.
    return _fit(x, y), max(1 - highest_safe_threshold(too_early, risk) + 1e-9, 0.5)


def _calibrating(
    executed: Sequence[tuple[Run, Sequence[float]]],
) -> list[tuple[Run, Sequence[float]]]:
    """Answered runs. Cut ones hide late answers, so they count only for want of an uncut one."""
    answered = [(run, row) for run, row in executed if run.answered_at]
    uncut = {run.scenario for run, _ in answered if not run.already_cut}
    return [(run, row) for run, row in answered if not (run.already_cut and run.scenario in uncut)]


def _until_answered(run: Run) -> list[StepRecord]:
    return run.steps[: run.answered_at]


def _fit(rows: np.ndarray, answers: np.ndarray) -> AnswerScorer:
    model = LogisticRegression(C=INVERSE_PENALTY, max_iter=500).fit(rows, answers)
    return AnswerScorer(weights=model.coef_[0].tolist(), bias=model.intercept_[0])
