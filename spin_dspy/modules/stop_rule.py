"""How the gate's and the critic's scores become one decision."""

import math
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict


def logit(probability: float) -> float:
    probability = min(max(probability, 1e-9), 1 - 1e-9)
    return math.log(probability / (1 - probability))


def sigmoid(odds: float) -> float:
    return 0.5 + 0.5 * math.tanh(odds / 2)


class StopRule(BaseModel):
    """Stop at the first prefix whose score reaches `threshold`.

    A gate score outside [`low`, `high`) stands as it is. Inside, the critic places the prefix
    within the band, so it can never overturn a clear case. With no gate, the band is everything.
    """

    model_config = ConfigDict(frozen=True)

    threshold: float
    risk: float | None = None  # what the threshold was calibrated for
    low: float = 0.0
    high: float = 0.0
    # A model's raw probability is biased; these rescale its log-odds.
    slope: float = 1.0
    shift: float = 0.0

    @property
    def uses_critic(self) -> bool:
        """With the threshold outside the band, no answer of the critic's could change a cut."""
        return self.low < self.threshold <= self.high

    def in_band(self, gate_score: float) -> bool:
        return self.low <= gate_score < self.high

    def place(self, critic_probability: float) -> float:
        share = sigmoid(self.slope * logit(critic_probability) + self.shift)
        return self.low + (self.high - self.low) * share


@dataclass(frozen=True)
class Verdict:
    """Whether to stop after the first `kept` steps, and why.

    `by` is who decided. It is `unfamiliar` where the gate would not judge the plan, and `failure`
    where a model did not answer; both mean "go on".
    """

    kept: int
    stop: bool
    by: Literal["gate", "critic", "unfamiliar", "failure"]
    rationale: str
    probability: float | None = None
    can_answer_now: bool | None = None  # the critic's own word
    status: str | None = None
    outcome: str | None = None  # simulated or real
