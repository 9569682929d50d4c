"""The DSPy critic as a scorer."""

import logging
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import dspy

from spin_dspy.data.prefixes import clip, prefix_fields
from spin_dspy.errors import ModelError
from spin_dspy.memory.store import Memory
from spin_dspy.modules.misses import finished_prefix
from spin_dspy.modules.settings import Settings
from spin_dspy.modules.simulator import list_similar, nearest_outcome, recall
from spin_dspy.plan.steps import Step
from spin_dspy.selection import Outputs, Scores, Verdict

OWN_WORD = 0.5  # the threshold at which a critic's yes or no stands
TIE_BREAK = 1e-4
REAL_OUTPUT_CHARACTERS = 1500

logger = logging.getLogger(__name__)


def ask(module: dspy.Module, **inputs: object) -> dspy.Prediction:
    """Call a module, through the cache that `compile` and `evaluate` put around the scorers."""
    cache = dspy.settings.get("spin_cache")
    return cache(module, inputs) if cache else module(**inputs)


def score_of_needless(query: str, sureness: float) -> float:
    """The score of a step that a critic calls needless: always below `OWN_WORD`.

    A critic that gives only yes or no would tie every such step, and could then be heeded always
    or never. A hash of the query breaks the ties, so calibration can heed it on a share of plans.
    """
    place = zlib.crc32(query.encode(errors="replace")) / 2**32
    return (OWN_WORD - TIE_BREAK) * (1 - sureness) + TIE_BREAK * place


@dataclass(frozen=True)
class Simulation:
    """The simulator with its memory. Called, it predicts what the last of `kept` steps returns."""

    simulator: dspy.Module
    memory: Memory | None
    settings: Settings

    def __call__(self, query: str, steps: Sequence[Step], kept: int) -> str:
        if not self.settings.simulate:
            return ""
        similar = recall(self.memory if self.settings.use_memory else None, steps[kept - 1])
        if self.settings.stand_in and self.settings.use_memory:
            return nearest_outcome(similar)
        fields = prefix_fields(query, steps, kept)
        predicted = ask(
            self.simulator,
            query=fields["query"],
            steps_so_far=fields["steps_so_far"],
            similar_steps=list_similar(similar),
        )
        return f"{predicted.outcome} (step {predicted.status})"


Judgement = tuple[Verdict, float]  # on a prefix, with the score of the step after it


def scan_prefixes(
    steps: Sequence[Step], outputs: Outputs | None, judge: Callable[[int, str | None], Judgement]
) -> Scores:
    """Judge ever longer prefixes until one is accepted. Given outputs, judge only the real one."""
    prefixes, outcome = range(1, len(steps)), None
    if outputs and (done := finished_prefix(steps, outputs)):
        prefixes = range(len(done), len(done) + 1)
        outcome = clip(done[-1].output or "", REAL_OUTPUT_CHARACTERS)
    needed, verdicts = [1.0] * len(steps), []
    for kept in prefixes:
        verdict, score = judge(kept, outcome)
        verdicts.append(verdict)
        needed[kept:] = [min(score, needed[-1])] * (len(steps) - kept)
        # After a failure, each further prefix would wait on the same broken model.
        if verdict.stop or verdict.by == "failure":
            break
    if not verdicts:
        return Scores(needed, "critic")
    return Scores(needed, verdicts[-1].by, verdicts[-1].rationale, verdicts)


@dataclass(frozen=True)
class PrefixScorer:
    """The paper's loop: simulate each prefix, ask the critic, and stop at the first it accepts."""

    critic: dspy.Module
    simulate: Simulation
    threshold: float = OWN_WORD  # prefixes after the first stop are not paid for

    def __call__(self, query: str, steps: Sequence[Step], outputs: Outputs | None = None) -> Scores:
        return scan_prefixes(steps, outputs, lambda *prefix: self.judge(query, steps, *prefix))

    def judge(
        self, query: str, steps: Sequence[Step], kept: int, outcome: str | None = None
    ) -> Judgement:
        """Ask about one prefix, simulating it unless its real `outcome` is given."""
        try:
            if outcome is None:
                outcome = self.simulate(query, steps, kept)
            reply = ask(self.critic, **prefix_fields(query, steps, kept), outcome=outcome)
        except ModelError as error:
            logger.warning("No verdict after step %d, so the plan goes on: %s", kept, error)
            return Verdict(kept, False, "failure", f"no verdict, so the plan goes on: {error}"), 1.0
        score = score_of_needless(query, reply.probability) if reply.accepts else 1.0
        said = (reply.rationale, reply.probability, reply.accepts, reply.status, outcome)
        return Verdict(kept, score < self.threshold, "critic", *said), score
