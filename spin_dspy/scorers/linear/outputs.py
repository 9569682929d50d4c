"""How a version 1 program stops on what the steps really returned."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from spin_dspy.data.runs import StepRecord
from spin_dspy.lm.embeddings import DIMENSIONS, embed
from spin_dspy.modules.misses import failed, finished_prefix, output_start
from spin_dspy.plan.steps import Step
from spin_dspy.scorers.linear.gate import FittedParams, Vector, probability
from spin_dspy.scorers.output_judge import in_doubt
from spin_dspy.scorers.outputs import could_help, explain, missing_results, outlook
from spin_dspy.selection import Outputs, Scorer, Scores, Verdict

WIDTH = 7 + DIMENSIONS  # seven measurements, then the embedding of the output
SURE = 1e-3  # coverage is clipped this far from 0 and 1
UNLIKELY = 0.25  # below this probability, the answer that the plan promised has not arrived


def describe_outputs(
    query: str, records: Sequence[StepRecord], scores: Sequence[float]
) -> np.ndarray:
    """Return a row for each record of a finished prefix. `scores` are the gate's, for the plan."""
    starts = [output_start(record) for record in records]
    vectors = embed([query, *starts])
    covered = np.clip([0, *scores, 1][: len(records) + 1], SURE, 1 - SURE)
    log_odds = np.log(covered / (1 - covered)) / 3
    misses = np.array([in_doubt(record) for record in records], dtype=float)
    columns = [
        log_odds[1:],
        log_odds[:-1],
        np.diff(covered),  # how likely this is the step that completes the query
        np.cumsum(misses) > misses,  # an earlier step missed
        vectors[1:] @ vectors[0],
        (vectors[1:] * embed([record.task for record in records])).sum(axis=1),
        np.log1p([len(start) for start in starts]) / 3,
    ]
    return np.column_stack([*columns, vectors[1:]])


class AnswerScorer(FittedParams):
    """A logistic regression for whether a step's output completes the answer."""

    weights: Annotated[Vector, Field(min_length=WIDTH, max_length=WIDTH)]
    bias: float

    def __call__(
        self, query: str, records: Sequence[StepRecord], scores: Sequence[float]
    ) -> list[float]:
        """Score each record of a finished prefix. One that gave no result scores 0."""
        rows = describe_outputs(query, records, scores)
        found = probability(rows @ np.array(self.weights) + self.bias)
        return np.where([in_doubt(record) for record in records], 0.0, found).tolist()


class OutputGate(FittedParams):
    """Builds on the scores of the linear gate that was fitted to the same runs."""

    version: Literal[1] = 1
    scorer: AnswerScorer
    threshold: float  # on the scorer: the answer has arrived
    covered_threshold: float  # on the gate: the later steps add nothing that the query asks for


@dataclass(frozen=True)
class OutputScorer:
    """Stops if the answer has arrived, or if the query is covered and no later step can help."""

    gate: Scorer
    params: OutputGate

    def __call__(self, query: str, steps: Sequence[Step], outputs: Outputs | None = None) -> Scores:
        plan = self.gate(query, steps)
        if plan.abstained or not (done := finished_prefix(steps, outputs or ())):
            reason = plan.rationale or "the first step has not finished"
            return replace(plan, verdicts=[Verdict(len(outputs or ()), False, "gate", reason, 0.0)])
        covers = [1 - score for score in plan.needed[1:]]
        answered = max(self.params.scorer(query, done, covers))
        left, reason = self._still_needed(steps, outputs or (), covers, answered)
        # The caller may try a failed step again, so a failure is never a stop.
        if unmet := failed(done[-1]) or (len(done) == len(steps) and in_doubt(done[-1])):
            reason = explain(done[-1], left)
        verdict = Verdict(len(done), not (left or unmet), "gate", reason, answered)
        needed = [1.0] * len(done) + [float(step.number in left) for step in steps[len(done) :]]
        return Scores(needed, "gate", reason, [verdict])

    def _still_needed(
        self, steps: Sequence[Step], outputs: Outputs, covers: Sequence[float], answered: float
    ) -> tuple[set[int], str]:
        done = finished_prefix(steps, outputs)
        reached = [score >= self.params.covered_threshold for score in covers[: len(done)]]
        covered_at = reached.index(True) + 1 if any(reached) else None
        missing = missing_results(outputs)
        lacking = [record for record in missing if record in done[:covered_at]]
        if answered >= self.params.threshold and not lacking:
            return set(), "the outputs so far answer the query"
        if len(done) == len(steps):
            return set(), "every step has run"
        if covered_at is None:
            return {step.number for step in steps[len(done) :]}, "the query may need a later step"
        if answered < UNLIKELY:  # so no step since the query was covered has brought the answer
            missing = [*missing, *(r for r in outputs if r.number >= done[covered_at - 1].number)]
        elif not lacking:
            return set(), "the steps that the query asks for have run"
        left = could_help(steps, outputs, missing)
        if lacking:
            return left, explain(lacking[-1], left)
        return left, f"an answer is unlikely so far, and {outlook(left)}"
