"""Whether a query and its plan are like those that the gate learned from."""

import zlib
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from spin_dspy.lm.embeddings import DIMENSIONS, embed
from spin_dspy.plan.steps import Step
from spin_dspy.scorers.linear.params import FittedParams, Vector

Direction = Annotated[Vector, Field(min_length=DIMENSIONS, max_length=DIMENSIONS)]


class Subspace(FittedParams):
    """The centre of some embeddings and the main directions in which they vary."""

    centre: Direction
    directions: list[Direction]

    def novelty(self, vectors: np.ndarray) -> np.ndarray:
        """Return each vector's squared distance from the subspace."""
        offsets = vectors - np.array(self.centre)
        explained = offsets @ np.reshape(self.directions, (-1, DIMENSIONS)).T
        return (offsets**2).sum(axis=-1) - (explained**2).sum(axis=-1)


class Familiarity(FittedParams):
    """The training data's subject matter, and how far a new scenario usually strays from it."""

    queries: Subspace
    plans: Subspace
    limit: float
    limit_with_new_agents: float  # lower, since new agents are a second sign of a new domain
    agents: list[int]  # checksums of their names

    def objection(self, query: str, steps: Sequence[Step]) -> str | None:
        """Say what is unfamiliar, if anything is."""
        query_vector, plan_vector = subject(query, steps)
        novelty = self.queries.novelty(query_vector) + self.plans.novelty(plan_vector)
        if novelty > self.limit:
            what, limit = "the query and its plan are", self.limit
        elif novelty > self.limit_with_new_agents and not self._knows_an_agent(steps):
            what, limit = "the query, its plan and its agents are", self.limit_with_new_agents
        else:
            return None
        return f"{what} unlike the training data (novelty {novelty:.2f}, limit {limit:.2f})"

    def _knows_an_agent(self, steps: Sequence[Step]) -> bool:
        return any(checksum(step.agent) in self.agents for step in steps)


def subject(query: str, steps: Sequence[Step]) -> np.ndarray:
    """Return two unit vectors: the query's, and the mean direction of the tasks."""
    plan = embed([step.task for step in steps]).sum(axis=0)
    return np.array([embed([query])[0], plan / np.linalg.norm(plan)])


def checksum(agent: str) -> int:
    return zlib.crc32(agent.strip().casefold().encode(errors="replace"))
