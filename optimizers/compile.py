"""Compiling the critic, in five steps: split, fit, choose, calibrate, test.

The result is a gate, a critic, and a rule that says which of them decides and at what threshold.
The risk is the share of plans that may lose a needed step, with each scenario weighing the same.
Every figure comes from the very program that would be saved, through `cut_runs`.
"""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import dspy

from spin_dspy.data.runs import Run
from spin_dspy.data.splits import Splits, question_key, split
from spin_dspy.errors import InputError, ModelError
from spin_dspy.lm.identity import ModelIdentity
from spin_dspy.lm.usage import Meter
from spin_dspy.modules.plan_critic import PlanCritic
from spin_dspy.modules.prompted import Prompted
from spin_dspy.modules.settings import Settings
from spin_dspy.optimizers import budget
from spin_dspy.optimizers.adaptation import adapt
from spin_dspy.optimizers.calibration import calibrate, calibrating, certifiable_risk, tighten
from spin_dspy.optimizers.calls import CallCache
from spin_dspy.optimizers.critics import critic_variants
from spin_dspy.optimizers.evaluation import (
    Cuts,
    assured_gain,
    baseline_rows,
    cut_runs,
    gather,
    labelled_runs,
    uncut,
    warn_of_failures,
)
from spin_dspy.optimizers.examples import agents_of, fill_memory
from spin_dspy.optimizers.measures import cut_score, measure
from spin_dspy.optimizers.options import GATE, Options
from spin_dspy.optimizers.report import Compiled, Trial
from spin_dspy.optimizers.variants import Variant
from spin_dspy.program import Spin
from spin_dspy.saving import Origin
from spin_dspy.scorers.cascade import Rule
from spin_dspy.scorers.critics import judges_prefixes, prompt_digest
from spin_dspy.scorers.encoder import load_encoder
from spin_dspy.scorers.general import GeneralGate

MOST_RUNS = 2000  # to fit and calibrate on, and again to test on
MOST_COMPARED = 100  # plans on which every critic is paid for, in validation and again in the test
FIRST_ROUND = 15  # validation plans, after which a clearly losing critic is dropped
BAND_TOPS = (0.5, 0.9, 0.99)  # gate scores from which a step is kept without asking the critic
ASK_EVERYTHING = 1e-12  # at this threshold no scorer stops early, so every step gets its score
# These settings decide what is measured. The others, such as shadow, come from the base.
SET_BY_COMPILING = {"simulate", "stand_in", "use_memory", "criticise", "use_gate", "ask_critic"}

logger = logging.getLogger(__name__)


def compile_critic(runs: Sequence[Run], base: Spin, options: Options, meter: Meter) -> Compiled:
    """Return the program that removes the most waste at the risk, with the evidence."""
    scoring = Scoring(options, meter)

    # 1. Split by scenario. Nothing is fitted to a test scenario.
    splits = split_runs(runs, options)
    spin = blank_program(splits, base, options)
    known = unseen_by_gate(spin, splits.train + splits.validation)

    # 2. Fit: adapt the gate to the logs, and have each optimizer tune the critic's prompt.
    held_out_gate = None
    if isinstance(spin.gate, GeneralGate):
        logger.info("Fitting the gate to %d plans", len(known))
        spin.gate, held_out_gate = adapt(spin.gate, known, options.risk)
    trials = fit_critics(spin, splits, options)

    # 3. Choose the best critic on the validation scenarios.
    best = choose_critic(trials, uncut(splits.validation), scoring)

    # 4. Calibrate each way to decide (gate, critic, both, cascade), and take the best.
    program = best.program if best else spin
    rules = calibrate_rules(changed(program, gate=held_out_gate), best, known, scoring)
    program = changed(program, rule=next(iter(rules.values())))

    # 5. Only now, test on the scenarios that were held out.
    compiled = Compiled(program, best.variant.name if best else GATE, trials, splits, options)
    score_on_test(compiled, rules, unseen_by_gate(spin, uncut(splits.test)), scoring)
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
        """As many of the runs as that share of the remaining calls lets all the programs cut."""
        by_prefix = sum(judges_prefixes(program.critic) for program in programs)
        simulated = any(p.settings.simulate and not p.settings.stand_in for p in programs)

        def most_calls(run: Run) -> int:
            prefixes = len(run.steps) - 1
            whole = len(programs) - by_prefix
            return prefixes and whole + prefixes * by_prefix + (prefixes + bool(whole)) * simulated

        return budget.affordable(runs, most_calls, self.meter, share)


def changed(spin: Spin, **parts: Any) -> Spin:
    program = copy.copy(spin)
    for name, part in parts.items():
        setattr(program, name, part)
    return program


# 1. Split


def split_runs(runs: Sequence[Run], options: Options) -> Splits:
    """60/20/20, or with no test scenarios if all are to be fitted."""
    train, validation, test = split(labelled_runs(runs))
    return (
        Splits(train, validation, test)
        if options.hold_out
        else Splits(train + test, validation, [])
    )


def unseen_by_gate(spin: Spin, runs: list[Run]) -> list[Run]:
    """A gate scores the questions that it was trained on too well to calibrate or be tested."""
    if isinstance(spin.gate, GeneralGate):
        seen = {run.scenario for run in runs if spin.gate.encoder.was_trained_on(run.query)}
        if seen:
            logger.info("%d scenarios are left out: the gate was trained on them", len(seen))
        runs = [run for run in runs if run.scenario not in seen]
    return budget.shuffled_by_scenario(runs)[:MOST_RUNS]


def blank_program(splits: Splits, base: Spin, options: Options) -> Spin:
    """The base's planner, repair and simulator, with the gate and the logs' agents and memory."""
    known, mode = splits.train + splits.validation, options.simulator_mode
    spin = Spin(options.lm if options.uses_model else None)
    spin.planner, spin.repair, spin.simulator = base.planner, base.repair, base.simulator
    spin.critic, spin.agents = PlanCritic(), agents_of(known)
    if options.gate:
        spin.gate = GeneralGate.of(options.gate_folder)
    carried = base.settings.model_dump(exclude=SET_BY_COMPILING)
    spin.settings = Settings(**carried, simulate=mode != "off", stand_in=mode == "nearest")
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


# 2. Fit


def fit_critics(spin: Spin, splits: Splits, options: Options) -> list[Trial]:
    """A program for each variant of the critic, in which that critic decides alone."""
    if not options.uses_model:
        return []
    if not all(any(len(run.steps) > 1 for run in part) for part in splits[:2]):
        too_few = "too few scenarios have a plan of two steps or more to compare critics"
        if not options.gate:
            raise InputError(f"{too_few}: add more logs")
        logger.warning("%s, so the gate decides", too_few)
        return []

    def trial(variant: Variant) -> Trial:
        origin = spin.origin.model_copy(update={"variant": variant.name})
        program = changed(spin, critic=variant.module, origin=origin)
        # The plan critic is there to cost one call, so it gets predictions only on request.
        if not judges_prefixes(variant.module) and not options.simulator:
            program = program.with_settings(simulate=False)
        return Trial(variant, program)

    return [trial(variant) for variant in critic_variants(splits.train, spin.memory, options)]


# 3. Choose


def choose_critic(trials: list[Trial], validation: list[Run], scoring: Scoring) -> Trial | None:
    """Each critic cuts the same plans alone. The best, at its own best threshold, wins."""
    if not trials:
        return None

    def compare(runs: list[Run]) -> list[tuple[Trial, Cuts]]:
        """The critics that are still in, the best first."""
        scored = []
        for trial in (trial for trial in trials if not trial.dropped):
            logger.info("Scoring %s on %d validation plans", trial.variant.name, len(runs))
            cuts = scoring.cuts(trial.program, runs)
            best = max(cuts.sweep(), key=lambda each: cut_score(runs, each.kept))
            trial.validated(cut_score(runs, best.kept), cuts)
            scored.append((trial, best))
        return sorted(scored, key=lambda pair: pair[0].rank, reverse=True)

    programs = [trial.program for trial in trials]
    first = scoring.affordable(programs, validation, budget.VALIDATION_SHARE)[:FIRST_ROUND]
    (_, leader), *others = first_round = compare(first)
    if all(trial.failure for trial in trials):
        name, cause = trials[0].variant.name, trials[0].failure
        raise ModelError(f"no critic gave a usable answer. For {name}: {cause}")
    for trial, cuts in first_round:
        warn_of_failures(trial.variant.name, cuts)
    for trial, cuts in others:
        if trial.failure or assured_gain(leader, cuts, scoring.options.call_price) > 0:
            logger.info("Dropped %s, which clearly loses", trial.variant.name)
            trial.dropped = True
    programs = [trial.program for trial in trials if not trial.dropped]
    # A budget that cut the first round short is better spent on calibrating and testing.
    if len(programs) == 1 or len(first) < FIRST_ROUND:
        return first_round[0][0]
    rest = budget.shuffled_by_scenario(validation)[len(first) : MOST_COMPARED]
    return compare(first + scoring.affordable(programs, rest, budget.VALIDATION_SHARE / 2))[0][0]


# 4. Calibrate


def calibrate_rules(
    program: Spin, best: Trial | None, known: list[Run], scoring: Scoring
) -> dict[str, Rule]:
    """Each way to decide, with its threshold at the risk. The winner comes first.

    `program`'s gate scores each known run as if it had not been fitted to that scenario.
    """
    options, runs = scoring.options, calibrating(known)
    risk = certifiable_risk(runs, options.risk)

    def scored(rule: Rule, runs: list[Run]) -> Cuts:
        return scoring.cuts(changed(program, rule=rule.at(ASK_EVERYTHING)), runs)

    def calibrated(rule: Rule) -> tuple[Rule, Cuts]:
        cuts = scored(rule, runs)
        threshold = calibrate(runs, cuts.lifted, risk) if risk else 0.0
        return rule.at(threshold, risk), cuts.at(threshold)

    # The gate alone is the one to beat. Too few scenarios can only make it stricter than shipped.
    contenders: dict[str, tuple[Rule, Cuts]] = {}
    alone = Rule(decider="gate")
    if options.gate:
        alone, cuts = calibrated(alone)
        if risk != options.risk:
            shipped = load_encoder(options.gate_folder).threshold
            alone = alone.at(tighten(runs, cuts.lifted, shipped), risk)
        contenders["gate"] = (alone, cuts.at(alone.threshold))

    if best and (not options.gate or best.beats_chance):
        runs = scoring.affordable([program], outside_demos(best, runs), budget.CALIBRATION_SHARE)
        if risk and certifiable_risk(runs, risk) == risk:
            logger.info("Calibrating %s on %d plans", best.variant.name, len(runs))
            asking = Rule(gate_threshold=alone.threshold, prompt=prompt_digest(program.critic))
            contenders["critic"] = calibrated(asking)
        elif options.gate:
            logger.warning("No critic can decide: calibrating one needs more calls or scenarios.")
        else:
            raise InputError("the critic cannot be calibrated: raise --max-calls, or add logs")

    if len(contenders) == 2:
        by_gate = scored(alone, runs).at(alone.threshold)

        def gain(contender: tuple[Rule, Cuts]) -> float:
            return assured_gain(contender[1], by_gate, options.call_price)

        bands = [asking.cascade(low, top) for top in BAND_TOPS for low in (0, alone.threshold)]
        contenders["gate"] = (alone, by_gate)
        contenders["both"] = calibrated(asking.cascade(0, 1))  # skips only what both would skip
        contenders["cascade"] = max(map(calibrated, bands), key=gain)
        contenders = dict(sorted(contenders.items(), key=lambda item: -gain(item[1])))

    _, cuts = next(iter(contenders.values()))
    if cuts.runs and not measure(cuts.runs, cuts.kept).steps_saved:
        logger.warning("This program saves nothing: it can skip no step of these logs at the risk.")
    return {name: rule for name, (rule, _) in contenders.items()}


def outside_demos(best: Trial, runs: list[Run]) -> list[Run]:
    """Our critics hide a run's own scenario from their demos. A user's module cannot."""
    module: dspy.Module = best.variant.module
    shown = {demo.get("query") for each in module.predictors() for demo in each.demos}
    return runs if isinstance(module, Prompted) else [r for r in runs if r.query not in shown]


# 5. Test

ROW_NAMES = {
    "gate": "gate alone",
    "critic": "{}, calibrated",
    "cascade": "gate + {}",
    "both": "gate and {} agree",
}


def score_on_test(
    compiled: Compiled, rules: dict[str, Rule], held_out: list[Run], scoring: Scoring
) -> None:
    """Fill in the table: each critic by its own word, each way to decide, and the baselines."""
    program, best, compiled.contenders = compiled.program, compiled.best, list(rules)
    entries = {trial.variant.name: trial.program for trial in compiled.trials if not trial.dropped}
    if entries and program.settings.simulate:
        entries[f"{best}, no simulator"] = entries[best].with_settings(simulate=False)
    runs = scoring.affordable([*entries.values()], held_out, budget.TEST_SHARE)
    runs = runs[:MOST_COMPARED] if entries else runs
    entries |= {ROW_NAMES[name].format(best): changed(program, rule=rules[name]) for name in rules}
    logger.info("Testing on %d plans", len(runs))
    cuts = {name: scoring.cuts(entry, runs) for name, entry in entries.items()} if runs else {}
    compiled.compared = cuts
    for trial in compiled.trials:
        trial.tested(cuts.get(trial.variant.name), scoring.cache.calls_of(trial.variant.module))
    if runs:
        compiled.table = [*(each.row(name) for name, each in cuts.items()), *baseline_rows(runs)]
        compiled.tested, compiled.chosen_row = runs, ROW_NAMES[next(iter(rules))].format(best)
    # With no model calls to pay for, the evidence can rest on all the test runs.
    if evidence_runs := runs if program.asks_critic() else held_out:
        compiled.cuts = scoring.cuts(program, evidence_runs)
        compiled.evidence = gather(compiled.cuts)
