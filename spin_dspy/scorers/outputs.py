"""Deciding on what the finished steps really returned."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from spin_dspy.modules.misses import looks_like_a_miss
from spin_dspy.plan.steps import Step
from spin_dspy.selection import Outputs, Scorer, Scores, Verdict


@dataclass(frozen=True)
class CheckedOutputs:
    """A scorer that keeps every step once one has given no result."""

    scorer: Scorer

    def __call__(self, query: str, steps: Sequence[Step], outputs: Outputs | None = None) -> Scores:
        if not outputs:
            return self.scorer(query, steps)
        if misses := [record.number for record in outputs if looks_like_a_miss(record)]:
            verdict = Verdict(len(outputs), False, "gate", f"step {misses[-1]} gave no result")
            return replace(Scores.abstain(steps, "gate", verdict.rationale), verdicts=[verdict])
        return self.scorer(query, steps, outputs)
