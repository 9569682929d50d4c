"""The labels that `compile`, `evaluate` and `label` share: given, from evidence, or by a model."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

import dspy

from spin_dspy.data.runs import EVIDENCE, Label, Run
from spin_dspy.lm.exchange import BadReply
from spin_dspy.lm.models import using
from spin_dspy.lm.small import is_small, prompt_characters
from spin_dspy.lm.usage import BudgetSpent, Usage, metered
from spin_dspy.modules.judge import Inquiry, OutputReader
from spin_dspy.optimizers.budget import CHARACTERS_PER_TOKEN, Estimate, shuffled_by_scenario
from spin_dspy.optimizers.calls import map_with_progress, require_health
from spin_dspy.optimizers.evidence import NEEDLESS, REASONS, settle, with_evidence
from spin_dspy.plan.agents import Agent
from spin_dspy.scorers.gate import acting_steps

LABELLING_SHARE = 0.25  # of a compile's calls
GIVEN = "given"

_FRAME_TOKENS = 220  # the adapter's text around the instructions and the inputs
_REPLY_TOKENS = 80

logger = logging.getLogger(__name__)


class Labels:
    """Labels for a compile. Making them calls no model; `finish` does, once nothing is refused.

    Args:
        runs: They are not changed. The labelled copies are in `.runs`.
        agents: Those that declare whether they act.
        lm: A model to settle what the evidence leaves open. The embedded one is not asked.
        budget: The compile's calls, of which the model may take `LABELLING_SHARE`.
    """

    def __init__(
        self,
        runs: Sequence[Run],
        agents: Sequence[Agent] = (),
        lm: dspy.BaseLM | None = None,
        budget: int = 0,
    ) -> None:
        self.runs = with_evidence(runs, agents)
        self.usage = Usage()
        self._agents, self._lm = agents, lm
        self._most_calls = int(LABELLING_SHARE * budget)
        copies = (run for run, given in zip(self.runs, runs, strict=True) if run is not given)
        still_open = [run for run in copies if can_settle(run, lm)]
        self._to_read = shuffled_by_scenario(still_open)[: self._most_calls]
        self.estimate = estimate_of(map(OutputReader().call, self._to_read))

    def finish(self, threads: int = 1) -> dict[str, int]:
        """Have the model read its runs. Log and return the steps that each reason settled."""
        if self._lm and self._to_read:
            logger.info("Having %s read %d runs' outputs", self._lm.model, len(self._to_read))
            with using(self._lm), metered(self._most_calls, strict=True) as meter:

                def read(run: Run) -> None:
                    with suppress(BadReply, BudgetSpent):  # its steps stay unscored
                        run.label = settled_by_model(run, self._agents)
                    require_health(meter)

                map_with_progress(read, self._to_read, threads, "reading outputs")
            self.usage = meter.usage
        counts = count_steps(self.runs)
        for line in summary(counts):
            logger.info(line)
        return counts


def can_settle(run: Run, lm: dspy.BaseLM | None) -> bool:
    """Whether the run passed, the evidence left some of it open, and this model can read it."""
    if lm is None or is_small(lm) or not (run.label and run.label.reasons and run.needed):
        return False
    if not run.unscored or len(run.steps) == 1:
        return False
    _, inputs = OutputReader().call(run)
    return sum(map(len, inputs.values())) <= prompt_characters(lm)


def settled_by_model(run: Run, agents: Sequence[Agent] = ()) -> Label:
    """Ask the current model about the unscored steps. It cannot overrule the evidence."""
    assert run.label
    reply = OutputReader()(run=run)
    kinds = dict(enumerate(run.label.reasons, 1))
    kinds |= dict.fromkeys(run.unscored & reply.needless, "model_needless")
    kinds |= dict.fromkeys(run.unscored & reply.needed, "model_needed")
    by_both = f"{EVIDENCE} and {dspy.settings.lm.model}"
    if all(kind in NEEDLESS for kind in kinds.values()):
        raise BadReply("the model calls every step needless")
    label = settle(run, kinds, by_both)
    needless = {n for n, kind in enumerate(label.reasons, 1) if kind in NEEDLESS}
    if needless and acting_steps(run.steps, agents) - needless:
        return settle(run, kinds | dict.fromkeys(needless, "acts"), by_both)
    return label


def estimate_of(calls: Iterable[Inquiry]) -> Estimate:
    sizes = [
        len(predictor.signature.instructions) + sum(map(len, inputs.values()))
        for predictor, inputs in calls
    ]
    sent = sum(sizes) // CHARACTERS_PER_TOKEN + len(sizes) * _FRAME_TOKENS
    return Estimate(len(sizes), sent, len(sizes) * _REPLY_TOKENS)


def count_steps(runs: Iterable[Run]) -> dict[str, int]:
    """The steps of labelled runs, by the key of their reason, or as `given`."""
    counts: Counter[str] = Counter()
    for run in runs:
        if run.label:
            counts.update(run.label.reasons or [GIVEN] * len(run.steps))
    return {kind: counts[kind] for kind in (GIVEN, *REASONS) if counts[kind]}


def summary(counts: dict[str, int]) -> list[str]:
    """Nothing, where every label was given."""
    if counts.keys() <= {GIVEN}:
        return []
    reasons = {GIVEN: "labelled already", **REASONS}
    return ["Steps, by their evidence:", *(f"{n:7,} {reasons[k]}" for k, n in counts.items())]
