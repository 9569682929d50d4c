"""The gate: how likely it is that each prefix of a plan covers the query."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from spin_dspy.modules.gate.features import prefix_features
from spin_dspy.plan.steps import Step


class Gate(BaseModel):
    """A small scorer made of numbers only: no text of the logs is in it."""

    weights: list[float]
    bias: float

    def scores(self, query: str, steps: Sequence[Step]) -> list[float]:
        """Return the probability that prefix k covers the query, for k = 1..n-1."""
        if len(steps) < 2:
            return []
        odds = prefix_features(query, steps) @ np.array(self.weights) + self.bias
        return (1 / (1 + np.exp(-odds))).tolist()

    def unfamiliar(self, query: str, steps: Sequence[Step]) -> str | None:
        """Say why the scores of this plan are not to be trusted, if they are not."""
        return None
