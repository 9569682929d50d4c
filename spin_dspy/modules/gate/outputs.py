"""Stopping on what the steps really returned."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from spin_dspy.data.runs import StepRecord
from spin_dspy.lm.embeddings import embed
from spin_dspy.modules.gate.evidence import (
    WIDTH,
    describe_outputs,
    failed,
    finished_prefix,
    looks_like_a_miss,
)
from spin_dspy.modules.gate.gate import Gate
from spin_dspy.modules.gate.numbers import Numbers, Vector, probability
from spin_dspy.plan.graph import descendants
from spin_dspy.plan.steps import Step

SAME_WORK = 0.5  # the cosine between two tasks above which one may stand in for the other
UNLIKELY = 0.25  # below this probability, the answer that the plan promised has not arrived


class Judgement(NamedTuple):
    stop: bool  # also true where no answer came and none can: see `probability` and `reason`
    probability: float  # that the outputs so far hold the answer
    reason: str


class AnswerScorer(Numbers):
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


class OutputGate(Numbers):
    """Decides on real outputs. It builds on the scores of the `Gate` fitted to the same runs.

    `steps` is always the whole plan, and `records` are its finished steps, in any order.
    """

    version: Literal[1] = 1
    scorer: AnswerScorer
    threshold: float  # on the scorer: the answer has arrived
    covered_threshold: float  # on the gate: the later steps add nothing that the query asks for

    def judge(
        self, gate: Gate, query: str, steps: Sequence[Step], records: Sequence[StepRecord]
    ) -> Judgement:
        """Stop if the answer has arrived, or if the query is covered and no later step can help."""
        done = finished_prefix(steps, records)
        if not done:
            return Judgement(False, 0.0, "the first step has not finished")
        if objection := gate.unfamiliar(query, steps):
            return Judgement(False, 0.0, f"unfamiliar, so not stopped: {objection}")
        scores = gate.scores(query, steps)
        answered = max(self.scorer(query, done, scores))
        covered_at = self._covered_at(scores[: len(done)])
        misses = [record.number for record in done[:covered_at] if looks_like_a_miss(record)]
        finished = len(done) == len(steps)

        if failed(done[-1]) or (finished and looks_like_a_miss(done[-1])):
            return Judgement(False, answered, f"step {done[-1].number} gave no result")
        if answered >= self.threshold and not misses:
            return Judgement(True, answered, "the outputs so far answer the query")
        if finished:
            return Judgement(True, answered, "every step has run")
        if covered_at is None:
            return Judgement(False, answered, "the query may need a later step")
        if helper := _second_chance(steps, done, covered_at, answered):
            return Judgement(False, answered, f"step {helper} may make up for a missing result")
        if misses:
            reason = f"step {misses[-1]} gave no result, and no later step can make up for it"
            return Judgement(True, answered, reason)
        return Judgement(True, answered, "the steps that the query asks for have run")

    def worth_continuing(
        self, gate: Gate, query: str, steps: Sequence[Step], records: Sequence[StepRecord]
    ) -> bool:
        """Decide, once the kept steps are done, whether to run the next skipped one."""
        done = finished_prefix(steps, records)
        if len(done) == len(steps):
            return False
        if not done or gate.unfamiliar(query, steps):
            return True
        scores = gate.scores(query, steps)
        wanted = self._covered_at(scores[: len(done)]) or len(done)
        answered = max(self.scorer(query, done, scores))
        return _second_chance(steps, done, wanted, answered) is not None

    def _covered_at(self, scores: Sequence[float]) -> int | None:
        return next((k for k, s in enumerate(scores, 1) if s >= self.covered_threshold), None)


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
