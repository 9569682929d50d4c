"""Compiling the critic: try variants, choose on validation, calibrate, and only then test."""

import copy
import logging
from dataclasses import dataclass, replace

from spin_dspy.data.prefixes import prefix_fields
from spin_dspy.data.runs import Run
from spin_dspy.data.splits import Splits
from spin_dspy.errors import ModelError
from spin_dspy.lm.exchange import BadReply
from spin_dspy.lm.usage import active_meters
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
from spin_dspy.optimizers.held_out import HeldOut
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

    def run(self) -> Compiled:
        variants, meter = self._variants(), active_meters()[-1]
        validation = self.work.validation_at(meter.calls_per_answer)
        candidates = {variant.name: self._validate(variant, validation) for variant in variants}
        best = max(candidates.values(), key=lambda c: (c.score, c.score_alone, c.auc or 0))
        name = best.variant.name
        logger.info("Chose %s on validation", name)
        candidates[name] = chosen = replace(best, rule=self._calibrate(best))

        test = self.work.test_within(
            self.options.budget - meter.usage.calls, meter.calls_per_answer
        )
        gate = _gate_cuts(self.spin, test) if self.options.gate else None
        held_out = HeldOut(test, (gate and gate.scores) or cascade.no_gate(test), self.scorer)
        table: list[Row] = []
        trials = {key: self._test(each, held_out, table) for key, each in candidates.items()}
        if test and self.spin.settings.simulate:
            blind = held_out.alone(chosen.variant, chosen.alone, blind=True)
            table.append(blind.row(f"{name}, no simulator"))
        if test:
            table += [*([gate.row("gate alone")] if gate else []), *baseline_rows(test)]
        cuts = held_out.behind_gate(chosen.variant, chosen.rule)
        scenarios = {"test": len({run.scenario for run in test})}
        program = trials[name].program
        return Compiled(program, name, [*trials.values()], table, scenarios, len(test), cuts)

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

    def _validate(self, variant: Variant, runs: list[Run]) -> Candidate:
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
            cut_score(runs, cascade.cuts(alone, cascade.no_gate(runs), critic)),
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

    def _test(self, candidate: Candidate, held_out: HeldOut, table: list[Row]) -> Trial:
        variant = candidate.variant
        figures = {"validation_score": candidate.score_alone, "validation_auc": candidate.auc}
        rows = {"test": held_out.alone(variant, candidate.alone).row(variant.name)}
        if self.options.gate:
            cuts = held_out.behind_gate(variant, candidate.rule)
            rows["cascade"] = cuts.row(f"gate + {variant.name}")
        for kind, row in rows.items() if held_out.runs else ():
            table.append(row)
            figures |= {f"{kind}_{name}": row[name] for name in row if name != "name"}
        return Trial(variant, self._program(candidate), figures, self.scorer.calls(variant))

    def _program(self, candidate: Candidate) -> Spin:
        program = copy.copy(self.spin)
        program.stopper = copy.copy(self.spin.stopper)
        program.stopper.critic = candidate.variant.module.deepcopy()
        program.stopper.critic.explain = True
        program.stopper.rule = candidate.rule
        program.origin = program.origin.model_copy(update={"variant": candidate.variant.name})
        return program
