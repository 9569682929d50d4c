"""How each variant cuts the test plans, alone and behind the gate, and at what cost."""

import logging
from dataclasses import dataclass, replace

from spin_dspy.data.runs import Run
from spin_dspy.lm.usage import Usage
from spin_dspy.modules.stop_rule import StopRule
from spin_dspy.optimizers import cascade
from spin_dspy.optimizers.evidence import Cuts
from spin_dspy.optimizers.measures import kept_steps
from spin_dspy.optimizers.options import ZERO_SHOT
from spin_dspy.optimizers.prefix_scorer import PrefixScorer, all_prefixes
from spin_dspy.optimizers.variants import Variant

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class HeldOut:
    """The test runs, with the gate's scores for them."""

    runs: list[Run]
    gate: cascade.Scores
    scorer: PrefixScorer

    def alone(self, variant: Variant, rule: StopRule, blind: bool = False) -> Cuts:
        """The paper's variant stops on its own word, the rest by `rule`."""
        own_word = variant.name == ZERO_SHOT
        if blind:
            variant = replace(variant, name=f"{variant.name}, no simulator", blind=True)
        logger.info("Testing %s on %d plans", variant.name, len(self.runs))
        self.scorer.ask(variant, all_prefixes(self.runs), "test")
        critic, everything = self.scorer.scores(variant, self.runs), cascade.no_gate(self.runs)
        if own_word:
            accepts = self.scorer.scores(variant, self.runs, "accepts")
            kept = [kept_steps(row, 1.0) for row in accepts]
        else:
            kept = cascade.cuts(rule, everything, critic)
        return self._costed(variant, kept, cascade.in_band(rule, everything, kept), critic)

    def behind_gate(self, variant: Variant, rule: StopRule) -> Cuts:
        """Call `alone` first, which asks the critic."""
        critic = self.scorer.scores(variant, self.runs)
        kept = cascade.cuts(rule, self.gate, critic)
        scores = cascade.combined(rule, self.gate, critic)
        return self._costed(variant, kept, cascade.in_band(rule, self.gate, kept), scores)

    def _costed(
        self, variant: Variant, kept: list[int], asked: list[list[int]], scores: cascade.Scores
    ) -> Cuts:
        costs = [
            self.scorer.cost(variant, run, k)
            for run, prefixes in zip(self.runs, asked, strict=True)
            for k in prefixes
        ]
        return Cuts(self.runs, kept, scores, len(costs), sum(costs, Usage()))
