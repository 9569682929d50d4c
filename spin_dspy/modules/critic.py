"""The prefix critic: can the query be answered from the steps so far?"""

import math
from collections.abc import Sequence

import dspy
import numpy as np

from spin_dspy.clipping import clip
from spin_dspy.data.context import with_context
from spin_dspy.data.prefixes import NO_STEPS, prefix_fields
from spin_dspy.errors import ModelError
from spin_dspy.lm.confidence import LOGPROB_OPTIONS, NoLogprobs, probability_of, stated_probability
from spin_dspy.lm.embeddings import embed
from spin_dspy.modules.misses import finished_prefix
from spin_dspy.modules.prompted import Demo, Prompted
from spin_dspy.modules.simulator import Simulation
from spin_dspy.selection import CRITIC_THRESHOLD, Outputs, Question, Scores, Verdict
from spin_dspy.signatures.stopping import Critique, PaperCritique

POSITION_WEIGHT = 0.8
REAL_OUTPUT_CHARACTERS = 1500
NO_VERDICT = "no verdict, so the plan goes on: "
YES_AT_MOST = 0.9998 * CRITIC_THRESHOLD  # the score of the steps after the least sure yes


def _step_beside_cut(lines: str, index: int) -> tuple[int, str]:
    number, _, task = lines.split("\n")[index].partition(". ")
    return (int(number), task) if number.isdigit() else (0, NO_STEPS)


class Critic(Prompted):
    """Gives `can_answer_now` and its `probability`.

    The paper's critic does not see the steps to come, and its stop rule also reads `status`.
    Without `logprobs`, the probability comes from the confidence that the model states. With
    `brief`, as in a compile, a model that can do so stops writing once it has given its answer.
    """

    NEIGHBOURS = 4

    def __init__(self, paper: bool = False, logprobs: bool = False, brief: bool = False) -> None:
        super().__init__(PaperCritique if paper else Critique)
        self.paper = paper
        self.logprobs = logprobs
        self.brief = brief

    def score_steps(
        self, question: Question, simulate: Simulation, outputs: Outputs = ()
    ) -> Scores:
        """The paper's loop: judge ever longer prefixes, until one is accepted.

        Given real outputs, only the prefix that has run is judged.
        """
        steps = question.steps
        prefixes, outcome = range(1, len(steps)), None
        if done := finished_prefix(steps, outputs):
            prefixes = range(len(done), len(done) + 1)
            outcome = clip(done[-1].output or "", REAL_OUTPUT_CHARACTERS)
        verdicts = []
        for kept in prefixes:
            verdicts.append(self.judge(question, simulate, kept, outcome))
            # After a failure, each further prefix would wait on the same broken model.
            if verdicts[-1].stop or verdicts[-1].by == "failure":
                break
        if not verdicts:
            return Scores.keep_all(steps, "critic")
        last, needed = verdicts[-1], [1.0] * len(steps)
        if last.stop:
            doubt = YES_AT_MOST * (1 - (last.probability or 0))
            needed[last.kept :] = [doubt] * (len(steps) - last.kept)
        accepted = steps[: last.kept] if last.stop else steps
        needs = frozenset(step.number for step in accepted)
        return Scores(needed, last.by, last.rationale, verdicts, needs)

    def judge(
        self, question: Question, simulate: Simulation, kept: int, outcome: str | None = None
    ) -> Verdict:
        """Ask about one prefix, simulating it unless its real `outcome` is given."""
        fields = prefix_fields(with_context(question.query, question.context), question.steps, kept)
        try:
            if outcome is None:
                outcome = simulate(question, kept)
            reply = self(**fields, outcome=outcome, scenario=question.scenario)
        except ModelError as error:
            return Verdict(kept, False, "failure", f"{NO_VERDICT}{error}")
        return Verdict(
            kept,
            stop=reply.accepts,
            by="critic",
            rationale=reply.rationale,
            probability=reply.probability,
            can_answer_now=reply.accepts,
            status=reply.status,
            outcome=outcome,
        )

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
        if not self.logprobs:
            needed.append("confidence")
        if not self.brief:
            needed += ["status", "rationale"]
        config = {
            "needed_fields": [name for name in self.predictor.signature.fields if name in needed],
            "field_schemas": {"can_answer_now": {"type": "boolean"}},  # left free, it may be "Yes"
            **(LOGPROB_OPTIONS if self.logprobs else {}),
        }
        reply = self.predict(demos=self.demos_for(inputs, scenario), config=config, **inputs)
        probability = (
            probability_of(reply, "can_answer_now", reply.can_answer_now, ("true", "false"))
            if self.logprobs
            else stated_probability(reply.can_answer_now, reply.confidence)
        )
        if probability is None:
            raise NoLogprobs()
        return dspy.Prediction(
            can_answer_now=reply.can_answer_now,
            accepts=reply.can_answer_now
            and not (self.paper and reply.status == "not accomplished"),
            probability=probability,
            status=reply.status,
            rationale=reply.rationale,
        )
