"""Compiling the critic, in five steps: split, fit, choose, calibrate, test.

Every figure comes from the very program that would be saved, through `cut_runs`.
"""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from spin_dspy.data.runs import Run
from spin_dspy.data.splits import Splits, question_key, split
from spin_dspy.errors import InputError, ModelError
from spin_dspy.lm.identity import ModelIdentity
from spin_dspy.lm.usage import Meter
from spin_dspy.modules.settings import Settings
from spin_dspy.optimizers import budget
from spin_dspy.optimizers.calibration import (
    calibrate,
    calibrating,
    calibration_scenarios,
    scenarios_needed,
)
from spin_dspy.optimizers.calls import CallCache
from spin_dspy.optimizers.evaluation import (
    Cuts,
    baseline_rows,
    cut_runs,
    gather,
    labelled_runs,
    uncut,
)
from spin_dspy.optimizers.examples import agents_of, fill_memory
from spin_dspy.optimizers.gate_training import fit_gate
from spin_dspy.optimizers.measures import cut_score, needless_steps, scenario_scores
from spin_dspy.optimizers.options import GATE, Options
from spin_dspy.optimizers.report import Compiled, Trial
from spin_dspy.optimizers.variants import critic_variants
from spin_dspy.program import Spin
from spin_dspy.saving import Origin
from spin_dspy.scorers.cascade import Rule
from spin_dspy.selection import Scorer

MOST_TEST_RUNS = 2000
CHANCE_AUC = 0.6  # a critic that ranks steps no better than this is not worth calibrating
STANDARD_ERRORS = 1.645  # a win must be by more than luck would give
BAND_TOPS = (0.5, 0.9, 0.99)  # gate scores from which a step is kept without asking the critic

logger = logging.getLogger(__name__)


def compile_critic(runs: Sequence[Run], base: Spin, options: Options, meter: Meter) -> Compiled:
    """Return the program that removes the most waste at the risk, with the evidence."""
    scoring = Scoring(options, meter)

    # 1. Split by scenario. Nothing of a test scenario reaches the program.
    splits = split_runs(runs, options)
    known = splits.train + splits.validation

    # 2. Fit the gate, and have each optimizer build its variant of the critic.
    spin = blank_program(splits, base, options)
    held_out_gate, known = fit_gate(spin, known, options.risk) if options.gate else (None, known)
    trials = [
        Trial(variant, changed(spin, critic=variant.module, origin=named(spin, variant.name)))
        for variant in critic_variants(splits.train, spin, options)
    ]

    # 3. Choose the best critic on the validation scenarios.
    best = choose_critic(trials, uncut(splits.validation), scoring)

    # 4. Calibrate each way to decide (gate, critic, both together), and take the best.
    program = best.program if best else spin
    useful = best is not None and (best.figures["validation_auc"] or 0) > CHANCE_AUC
    rules = calibrate_rules(program, held_out_gate, calibrating(known), useful, scoring)
    program = changed(program, rule=next(iter(rules.values())))

    # 5. Only now, score the test scenarios.
    compiled = Compiled(program, best.variant.name if best else GATE, trials, splits)
    test(compiled, rules, budget.shuffled_by_scenario(uncut(splits.test))[:MOST_TEST_RUNS], scoring)
    return compiled


@dataclass
class Scoring:
    """Cuts runs with any program, within the budget. No model call is paid for twice."""

    options: Options
    meter: Meter
    cache: CallCache = field(default_factory=CallCache)

    def cuts(self, program: Spin, runs: Sequence[Run]) -> Cuts:
        return cut_runs(program, runs, self.options.threads, self.cache)

    def affordable(self, programs: list[Spin], runs: Sequence[Run], share: float) -> list[Run]:
        def most_calls(run: Run) -> int:
            simulated = any(p.settings.simulate and not p.settings.stand_in for p in programs)
            return (len(programs) + simulated) * (len(run.steps) - 1)

        return budget.affordable(runs, most_calls, self.meter, share)


def changed(spin: Spin, **parts: Any) -> Spin:
    program = copy.copy(spin)
    for name, part in parts.items():
        setattr(program, name, part)
    return program


def named(spin: Spin, variant: str) -> Origin:
    return spin.origin.model_copy(update={"variant": variant})


# 1. Split


def split_runs(runs: Sequence[Run], options: Options) -> Splits:
    """60/20/20, or with no test scenarios if all are to be fitted."""
    train, validation, held_out = split(labelled_runs(runs))
    if not options.hold_out:
        train, held_out = train + held_out, []
    for part, some in (("training", train), ("validation", validation)):
        if options.variants and not any(len(run.steps) > 1 for run in some):
            raise InputError(f"no {part} scenario has a plan of two steps or more: add more logs")
    return Splits(train, validation, held_out)


# 2. Fit


def blank_program(splits: Splits, base: Spin, options: Options) -> Spin:
    """The base's planner, repair and simulator, with the logs' agents and memory."""
    known, mode = splits.train + splits.validation, options.simulator_mode
    spin = Spin(options.lm if options.variants else None)
    spin.planner, spin.repair, spin.simulator = base.planner, base.repair, base.simulator
    spin.agents = agents_of(known)
    spin.settings = Settings(
        simulate=mode != "off", stand_in=mode == "nearest", never_skip=base.settings.never_skip
    )
    simulator = base.simulator.state()
    inherited = {question_key(demo["query"]) for demo in (*simulator.demos, *simulator.pool)}
    if leaked := inherited & {question_key(run.query) for run in splits.test}:
        logger.warning("The base's simulator has demos from %d test scenarios.", len(leaked))
    spin.origin = Origin(
        model=ModelIdentity.of(options.lm),
        synthetic=any(run.synthetic for run in known),
        trained_on=sorted(inherited | {question_key(run.query) for run in known}),
    )
    if options.variants and mode != "off":
        spin.memory, spin.origin.memory_name = fill_memory(splits.train, options.memory)
    return spin


# 3. Choose


def choose_critic(trials: list[Trial], validation: list[Run], scoring: Scoring) -> Trial | None:
    """Each critic cuts the same plans alone. The best at its own best threshold wins."""
    runs = scoring.affordable([t.program for t in trials], validation, budget.VALIDATION_SHARE)
    for trial in trials:
        logger.info("Scoring %s on %d validation plans", trial.variant.name, len(runs))
        cuts = scoring.cuts(trial.program, runs)
        if runs and all(each.scores.abstained for each in cuts.selections):
            raise ModelError(f"no reply to the {trial.variant.name} critic was usable")
        score = max(cut_score(runs, each.kept) for each in cuts.sweep())
        trial.figures = {"validation_score": score, "validation_auc": cuts.auc}
    return max(trials, key=lambda t: [figure or 0 for figure in t.figures.values()], default=None)


# 4. Calibrate


def calibrate_rules(
    program: Spin, gate: Scorer | None, runs: list[Run], critic_is_useful: bool, scoring: Scoring
) -> dict[str, Rule]:
    """Each way to decide with its threshold at the risk, the winner first.

    `gate` scores each of the runs as if it had not been fitted to that scenario.
    """
    risk = scoring.options.risk

    def calibrated(rule: Rule, runs: list[Run]) -> tuple[Rule, Cuts]:
        # At a threshold of 0 no scorer stops early, so every step gets its score.
        every_score = rule.model_copy(update={"threshold": 0.0})
        cuts = scoring.cuts(changed(program, gate=gate, rule=every_score), runs)
        threshold = calibrate(runs, [each.lifted for each in cuts.selections], risk)
        return rule.model_copy(update={"threshold": threshold, "risk": risk}), cuts.at(threshold)

    if gate is None:
        runs = scoring.affordable([program], runs, budget.CALIBRATION_SHARE)
        if calibration_scenarios(runs) < scenarios_needed(risk):
            raise InputError(f"the budget cannot calibrate a risk of {risk:g}: raise --max-calls")
        return {"critic": calibrated(Rule(), runs)[0]}

    gate_rule, _ = calibrated(Rule(decider="gate"), runs)
    runs = scoring.affordable([program], runs, budget.CALIBRATION_SHARE)
    if not critic_is_useful or calibration_scenarios(runs) < scenarios_needed(risk):
        return {"gate": gate_rule}
    logger.info("Calibrating the critic on %d plans", len(runs))
    by_gate = scoring.cuts(changed(program, gate=gate, rule=gate_rule), runs)

    def gain(contender: tuple[Rule, Cuts]) -> float:
        return assured_gain(contender[1], by_gate, scoring.options.call_price)

    bands = [Rule(decider="cascade", low=gate_rule.threshold, high=top) for top in BAND_TOPS]
    contenders = {
        "gate": (gate_rule, by_gate),
        "critic": calibrated(Rule(), runs),
        "both": calibrated(Rule(decider="cascade", low=0, high=1), runs),
        "cascade": max((calibrated(rule, runs) for rule in bands), key=gain),
    }
    ranked = sorted(contenders, key=lambda name: -gain(contenders[name]))
    return {name: contenders[name][0] for name in ranked}


def assured_gain(new: Cuts, old: Cuts, call_price: float) -> float:
    """The gain in `cut_score`, less the price of the extra calls and a margin for luck."""
    gains = scenario_scores(new.runs, new.kept) - scenario_scores(old.runs, old.kept)
    waste = sum(len(needless_steps(run)) for run in new.runs) or 1
    price = call_price * (new.usage.calls - old.usage.calls) / waste
    return float(gains.sum() - price - STANDARD_ERRORS * np.std(gains) * len(gains) ** 0.5)


# 5. Test

ROW_NAMES = {
    "gate": "gate alone",
    "critic": "{}, calibrated",
    "cascade": "gate + {}",
    "both": "gate and {} agree",
}


def test(compiled: Compiled, rules: dict[str, Rule], held_out: list[Run], scoring: Scoring) -> None:
    """Fill in the table: each critic by its own word, each way to decide, and the baselines."""
    program, best = compiled.program, compiled.best_critic
    entries = {trial.variant.name: trial.program for trial in compiled.trials}
    if compiled.trials and program.settings.simulate:
        entries[f"{best}, no simulator"] = entries[best].with_settings(simulate=False)
    # The rules reuse the best critic's answers, but a calibrated one may ask about more prefixes.
    runs = scoring.affordable([*entries.values()], held_out, budget.TEST_SHARE)
    entries |= {ROW_NAMES[name].format(best): changed(program, rule=rules[name]) for name in rules}
    logger.info("Testing on %d plans", len(runs))
    cuts = {name: scoring.cuts(entry, runs) for name, entry in entries.items()} if runs else {}
    for trial in compiled.trials:
        trial.tested(cuts.get(trial.variant.name), scoring.cache.calls_of(trial.variant.module))
    if runs:
        compiled.table = [*(each.row(name) for name, each in cuts.items()), *baseline_rows(runs)]
        compiled.tested = runs
    # With no model calls to pay for, the evidence can rest on all the test runs.
    if evidence_runs := runs if program.asks_critic() else held_out:
        compiled.cuts = scoring.cuts(program, evidence_runs)
        compiled.evidence = gather(compiled.cuts)
