"""The one stop policy: a scorer scores each step, and `select` keeps those that reach a threshold.

Calling, calibrating, evaluating and `should_stop` all come through here.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Protocol

from spin_dspy.data.runs import StepRecord
from spin_dspy.plan.graph import prerequisites
from spin_dspy.plan.steps import Step

Judge = Literal["gate", "critic", "unfamiliar", "failure"]
Outputs = Sequence[StepRecord]  # of the steps that have finished


@dataclass(frozen=True)
class Verdict:
    """Whether to stop after the first `kept` steps, and why.

    `by` is who decided. It is `unfamiliar` where the gate would not judge the plan, and `failure`
    where a model did not answer; both mean "go on".
    """

    kept: int
    stop: bool
    by: Judge
    rationale: str
    probability: float | None = None  # that no later step is needed
    can_answer_now: bool | None = None  # the critic's own word
    status: str | None = None
    outcome: str | None = None  # simulated or real


@dataclass(frozen=True)
class Scores:
    """For each step, in order, the probability that the query needs it."""

    needed: Sequence[float]
    by: Judge
    rationale: str = ""
    verdicts: Sequence[Verdict] | None = None  # set by a scorer that judges prefixes or outputs

    @classmethod
    def abstain(cls, steps: Sequence[Step], by: Judge, reason: str) -> "Scores":
        """Every step is kept, at any threshold."""
        return cls([1.0] * len(steps), by, reason)

    @property
    def abstained(self) -> bool:
        return self.by in ("unfamiliar", "failure")


class Scorer(Protocol):
    """Whatever judges a plan. Where it cannot, it abstains and does not raise."""

    def __call__(
        self, query: str, steps: Sequence[Step], outputs: Outputs | None = None
    ) -> Scores: ...


@dataclass(frozen=True)
class Selection:
    """The steps to run, by number."""

    lifted: dict[int, float]  # what the threshold is held against
    scores: Scores
    threshold: float
    protected: frozenset[int]  # by never_skip

    @cached_property
    def needed(self) -> frozenset[int]:
        return _reaching(self.lifted, self.threshold)

    @cached_property
    def kept(self) -> frozenset[int]:
        return self.needed | self.protected

    @property
    def skipped(self) -> list[int]:
        return [number for number in self.lifted if number not in self.kept]

    @property
    def verdicts(self) -> list[Verdict]:
        """One for each prefix, up to the first after which no step is needed."""
        if self.scores.verdicts is not None:
            return list(self.scores.verdicts)
        numbers = list(self.lifted)
        last = min(numbers.index(max(self.needed)) + 1, len(numbers) - 1)
        return [self.verdict_after(numbers[:count]) for count in range(1, last + 1)]

    def verdict_after(self, finished: Collection[int]) -> Verdict:
        """Whether the rest can be dropped, once these steps have run."""
        stop, scores = self.needed <= set(finished), self.scores
        if scores.verdicts:
            return replace(scores.verdicts[-1], stop=stop and scores.verdicts[-1].stop)
        if scores.abstained:
            return Verdict(len(finished), stop, scores.by, scores.rationale)
        highest = max((s for n, s in self.lifted.items() if n not in finished), default=0.0)
        finding = "the later steps are not needed" if stop else "a later step may be needed"
        rationale = scores.rationale or f"{finding} ({self._against(highest)})"
        own_word = stop if scores.by == "critic" else None
        return Verdict(len(finished), stop, scores.by, rationale, 1 - highest, own_word)

    def with_verdict(self, verdict: Verdict) -> "Selection":
        return replace(self, scores=replace(self.scores, verdicts=[*self.verdicts, verdict]))

    def reason(self, number: int) -> str:
        """Why a step is skipped."""
        detail = self.scores.rationale or self._against(self.lifted[number])
        return f"the {self.scores.by} finds that the query does not need it: {detail}"

    def _against(self, score: float) -> str:
        return f"score {score:.3f}, threshold {self.threshold:.3f}"


def lift(steps: Sequence[Step], needed: Sequence[float]) -> dict[int, float]:
    """Raise each step's score to the highest among the steps that depend on it or refer to it."""
    lifted = {step.number: score for step, score in zip(steps, needed, strict=True)}
    lifted[max(lifted, key=lifted.__getitem__)] = 1.0  # a plan is never emptied
    for number, earlier_steps in reversed(prerequisites(steps).items()):
        for earlier in earlier_steps:
            lifted[earlier] = max(lifted[earlier], lifted[number])
    return lifted


def protected_steps(steps: Sequence[Step], never_skip: Collection[str]) -> frozenset[int]:
    """The steps of `never_skip` agents, with all that they depend on."""
    names = {name.strip().casefold() for name in never_skip}
    marks = [float(step.agent.casefold() in names) for step in steps]
    return _reaching(lift(steps, marks), 1.0) if any(marks) else frozenset()


def select(
    steps: Sequence[Step], scores: Scores, threshold: float, never_skip: Collection[str] = ()
) -> Selection:
    """Keep the steps whose lifted score reaches the threshold.

    So what is kept holds its own dependencies, and a lower threshold never keeps less.
    """
    protected = protected_steps(steps, never_skip)
    return Selection(lift(steps, scores.needed), scores, threshold, protected)


def _reaching(lifted: dict[int, float], threshold: float) -> frozenset[int]:
    return frozenset(number for number, score in lifted.items() if score >= threshold)
