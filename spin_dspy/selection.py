"""From scores to a cut: a scorer scores each step, and `select` says which steps run.

Calling, calibrating, evaluating and `should_stop` all come through `select`.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from spin_dspy.data.runs import StepRecord
from spin_dspy.plan.graph import prerequisites
from spin_dspy.plan.steps import Step

CRITIC_THRESHOLD = 0.5  # a critic scores a step below this only if it calls the step needless

DecidedBy = Literal["gate", "critic", "unfamiliar", "failure"]
Outputs = Sequence[StepRecord]  # of the steps that have finished


@dataclass(frozen=True)
class Question:
    """What a scorer is asked: which of these steps does the query need?"""

    query: str
    steps: Sequence[Step]
    context: str = ""  # the turns before the query
    acting: frozenset[int] = frozenset()  # the steps that act
    cut_plans_that_act: bool = False
    scenario: str | None = None  # of a logged run, whose own demos and memory are then hidden

    @property
    def holding(self) -> frozenset[int]:
        """The steps that make the plan run whole, if one of them is kept."""
        return frozenset() if self.cut_plans_that_act else self.acting


@dataclass(frozen=True)
class Verdict:
    """Whether to stop after the first `kept` steps, and why.

    `by` is who decided. It is `unfamiliar` where the gate would not judge the plan, and `failure`
    where a model did not answer; both mean "go on".
    """

    kept: int
    stop: bool
    by: DecidedBy
    rationale: str
    probability: float | None = None  # that no later step is needed
    can_answer_now: bool | None = None  # the critic's own word
    status: str | None = None
    outcome: str | None = None  # simulated or real


@dataclass(frozen=True)
class Scores:
    """For each step, in order, the probability that the query needs it."""

    needed: Sequence[float]
    by: DecidedBy
    rationale: str = ""
    verdicts: Sequence[Verdict] | None = None  # set by a scorer that judges prefixes or outputs
    critic_needs: frozenset[int] | None = None  # the steps that a critic of whole plans keeps

    @classmethod
    def keep_all(cls, steps: Sequence[Step], by: DecidedBy, reason: str = "") -> "Scores":
        """Every step is kept, at any threshold."""
        return cls([1.0] * len(steps), by, reason)

    @property
    def abstained(self) -> bool:
        return self.by in ("unfamiliar", "failure")


Scorer = Callable[[Question], Scores]  # where it cannot judge, it abstains and does not raise


@dataclass(frozen=True)
class Selection:
    """The steps to run, by number."""

    question: Question
    scores: Scores
    threshold: float
    by_step: dict[int, float]  # each score, raised to those of the steps that depend on it
    actions: dict[int, float]  # the scores of the steps that make the plan run whole if kept
    protected: frozenset[int]  # by never_skip

    @cached_property
    def lifted(self) -> dict[int, float]:
        """What the threshold is held against. No step scores lower than the likeliest action."""
        floor = max(self.actions.values(), default=0.0)
        return {number: max(score, floor) for number, score in self.by_step.items()}

    @cached_property
    def needed(self) -> frozenset[int]:
        return reaching(self.lifted, self.threshold)

    @property
    def held_by(self) -> int | None:
        """The step that acts, where the plan runs whole only because of that."""
        if self.needed == reaching(self.by_step, self.threshold):
            return None
        return min(reaching(self.actions, self.threshold))

    @property
    def kept(self) -> frozenset[int]:
        return self.needed | self.protected

    @property
    def skipped(self) -> list[int]:
        kept = self.kept
        return [number for number in self.lifted if number not in kept]

    @property
    def why_whole(self) -> str | None:
        """Why no step is skipped. None if one is."""
        if self.skipped:
            return None
        if len(self.by_step) == 1:
            return "the plan has only one step"
        if self.held_by:
            return (
                f"step {self.held_by} acts, or may, so the plan runs whole and loses no safeguard"
            )
        if self.scores.abstained or not self.threshold:
            return self.scores.rationale
        if len(self.needed) < len(self.lifted):
            return "never_skip keeps the steps that the query does not need"
        return f"the {self.scores.by} finds no step that can be skipped"

    def reason(self, number: int) -> str:
        """Why a step is skipped."""
        detail = self.scores.rationale or self._against(self.lifted[number])
        return f"the {self.scores.by} finds that the query does not need it: {detail}"

    @property
    def verdicts(self) -> list[Verdict]:
        """One for each prefix, up to the first after which no step is needed."""
        numbers = list(self.lifted)
        if self.scores.verdicts is not None:
            return [self._checked(each, numbers[: each.kept]) for each in self.scores.verdicts]
        last = min(numbers.index(max(self.needed)) + 1, len(numbers) - 1)
        return [self.verdict_after(numbers[:count]) for count in range(1, last + 1)]

    def verdict_after(self, finished: Collection[int]) -> Verdict:
        """Whether the rest can be dropped, once these steps have run."""
        scores = self.scores
        if scores.verdicts:
            return self._checked(scores.verdicts[-1], finished)
        stop = self.needed.issubset(finished)
        if scores.abstained:
            return Verdict(len(finished), stop, scores.by, scores.rationale)
        highest = max((s for n, s in self.lifted.items() if n not in finished), default=0.0)
        finding = "the later steps are not needed" if stop else "a later step may be needed"
        rationale = scores.rationale or f"{finding} ({self._against(highest)})"
        if self.held_by and not stop:
            rationale = self.why_whole or rationale
        own_word = None if scores.critic_needs is None else scores.critic_needs.issubset(finished)
        return Verdict(len(finished), stop, scores.by, rationale, 1 - highest, own_word)

    def with_verdict(self, verdict: Verdict) -> "Selection":
        return replace(self, scores=replace(self.scores, verdicts=[*self.verdicts, verdict]))

    def _checked(self, verdict: Verdict, finished: Collection[int]) -> Verdict:
        """A scorer's own stop stands only if no needed step is left."""
        if not verdict.stop or self.needed.issubset(finished):
            return verdict
        rationale = self.why_whole if self.held_by else None
        return replace(verdict, stop=False, rationale=rationale or verdict.rationale)

    def _against(self, score: float) -> str:
        return f"score {score:.3f}, threshold {self.threshold:.3f}"


def select(
    question: Question,
    scores: Scores,
    threshold: float,
    *,
    never_skip: Collection[str] = (),
    committed: Collection[int] = (),
) -> Selection:
    """Keep the steps that reach the threshold, with all that they depend on.

    If a step that acts is kept, or is `committed` to already, every step is kept: any of them may
    be its safeguard. A lower threshold never keeps less.
    """
    by_step = lift(question.steps, scores.needed, question.query)
    protected = protected_steps(question.steps, never_skip, question.query)
    actions = {n: 1.0 if n in protected or n in committed else by_step[n] for n in question.holding}
    return Selection(question, scores, threshold, by_step, actions, protected)


def lift(steps: Sequence[Step], needed: Sequence[float], query: str = "") -> dict[int, float]:
    """Raise each step's score to the highest among the steps that depend on it."""
    lifted = {step.number: score for step, score in zip(steps, needed, strict=True)}
    lifted[max(lifted, key=lifted.__getitem__)] = 1.0  # a plan is never emptied
    for number, earlier_steps in reversed(prerequisites(steps, query).items()):
        for earlier in earlier_steps:
            lifted[earlier] = max(lifted[earlier], lifted[number])
    return lifted


def reaching(scores: dict[int, float], threshold: float) -> frozenset[int]:
    return frozenset(number for number, score in scores.items() if score >= threshold)


def protected_steps(
    steps: Sequence[Step], never_skip: Collection[str], query: str = ""
) -> frozenset[int]:
    """The steps of `never_skip` agents, with all that they depend on."""
    names = {name.strip().casefold() for name in never_skip}
    marks = [float(step.agent.casefold() in names) for step in steps]
    return reaching(lift(steps, marks, query), 1.0) if any(marks) else frozenset()
