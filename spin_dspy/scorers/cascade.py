"""Who decides: the gate, the critic, or the gate first and the critic where it is unsure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from spin_dspy.plan.steps import Step
from spin_dspy.scorers.critics import OWN_WORD, TIE_BREAK
from spin_dspy.scorers.linear.band import Band
from spin_dspy.selection import Outputs, Scorer, Scores, lift

Decider = Literal["gate", "critic", "cascade"]


class Rule(BaseModel):
    """The default is the paper's: the critic's own word decides."""

    model_config = ConfigDict(frozen=True)

    decider: Decider = "critic"
    threshold: float = Field(default=OWN_WORD, ge=0, le=1)  # at 0, every step is kept
    risk: float | None = None  # what the threshold was calibrated for
    low: float = 0.0  # the cascade's band of gate scores
    high: float = 0.0
    gate_threshold: float = Field(default=0.0, ge=0, le=1)  # for when the critic is not asked
    prompt: str | None = None  # a digest of the critic's prompt when it was calibrated
    version1: Band | None = None  # how a version 1 program weighs its critic's answers

    def at(self, threshold: float, risk: float | None = None) -> "Rule":
        return self.model_copy(update={"threshold": threshold, "risk": risk})

    def cascade(self, low: float, high: float) -> "Rule":
        return self.model_copy(update={"decider": "cascade", "low": low, "high": high})

    def gate_alone(self) -> "Rule":
        return self if self.decider == "gate" else Rule(decider="gate").at(self.gate_threshold)


@dataclass(frozen=True)
class Cascade:
    """Asks the critic if the gate abstains, or scores some step from `low` up to `high`.

    A step that the critic calls needed is then kept, and any other has the gate's score. With
    `low` at 0, a step is skipped only if both would skip it.
    """

    gate: Scorer
    critic: Scorer
    low: float
    high: float

    def __call__(self, query: str, steps: Sequence[Step], outputs: Outputs | None = None) -> Scores:
        gate = self.gate(query, steps, outputs)
        by_gate = list(lift(steps, gate.needed).values())
        if not gate.abstained and not any(self.low <= score < self.high for score in by_gate):
            return gate
        critic = self.critic(query, steps, outputs)
        if gate.abstained:
            # At the foot of the band, so that the critic decides alone, in its own order.
            by_gate = [self.low + TIE_BREAK * score for score in critic.needed]
        needed = [
            1.0 if by_critic >= OWN_WORD else score
            for score, by_critic in zip(by_gate, critic.needed, strict=True)
        ]
        return Scores(needed, critic.by, critic.rationale)
