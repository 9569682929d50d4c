"""Compiling the critic: try variants, choose on validation, calibrate, and only then test."""

import copy
import logging
from dataclasses import dataclass, replace

from spin_dspy.data.prefixes import prefix_fields
from spin_dspy.data.runs import Run
from spin_dspy.data.splits import Splits
from spin_dspy.errors import ModelError
from spin_dspy.lm.exchange import BadReply
from spin_dspy.lm.usage import Usage, active_meters
from spin_dspy.modules.critic import Critic, NoLogprobs
from spin_dspy.modules.stop_rule import StopRule
from spin_dspy.optimizers import cascade
from spin_dspy.optimizers.budget import affordable
from spin_dspy.optimizers.calibration import calibrate
from spin_dspy.optimizers.critic_setup import (
    add_gate,
    calibrating,
    check_support,
    held_out_runs,
    new_program,
    plan_workload,
)
from spin_dspy.optimizers.evaluation import gate_scores
from spin_dspy.optimizers.evidence import Cuts, Row, baseline_rows, gather
from spin_dspy.optimizers.lessons import critic_lesson
from spin_dspy.optimizers.measures import auc, kept_steps
from spin_dspy.optimizers.metrics import cut_score
from spin_dspy.optimizers.options import GATE, ZERO_SHOT, Options
from spin_dspy.optimizers.prefix_scorer import PrefixScorer, all_prefixes
from spin_dspy.optimizers.report import Compiled, Trial
from spin_dspy.optimizers.variants import Variant, build_variant
from spin_dspy.program import Spin

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    """A variant with the rules and figures that validation gave it."""

    variant: Variant
    alone: StopRule
    rule: StopRule  # behind the gate, if there is one
    score: float
    score_alone: float
    auc: float | None


def compile_critic(splits: Splits, base: Spin, options: Options) -> Compiled:
    check_support(splits, options)
    spin = new_program(splits, base, options)
    scored = add_gate(spin, splits.train + splits.validation, options)
    if options.variants:
        compiled = Contest(spin, splits, scored, options).run()
    else:
        compiled = Compiled(spin, GATE, [], [], {}, 0)
    if not compiled.program.stopper.asks_critic(spin.settings) and splits.test:
        # Without model calls to pay for, the evidence can rest on all the test runs.
        compiled.cuts = _gate_cuts(spin, held_out_runs(splits))
        if not options.variants:
            compiled.table = [compiled.cuts.row(GATE), *baseline_rows(compiled.cuts.runs)]
            compiled.test_runs = len(compiled.cuts.runs)
    compiled.evidence = gather(compiled.cuts) if compiled.cuts and compiled.cuts.runs else None
    return compiled


def _gate_cuts(spin: Spin, runs: list[Run]) -> Cuts:
    assert spin.stopper.rule is not None
    scores = gate_scores(spin, runs)
    return Cuts(runs, [kept_steps(row, spin.stopper.rule.threshold) for row in scores], scores)


def _gives_logprobs(run: Run) -> bool:
    """One trial call. Some providers ignore the request for log-probabilities, some reject it."""
    critic = Critic(logprobs=True)
    critic.explain = False
    try:
        critic(**prefix_fields(run.query, run.steps, 1))
    except (NoLogprobs, BadReply):
        logger.info("The model gives no log-probabilities, so its stated confidence is used")
        for meter in active_meters():
            meter.bad_replies.clear()
        return False
    return True


class Contest:
    """The variants of one compile. `spin` holds the gate and the memory that they share."""

    def __init__(
        self, spin: Spin, splits: Splits, scored: list[tuple[Run, list[float]]], options: Options
    ) -> None:
        self.spin, self.splits, self.options = spin, splits, options
        self.known = [run for run, _ in scored]
        self.work = plan_workload(splits, self.known, options)
        self.scorer = PrefixScorer(spin.stopper, spin.settings, options.threads)
        self.gate = {id(run): row for run, row in scored}
        test = self.work.test
        held_out = gate_scores(spin, test) if options.gate else _no_gate(test)
        self.gate |= dict(zip(map(id, test), held_out, strict=True))

    def run(self) -> Compiled:
        candidates = [self._validate(variant) for variant in self._variants()]
        best = max(candidates, key=lambda c: (c.score, c.score_alone, c.auc or 0))
        chosen = replace(best, rule=self._calibrate(best))
        candidates[candidates.index(best)] = chosen
        logger.info("Chose %s on validation", chosen.variant.name)
        table: list[Row] = []
        trials = [self._test(candidate, table) for candidate in candidates]
        test = self.work.test
        if test:
            table += self._without_simulator(chosen) if self.spin.settings.simulate else []
            table += [_gate_cuts(self.spin, test).row("gate alone")] if self.options.gate else []
            table += baseline_rows(test)
        program = trials[candidates.index(chosen)].program
        cuts = self._cuts(chosen.variant, chosen.rule, self._gate_rows(test))
        scenarios = {"test": len({run.scenario for run in test})}
        return Compiled(program, chosen.variant.name, trials, table, scenarios, len(test), cuts)

    def _variants(self) -> list[Variant]:
        logprobs = _gives_logprobs(self.work.validation[0])
        paper, ours = Critic(paper=True, logprobs=logprobs), Critic(logprobs=logprobs)
        paper.explain = ours.explain = False
        lesson = critic_lesson(self.splits.train, self.spin.stopper.memory, ours, self.options)
        return [
            Variant(name, paper) if name == ZERO_SHOT else build_variant(name, lesson, self.options)
            for name in self.options.variants
        ]

    def _gate_rows(self, runs: list[Run]) -> list[list[float]]:
        return [self.gate[id(run)] for run in runs]

    def _validate(self, variant: Variant) -> Candidate:
        runs = self.work.validation
        logger.info("Scoring %s on %d validation plans", variant.name, len(runs))
        self.scorer.ask(variant, all_prefixes(runs), "validation")
        if all(call.prediction is None for call in self.scorer.calls(variant)):
            raise ModelError(f"no reply to the {variant.name} critic was usable")
        gate, critic = self._gate_rows(runs), self.scorer.scores(variant, runs)
        rule = alone = cascade.critic_alone(runs, critic)
        if gate_rule := self.spin.stopper.rule:
            rule = cascade.choose_band(gate_rule, alone, runs, gate, critic)
        return Candidate(
            variant,
            alone,
            rule,
            cut_score(runs, cascade.cuts(rule, gate, critic)),
            cut_score(runs, cascade.cuts(alone, _no_gate(runs), critic)),
            auc(runs, critic),
        )

    def _calibrate(self, chosen: Candidate) -> StopRule:
        """Set the whole cascade's threshold. Only prefixes before `covered_at` can be wrong."""
        rule, gate_rule = chosen.rule, self.spin.stopper.rule
        if rule == gate_rule:
            return rule

        def risky(run: Run) -> list[tuple[Run, int]]:
            before = self.gate[id(run)][: (run.covered_at or 1) - 1]
            return [(run, kept) for kept, score in enumerate(before, 1) if rule.in_band(score)]

        limit = self.work.calibration_prefixes
        runs = affordable(calibrating(self.known), lambda run: len(risky(run)), limit)
        logger.info("Calibrating on %d plans", len(runs))
        self.scorer.ask(chosen.variant, [p for run in runs for p in risky(run)], "calibration")
        critic = self.scorer.scores(chosen.variant, runs)
        scores = cascade.combined(rule, self._gate_rows(runs), critic)
        threshold = calibrate(runs, scores, self.options.risk)
        rule = rule.model_copy(update={"threshold": threshold, "risk": self.options.risk})
        return gate_rule if gate_rule and not rule.uses_critic else rule

    def _cuts(
        self, variant: Variant, rule: StopRule, gate: list[list[float]], blind: bool = False
    ) -> Cuts:
        runs = self.work.test
        critic = self.scorer.scores(variant, runs)
        kept = cascade.cuts(rule, gate, critic)
        asked = cascade.asked(rule, gate, kept)
        scores = cascade.combined(rule, gate, critic)
        return self._costed(variant, kept, asked, scores, blind)

    def _costed(
        self,
        variant: Variant,
        kept: list[int],
        asked: list[list[int]],
        scores: list[list[float]],
        blind: bool = False,
    ) -> Cuts:
        runs = self.work.test
        costs = [
            self.scorer.cost(variant, run, k, blind)
            for run, prefixes in zip(runs, asked, strict=True)
            for k in prefixes
        ]
        return Cuts(runs, kept, scores, len(costs), sum(costs, Usage()))

    def _alone(self, candidate: Candidate, variant: Variant, blind: bool = False) -> Cuts:
        """The paper's variant stops on its own word, the rest at their validation threshold."""
        runs = self.work.test
        if candidate.variant.name != ZERO_SHOT:
            return self._cuts(variant, candidate.alone, _no_gate(runs), blind)
        kept = [kept_steps(row, 1.0) for row in self.scorer.scores(variant, runs, "accepts")]
        asked = [[*range(1, min(s + 1, len(r.steps)))] for r, s in zip(runs, kept, strict=True)]
        return self._costed(variant, kept, asked, self.scorer.scores(variant, runs), blind)

    def _test(self, candidate: Candidate, table: list[Row]) -> Trial:
        variant, runs = candidate.variant, self.work.test
        logger.info("Testing %s on %d plans", variant.name, len(runs))
        self.scorer.ask(variant, all_prefixes(runs), "test")
        figures = {"validation_score": candidate.score_alone, "validation_auc": candidate.auc}
        if runs:
            rows = {"test": self._alone(candidate, variant).row(variant.name)}
            if self.options.gate:
                behind_gate = self._cuts(variant, candidate.rule, self._gate_rows(runs))
                rows["cascade"] = behind_gate.row(f"gate + {variant.name}")
            table += rows.values()
            figures |= {
                f"{kind}_{name}": value
                for kind, row in rows.items()
                for name, value in row.items()
                if name != "name"
            }
        return Trial(variant, self._program(candidate), figures, self.scorer.calls(variant))

    def _without_simulator(self, chosen: Candidate) -> list[Row]:
        blind = replace(chosen.variant, name=f"{chosen.variant.name}, no simulator")
        logger.info("Testing %s", blind.name)
        self.scorer.ask(blind, all_prefixes(self.work.test), "test", blind=True)
        return [self._alone(chosen, blind, blind=True).row(blind.name)]

    def _program(self, candidate: Candidate) -> Spin:
        program = copy.copy(self.spin)
        program.stopper = copy.copy(self.spin.stopper)
        program.stopper.critic = candidate.variant.module.deepcopy()
        program.stopper.critic.explain = True
        program.stopper.rule = candidate.rule
        program.origin = program.origin.model_copy(update={"variant": candidate.variant.name})
        return program


def _no_gate(runs: list[Run]) -> list[list[float]]:
    return [[cascade.NO_GATE] * (len(run.steps) - 1) for run in runs]
