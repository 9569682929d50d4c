"""Deciding where a plan can stop: the gate first, then the simulator and the critic."""

import logging
from collections.abc import Iterator, Sequence

import dspy

from spin_dspy.data.prefixes import clip, prefix_fields
from spin_dspy.data.runs import StepRecord
from spin_dspy.errors import ModelError
from spin_dspy.memory.store import Memory
from spin_dspy.modules.critic import Critic
from spin_dspy.modules.gate.evidence import finished_prefix, looks_like_a_miss
from spin_dspy.modules.gate.gate import Gate
from spin_dspy.modules.gate.outputs import OutputGate
from spin_dspy.modules.settings import Settings
from spin_dspy.modules.simulator import Simulator, list_similar, nearest_outcome, recall
from spin_dspy.modules.stop_rule import StopRule, Verdict
from spin_dspy.plan.steps import Step

REAL_OUTPUT_CHARACTERS = 1500

logger = logging.getLogger(__name__)


class Stopper(dspy.Module):
    """With no gate and no rule, this is the paper's loop: the critic's own word decides."""

    def __init__(self) -> None:
        super().__init__()
        self.simulator = Simulator()
        self.critic = Critic(paper=True)
        self.memory: Memory | None = None
        self.gate: Gate | None = None
        self.output_gate: OutputGate | None = None
        self.rule: StopRule | None = None

    def forward(self, query: str, steps: Sequence[Step], settings: Settings) -> dspy.Prediction:
        """`verdicts` ends at the first stop. `kept` is the length of the prefix to run."""
        verdicts = []
        for verdict in self._verdicts(query, steps, settings) if settings.criticise else ():
            verdicts.append(verdict)
            # After a failure, each further prefix would wait on the same broken model.
            if verdict.stop or verdict.by == "failure":
                break
        kept = verdicts[-1].kept if verdicts and verdicts[-1].stop else len(steps)
        return dspy.Prediction(kept=kept, verdicts=verdicts)

    def gated(self, settings: Settings) -> bool:
        return self.gate is not None and settings.use_gate

    def asks_critic(self, settings: Settings) -> bool:
        return settings.criticise and not (
            self.gated(settings) and self.rule and not self.rule.uses_critic
        )

    def simulate(
        self,
        query: str,
        steps: Sequence[Step],
        kept: int,
        settings: Settings,
        scenario: str | None = None,
    ) -> str:
        if not settings.simulate:
            return ""
        similar = recall(self.memory if settings.use_memory else None, steps[kept - 1], scenario)
        if settings.stand_in and settings.use_memory:
            return nearest_outcome(similar)
        fields = prefix_fields(query, steps, kept)
        predicted = self.simulator(
            query=fields["query"],
            steps_so_far=fields["steps_so_far"],
            similar_steps=list_similar(similar),
            scenario=scenario,
        )
        return f"{predicted.outcome} (step {predicted.status})"

    def consult(
        self,
        query: str,
        steps: Sequence[Step],
        kept: int,
        settings: Settings,
        outcome: str | None = None,
    ) -> Verdict:
        """Ask the critic about a prefix, simulating it unless its real `outcome` is given."""
        try:
            if outcome is None:
                outcome = self.simulate(query, steps, kept, settings)
            reply = self.critic(**prefix_fields(query, steps, kept), outcome=outcome)
        except ModelError as error:
            logger.warning("No verdict after step %d, so the plan goes on: %s", kept, error)
            return Verdict(kept, False, "failure", f"no verdict, so the plan goes on: {error}")
        # A threshold that was calibrated behind a gate says nothing of the critic alone.
        rule = self.rule if self.gate is None or settings.use_gate else None
        score = rule.place(reply.probability) if rule else reply.probability
        stop = score >= rule.threshold if rule else reply.accepts
        return Verdict(
            kept, stop, "critic", reply.rationale, score, reply.accepts, reply.status, outcome
        )

    def review(
        self, query: str, steps: Sequence[Step], records: Sequence[StepRecord], settings: Settings
    ) -> Verdict:
        """Judge real outputs. `records` are the finished steps."""
        done = finished_prefix(steps, records)
        kept = len(done)
        if not kept or not settings.criticise:
            return Verdict(kept, False, "gate", "nothing to judge yet")
        if self.gate and self.output_gate and settings.use_gate:
            stop, probability, reason = self.output_gate.judge(self.gate, query, steps, records)
            return Verdict(kept, stop, "gate", reason, probability)
        if misses := [record.number for record in done if looks_like_a_miss(record)]:
            return Verdict(kept, False, "gate", f"step {misses[-1]} gave no result")
        outcome = clip(done[-1].output or "", REAL_OUTPUT_CHARACTERS)
        if not self.gated(settings):
            return self.consult(query, steps, kept, settings, outcome)
        if kept == len(steps):
            return Verdict(kept, True, "gate", "every step has run")
        return next(self._verdicts(query, steps, settings, kept, outcome))

    def worth_continuing(
        self, query: str, steps: Sequence[Step], records: Sequence[StepRecord], settings: Settings
    ) -> bool:
        """The kept steps are done. Should the run go on into the skipped ones?"""
        if self.gate and self.output_gate and settings.use_gate:
            return self.output_gate.worth_continuing(self.gate, query, steps, records)
        return not self.review(query, steps, records, settings).stop

    def _verdicts(
        self,
        query: str,
        steps: Sequence[Step],
        settings: Settings,
        first: int = 1,
        outcome: str | None = None,
    ) -> Iterator[Verdict]:
        prefixes = range(first, len(steps))
        if not (self.gate and self.rule and settings.use_gate):
            yield from (self.consult(query, steps, kept, settings) for kept in prefixes)
            return
        try:
            reason = self.gate.unfamiliar(query, steps) if prefixes else None
            scores = [] if reason else self.gate.scores(query, steps)
        except ModelError as error:
            logger.warning("The gate cannot run, so the plan goes on: %s", error)
            yield Verdict(first, False, "failure", f"no verdict, so the plan goes on: {error}")
            return
        for kept in prefixes:
            if reason:
                yield Verdict(kept, False, "unfamiliar", f"unfamiliar, so not cut: {reason}")
            elif self.rule.uses_critic and self.rule.in_band(scores[kept - 1]):
                yield self.consult(query, steps, kept, settings, outcome)
            else:
                yield _gate_verdict(kept, scores[kept - 1], self.rule.threshold)


def _gate_verdict(kept: int, score: float, threshold: float) -> Verdict:
    stop = score >= threshold
    finding = "the later steps are not needed" if stop else "a later step may be needed"
    detail = f"score {score:.3f}, threshold {threshold:.3f}"
    return Verdict(kept, stop, "gate", f"{finding} ({detail})", score)
