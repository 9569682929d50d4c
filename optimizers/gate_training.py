"""Fit the gate, and score runs with gates that did not see them."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from spin_dspy.data.runs import Run, StepRecord
from spin_dspy.data.splits import fold_of
from spin_dspy.errors import InputError
from spin_dspy.modules.misses import looks_like_a_miss
from spin_dspy.optimizers.budget import shuffled_by_scenario
from spin_dspy.optimizers.calibration import calibrate, highest_safe_threshold, scenarios_needed
from spin_dspy.optimizers.gate_fitting import examples_from, fit_familiarity, fit_scorer, sample
from spin_dspy.plan.steps import Step
from spin_dspy.program import Spin
from spin_dspy.scorers.linear.features import describe, embed_ahead
from spin_dspy.scorers.linear.gate import MAX_STEPS, Gate, subject
from spin_dspy.scorers.linear.outputs import AnswerScorer, OutputGate, describe_outputs
from spin_dspy.selection import Outputs, Scorer, Scores, lift

FOLDS = 5
MOST_RUNS = 500  # outputs are long, and embedding them is the slow part of a compile
INVERSE_PENALTY = 3.0


def fit_answer_scorer(
    runs: Sequence[Run], scores: Sequence[Sequence[float]], risk: float
) -> tuple[AnswerScorer, float] | None:
    """Return the scorer and its threshold, or `None` where the labels are too few.

    `scores` are the gate's for each run, out of fold, as they will be for a new query.
    """
    rows_by_run = dict(zip(map(id, runs), scores, strict=True))
    judged = (run for run in runs if run.answer_judged and len(run.steps) <= MAX_STEPS)
    executed = [(run, rows_by_run[id(run)]) for run in shuffled_by_scenario(judged)[:MOST_RUNS]]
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


class Scored(NamedTuple):
    """A run as scored by a gate that did not see its scenario."""

    run: Run
    scores: list[float]
    unfamiliar: bool

    @property
    def trusted_scores(self) -> list[float]:
        """The scores to cut and calibrate on: zeros, which never stop, for an unfamiliar plan."""
        return [0.0] * len(self.scores) if self.unfamiliar else self.scores


class GateTrainer:
    """Describes the runs once, then fits any number of gates, each without some scenarios."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = sample(runs)
        _require_both_classes(self.runs)
        self._examples = examples_from(self.runs)
        embed_ahead((example.query, example.steps) for example in self._examples)
        self._features = [describe(e.query, e.steps).rows for e in self._examples]
        self._subjects = np.array([subject(run.query, run.steps[:MAX_STEPS]) for run in self.runs])

    def fit(self, held_out: Collection[str] = ()) -> Gate:
        """Fit a gate to which nothing from the held-out scenarios contributes."""
        examples = [i for i, e in enumerate(self._examples) if e.scenarios.isdisjoint(held_out)]
        runs = [i for i, run in enumerate(self.runs) if run.scenario not in held_out]
        if not examples:
            raise InputError("the gate needs labelled plans of two or more steps in more scenarios")
        return Gate(
            scorer=fit_scorer(
                [self._examples[i] for i in examples], [self._features[i] for i in examples]
            ),
            familiarity=fit_familiarity([self.runs[i] for i in runs], self._subjects[runs]),
        )

    def out_of_fold(self, held_out: Collection[str] = ()) -> list[Scored]:
        """Score the runs that are not held out, each with a gate fitted to the other folds."""
        runs = [run for run in self.runs if run.scenario not in held_out]
        folds = {run.scenario: fold_of(run.scenario, FOLDS) for run in runs}
        gates = {
            fold: self.fit({*held_out, *(name for name in folds if folds[name] == fold)})
            for fold in set(folds.values())
        }
        return [score(gates[folds[run.scenario]], run) for run in runs]


def fit_gate(spin: Spin, known: list[Run], risk: float) -> tuple[Scorer, list[Run]]:
    """Give `spin` its gates. Return a stand-in that scores the returned runs out of fold."""
    # The matrices are small, and BLAS threads that wait on a busy core slow this many times over.
    with threadpool_limits(1):
        trainer = GateTrainer(known)
        scored = trainer.out_of_fold()
        spin.gate, spin.output_gate = trainer.fit(), output_gate_from(scored, cut_risk=risk)
    by_plan = {id(each.run.steps): each.trusted_scores for each in scored}

    def held_out(query: str, steps: Sequence[Step], outputs: Outputs | None = None) -> Scores:
        return Scores([1.0, *(1 - covers for covers in by_plan[id(steps)])], "gate")

    return held_out, trainer.runs


def score(gate: Gate, run: Run) -> Scored:
    unfamiliar = gate.unfamiliar(run.query, run.steps) is not None
    return Scored(run, gate.scores(run.query, run.steps), unfamiliar)


def output_gate_from(
    scored: Sequence[Scored], risk: float = 0.05, cut_risk: float = 0.02
) -> OutputGate | None:
    """Fit the decision on real outputs, or return `None` where the labels are too few.

    `risk` bounds the answers lost by stopping because the answer seems to have arrived.
    `cut_risk` bounds the premature stops made because the query seems covered.
    """
    runs = [each.run for each in scored]
    fitted = fit_answer_scorer(runs, [each.scores for each in scored], risk)
    if fitted is None:
        return None
    needed = [lift(s.run.steps, [1, *(1 - c for c in s.trusted_scores)]) for s in scored]
    covered = 1 - calibrate(runs, needed, cut_risk) + 1e-9
    return OutputGate(scorer=fitted[0], threshold=fitted[1], covered_threshold=covered)


def _require_both_classes(runs: Sequence[Run]) -> None:
    if not any(run.covered_at and run.covered_at < len(run.steps) for run in runs):
        raise InputError(
            "the gate cannot learn where to stop: no labelled plan has a step after its covered_at"
        )
    if all(run.covered_at == 1 or len(run.steps) == 1 for run in runs):
        raise InputError(
            "the gate cannot learn when to go on: no labelled plan needs more than its first step"
        )
