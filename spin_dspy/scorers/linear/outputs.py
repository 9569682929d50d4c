"""Stopping on what the steps really returned."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from spin_dspy.data.runs import StepRecord
from spin_dspy.lm.embeddings import DIMENSIONS, embed
from spin_dspy.modules.misses import failed, finished_prefix, looks_like_a_miss, output_start
from spin_dspy.plan.graph import descendants
from spin_dspy.plan.steps import Step
from spin_dspy.scorers.linear.gate import FittedParams, Vector, probability
from spin_dspy.selection import Outputs, Scorer, Scores, Verdict

WIDTH = 7 + DIMENSIONS  # seven measurements, then the embedding of the output
SURE = 1e-3  # coverage is clipped this far from 0 and 1
SAME_WORK = 0.5  # the cosine between two tasks above which one may stand in for the other
UNLIKELY = 0.25  # below this probability, the answer that the plan promised has not arrived


def describe_outputs(
    query: str, records: Sequence[StepRecord], scores: Sequence[float]
) -> np.ndarray:
    """Return a row for each record of a finished prefix. `scores` are the gate's, for the plan."""
    starts = [output_start(record) for record in records]
    vectors = embed([query, *starts])
    covered = np.clip([0, *scores, 1][: len(records) + 1], SURE, 1 - SURE)
    log_odds = np.log(covered / (1 - covered)) / 3
    misses = np.array([looks_like_a_miss(record) for record in records], dtype=float)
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
        """Score each record of a finished prefix. A miss scores 0."""
        rows = describe_outputs(query, records, scores)
        found = probability(rows @ np.array(self.weights) + self.bias)
        return np.where([looks_like_a_miss(record) for record in records], 0.0, found).tolist()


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
        go_on, reason = self._goes_on(steps, done, covers, answered)
        # The caller may try a failed step again, so a failure is never a stop.
        if unmet := failed(done[-1]) or (len(done) == len(steps) and looks_like_a_miss(done[-1])):
            reason = f"step {done[-1].number} gave no result"
        verdict = Verdict(len(done), not (go_on or unmet), "gate", reason, answered)
        needed = [1.0] * len(done) + [float(go_on)] * (len(steps) - len(done))
        return Scores(needed, "gate", reason, [verdict])

    def _goes_on(
        self, steps: Sequence[Step], done: Outputs, covers: Sequence[float], answered: float
    ) -> tuple[bool, str]:
        reached = [score >= self.params.covered_threshold for score in covers[: len(done)]]
        covered_at = reached.index(True) + 1 if any(reached) else None
        misses = [record.number for record in done[:covered_at] if looks_like_a_miss(record)]
        if answered >= self.params.threshold and not misses:
            return False, "the outputs so far answer the query"
        if len(done) == len(steps):
            return False, "every step has run"
        if covered_at is None:
            return True, "the query may need a later step"
        if helper := _second_chance(steps, done, covered_at, answered):
            return True, f"step {helper} may make up for a missing result"
        if misses:
            return False, f"step {misses[-1]} gave no result, and no later step can make up for it"
        return False, "the steps that the query asks for have run"


def _second_chance(
    steps: Sequence[Step], done: Sequence[StepRecord], wanted: int, answered: float
) -> int | None:
    """Return the number of an unfinished step that may make up for one of the first `wanted`.

    Each miss gets one more try, by the most similar later step that does not build on it. The
    last wanted step also counts as a miss where an answer is unlikely.
    """
    tasks = embed([step.task for step in steps])
    for position, record in enumerate(done[:wanted]):
        if looks_like_a_miss(record) or (position == wanted - 1 and answered < UNLIKELY):
            blocked = descendants(steps, [record.number])
            free = [step.number not in blocked for step in steps[wanted:]]
            likeness = np.round(tasks[wanted:] @ tasks[position] * free, 2)  # ties go to the first
            best = wanted + int(likeness.argmax())
            if likeness.max() >= SAME_WORK and best >= len(done):
                return steps[best].number
    return None
