"""The DSPy critics as scorers: one call for a whole plan, or the paper's loop over prefixes."""

import hashlib
import logging
import threading
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import dspy
from cachetools import LRUCache
from pydantic import TypeAdapter, ValidationError

from spin_dspy.data.prefixes import as_planned, clip, prefix_fields
from spin_dspy.errors import ModelError, SpinError
from spin_dspy.lm.exchange import BadReply, without_secrets
from spin_dspy.memory.store import Memory
from spin_dspy.modules.critic import Critic
from spin_dspy.modules.misses import finished_prefix
from spin_dspy.modules.plan_critic import PlanCritic
from spin_dspy.modules.prompted import Prompted
from spin_dspy.modules.settings import Settings
from spin_dspy.modules.simulator import list_similar, nearest_outcome, recall
from spin_dspy.plan.steps import Step
from spin_dspy.selection import Outputs, Scores, Verdict

OWN_WORD = 0.5  # the threshold at which a critic's yes or no stands
TIE_BREAK = 1e-4
REAL_OUTPUT_CHARACTERS = 1500
CAUSE_CHARACTERS = 300
NO_VERDICT = "no verdict, so the plan goes on: "

logger = logging.getLogger(__name__)

_GOALS = TypeAdapter(list[int])
# A run asks after every step whether it can stop, and a plan's goals do not change meanwhile.
_recent_plans: LRUCache[tuple[dspy.Module, str], Scores] = LRUCache(maxsize=1024)
_lock = threading.Lock()


def judges_prefixes(critic: dspy.Module) -> bool:
    """Any other critic takes `query` and `steps`, and gives `goals`."""
    return isinstance(critic, Critic)


def prompt_digest(critic: dspy.Module) -> str:
    prompts = [
        (each.signature.instructions, [demo.get("query") for demo in each.demos])
        for each in critic.predictors()
    ]
    return hashlib.sha256(ascii(prompts).encode()).hexdigest()[:12]


def ask(module: dspy.Module, **inputs: object) -> dspy.Prediction:
    """Call a module, through the cache that `compile` and `evaluate` put around the scorers."""
    cache = dspy.settings.get("spin_cache")
    return cache(module, inputs) if cache else call(module, **inputs)


def call(module: dspy.Module, **inputs: object) -> dspy.Prediction:
    """A user's critic may raise or return anything. That is a bad reply, and stops nothing."""
    if isinstance(module, Prompted):
        return module(**inputs)
    try:
        reply = module(**inputs)
    except SpinError:
        raise
    except Exception as error:
        cause, lm = f"{type(error).__name__}: {error}", dspy.settings.lm
        cause = without_secrets(cause, lm) if lm else cause
        raise BadReply(f"{type(module).__name__} raised {clip(cause, CAUSE_CHARACTERS)}") from error
    if isinstance(reply, dspy.Prediction):
        return reply
    return dspy.Prediction(**{name: getattr(reply, name, None) for name in ("goals", "rationale")})


def _failed(error: ModelError) -> str:
    """The rationale of a failure. A compile asks about a plan many times, and warns by itself."""
    if not dspy.settings.get("spin_cache"):
        logger.warning("No verdict from the critic, so the plan goes on: %s", error)
    return f"{NO_VERDICT}{error}"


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


@dataclass(frozen=True)
class PlanScorer:
    """Asks once which steps are goals. Those, and so all that they depend on, are needed."""

    critic: dspy.Module
    simulate: Simulation

    def __call__(self, query: str, steps: Sequence[Step], outputs: Outputs | None = None) -> Scores:
        if len(steps) == 1:
            return Scores([1.0], "gate")
        steps = as_planned(steps)
        key = (self.critic, repr((query, steps)))
        with _lock:
            known = _recent_plans.get(key) if outputs else None
        scores = known or self._ask(query, steps)
        with _lock:
            _recent_plans[key] = scores
        return scores

    def _ask(self, query: str, steps: Sequence[Step]) -> Scores:
        try:
            reply = ask(self.critic, query=query, steps=steps, **self._predictions(query, steps))
            goals = goals_of(reply, steps)
        except ModelError as error:
            return Scores.abstain(steps, "failure", _failed(error))
        needless = score_of_needless(query, sureness=1.0)
        needed = [1.0 if step.number in goals else needless for step in steps]
        rationale = getattr(reply, "rationale", None) or f"the goals are steps {sorted(goals)}"
        return Scores(needed, "critic", str(rationale))

    def _predictions(self, query: str, steps: Sequence[Step]) -> dict[str, str]:
        if not isinstance(self.critic, PlanCritic):
            return {}
        outcomes = (self.simulate(query, steps, kept) for kept in range(1, len(steps) + 1))
        lines = [f"{s.number}. {text}" for s, text in zip(steps, outcomes, strict=True) if text]
        return {"predictions": "\n".join(lines)}


def goals_of(reply: object, steps: Sequence[Step]) -> set[int]:
    """Where `steps` are given, each goal must be one of them."""
    given = getattr(reply, "goals", None)
    try:
        goals = set(_GOALS.validate_python(given))
    except ValidationError:
        goals = set()
    if not goals or (steps and not goals <= {step.number for step in steps}):
        raise ModelError(f"`goals` must list some of the plan's step numbers, not {given!r:.80}")
    return goals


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
            return Verdict(kept, False, "failure", _failed(error)), 1.0
        score = score_of_needless(query, reply.probability) if reply.accepts else 1.0
        said = (reply.rationale, reply.probability, reply.accepts, reply.status, outcome)
        return Verdict(kept, score < self.threshold, "critic", *said), score
