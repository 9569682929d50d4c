"""The critic: can the query be answered from this prefix?"""

import math
from collections.abc import Sequence

import dspy
import numpy as np

from spin_dspy.data.prefixes import NO_STEPS
from spin_dspy.errors import ModelError
from spin_dspy.lm.confidence import LOGPROB_OPTIONS, probability_true, stated_probability
from spin_dspy.lm.embeddings import embed
from spin_dspy.modules.prompted import Demo, Prompted
from spin_dspy.signatures.stopping import Critique, PaperCritique

POSITION_WEIGHT = 0.8


class NoLogprobs(ModelError):
    """The model gave no log-probabilities for its answer."""


def _step_beside_cut(lines: str, index: int) -> tuple[int, str]:
    number, _, task = lines.split("\n")[index].partition(". ")
    return (int(number), task) if number.isdigit() else (0, NO_STEPS)


class Critic(Prompted):
    """Gives `can_answer_now` and its `probability`.

    The paper's critic does not see the steps to come, and its stop rule also reads `status`.
    Without `logprobs`, the probability comes from the confidence that the model states. While it is
    being scored, a model that can do so stops writing once it has given its answer.
    """

    NEIGHBOURS = 4

    def __init__(self, paper: bool = False, logprobs: bool = False) -> None:
        super().__init__(PaperCritique if paper else Critique)
        self.paper = paper
        self.logprobs = logprobs

    @classmethod
    def locate(cls, demos: Sequence[Demo]) -> np.ndarray:
        """By the query, the steps on both sides of the cut, and the cut's position."""
        last = [_step_beside_cut(demo["steps_so_far"], -1) for demo in demos]
        following = [_step_beside_cut(demo["steps_to_come"], 0)[1] for demo in demos]
        parts = [
            embed([demo["query"] for demo in demos]),
            embed([task for _, task in last]),
            embed(following),
            np.array([[POSITION_WEIGHT * math.log(max(number, 1))] for number, _ in last]),
        ]
        return np.hstack(parts)

    def forward(
        self,
        query: str,
        steps_so_far: str,
        steps_to_come: str,
        outcome: str = "",
        scenario: str | None = None,
    ) -> dspy.Prediction:
        inputs = {"query": query, "steps_so_far": steps_so_far, "outcome": outcome}
        if not self.paper:
            inputs["steps_to_come"] = steps_to_come
        needed = ["status", "can_answer_now"] if self.paper else ["can_answer_now"]
        needed += ["confidence"] * (not self.logprobs)
        needed += ["status", "rationale"] * (not dspy.settings.get("spin_brief"))
        config = {
            "needed_fields": [name for name in self.predictor.signature.fields if name in needed],
            **(LOGPROB_OPTIONS if self.logprobs else {}),
        }
        reply = self.predict(demos=self.demos_for(inputs, scenario), config=config, **inputs)
        probability = (
            probability_true(reply, "can_answer_now")
            if self.logprobs
            else stated_probability(reply.can_answer_now, reply.confidence)
        )
        if probability is None:
            raise NoLogprobs(
                "the critic was compiled on log-probabilities, and the model gave none"
            )
        return dspy.Prediction(
            can_answer_now=reply.can_answer_now,
            accepts=reply.can_answer_now
            and not (self.paper and reply.status == "not accomplished"),
            probability=probability,
            status=reply.status,
            rationale=reply.rationale,
        )
