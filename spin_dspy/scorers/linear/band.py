"""How a version 1 program's gate and critic share one threshold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pydantic import BaseModel, ConfigDict
from scipy.special import expit, logit

from spin_dspy.plan.steps import Step
from spin_dspy.scorers.critics import Judgement, PrefixScorer, scan_prefixes
from spin_dspy.selection import Outputs, Scorer, Scores, Verdict


class Band(BaseModel):
    """Its numbers are probabilities that a prefix covers the query: 1 less a step's score.

    A gate score outside [`low`, `high`) stands as it is. Inside, the critic places the prefix
    within the band. With no gate, the band is everything.
    """

    model_config = ConfigDict(frozen=True)

    threshold: float
    risk: float | None = None
    low: float = 0.0
    high: float = 0.0
    # A model's raw probability is biased; these rescale its log-odds.
    slope: float = 1.0
    shift: float = 0.0

    def place(self, probability: float) -> float:
        odds = logit(min(max(probability, 1e-9), 1 - 1e-9))
        return self.low + (self.high - self.low) * float(expit(self.slope * odds + self.shift))


@dataclass(frozen=True)
class BandScorer:
    """Goes prefix by prefix, and asks the critic about those in the band."""

    band: Band
    gate: Scorer | None
    critic: PrefixScorer

    def __call__(self, query: str, steps: Sequence[Step], outputs: Outputs | None = None) -> Scores:
        gate = self.gate(query, steps) if self.gate else None
        if gate and (gate.abstained or len(outputs or ()) == len(steps)):
            return gate

        def judge(kept: int, outcome: str | None) -> Judgement:
            covers = 1 - gate.needed[kept] if gate else self.band.low
            verdict = Verdict(kept, False, "gate", f"the gate gives this prefix {covers:.3f}")
            if self.band.low <= covers < self.band.high:
                verdict, _ = self.critic.judge(query, steps, kept, outcome)
                if verdict.probability is None:
                    return verdict, 1.0
                covers = self.band.place(verdict.probability)
            stop = covers >= self.band.threshold
            return replace(verdict, stop=stop, probability=covers), 1 - covers

        return scan_prefixes(steps, outputs, judge)
