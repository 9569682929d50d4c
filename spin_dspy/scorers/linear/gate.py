"""The linear gate: how likely each prefix is to cover the query, and when it cannot tell."""

import logging
import zlib
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from spin_dspy.errors import ModelError
from spin_dspy.lm.embeddings import DIMENSIONS, embed
from spin_dspy.plan.steps import Step
from spin_dspy.scorers.critics import NO_VERDICT
from spin_dspy.scorers.linear.features import WIDTH, Features, describe
from spin_dspy.selection import Outputs, Scores

DECIMALS = 5  # keeps the file small; rounding at creation makes a saved gate equal the fitted one

Vector = Annotated[list[float], AfterValidator(lambda values: np.round(values, DECIMALS).tolist())]


class FittedParams(BaseModel):
    """A part of a fitted model. It holds finite numbers, and never text from the logs."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid")


def probability(log_odds: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -log_odds))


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


MAX_STEPS = 50  # a longer plan is not scored, which also bounds the time taken

logger = logging.getLogger(__name__)

Weights = Annotated[Vector, Field(min_length=WIDTH, max_length=WIDTH)]


class Head(FittedParams):
    """A linear score for a cut, from the last step kept and the first step skipped."""

    kept: Weights
    skipped: Weights
    cut: float  # the bias of a real cut
    whole: float  # the bias of keeping every step, where nothing is skipped

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Score the cut after each step."""
        following = np.append(rows[1:] @ np.array(self.skipped) + self.cut, self.whole)
        return rows @ np.array(self.kept) + following


class TwoHeads(FittedParams):
    """Two views of a plan, whose errors differ enough that their mean beats both."""

    each_prefix: Head  # the log-odds that a prefix covers the query, judged on its own
    best_stop: Head  # a softmax over the plan: which step is the last one needed

    def __call__(self, features: Features) -> list[float]:
        stops = self.best_stop(features.rows)
        by_now = np.logaddexp.accumulate(stops)[:-1]
        later = np.logaddexp.accumulate(stops[::-1])[::-1][1:]
        covers = probability((self.each_prefix(features.rows)[:-1] + by_now - later) / 2)
        covers[: features.must_keep - 1] = 0
        return np.maximum.accumulate(covers).tolist()


class Gate(FittedParams):
    """A small learned scorer of prefixes, which knows what kind of plan it was fitted to."""

    version: Literal[1] = 1
    scorer: TwoHeads
    familiarity: Familiarity

    def __call__(self, query: str, steps: Sequence[Step], outputs: Outputs | None = None) -> Scores:
        """A step is needed unless the prefix before it covers the query."""
        try:
            if len(steps) > 1 and (reason := self.unfamiliar(query, steps)):
                return Scores.abstain(steps, "unfamiliar", f"unfamiliar, so not cut: {reason}")
            return Scores([1.0, *(1 - covers for covers in self.scores(query, steps))], "gate")
        except ModelError as error:
            logger.warning("The gate cannot run, so the plan goes on: %s", error)
            return Scores.abstain(steps, "failure", f"{NO_VERDICT}{error}")

    def scores(self, query: str, steps: Sequence[Step]) -> list[float]:
        """Return the probability that prefix k covers the query, for k = 1..n-1.

        The scores never fall as k grows. Trust them only where `unfamiliar` gives `None`.
        """
        if not 1 < len(steps) <= MAX_STEPS:
            return [0.0] * (len(steps) - 1)
        return self.scorer(describe(query, steps))

    def unfamiliar(self, query: str, steps: Sequence[Step]) -> str | None:
        """Say why the scores of this plan are not to be trusted, if they are not."""
        if not 0 < len(steps) <= MAX_STEPS:
            return f"the plan has {len(steps):,} steps, and the gate judges 1 to {MAX_STEPS}"
        return self.familiarity.objection(query, steps)
