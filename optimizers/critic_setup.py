"""Everything that a critic's compile settles before its first model call."""

import hashlib
import logging
from dataclasses import dataclass

from threadpoolctl import threadpool_limits

from spin_dspy.data.runs import Run
from spin_dspy.data.splits import Splits, question_key
from spin_dspy.errors import InputError
from spin_dspy.lm.capabilities import capabilities
from spin_dspy.lm.identity import ModelIdentity
from spin_dspy.memory.store import Memory, logged_steps, open_memory
from spin_dspy.modules.settings import Settings
from spin_dspy.modules.stop_rule import StopRule
from spin_dspy.optimizers.budget import (
    CALIBRATION_SHARE,
    affordable,
    share_out,
    shuffled_by_scenario,
)
from spin_dspy.optimizers.calibration import calibrate, require_support, scenarios_needed
from spin_dspy.optimizers.cascade import no_gate
from spin_dspy.optimizers.evaluation import uncut
from spin_dspy.optimizers.gate_training import GateTrainer, output_gate_from
from spin_dspy.optimizers.lessons import agents_of
from spin_dspy.optimizers.options import Options
from spin_dspy.program import Spin
from spin_dspy.program_file import Origin

MOST_EMBEDDED_STEPS = 20_000  # they are saved in the program
MOST_TEST_RUNS = 2000

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workload:
    """The runs that the budget lets the critic see."""

    validation: list[Run]
    test: list[Run]
    calibration_prefixes: int
    calls_per_verdict: int
    calls_per_test_prefix: int

    def validation_at(self, calls_per_answer: float) -> list[Run]:
        """Fewer plans for a model that often needs a second try."""
        prefixes = sum(map(cut_points, self.validation))
        fewer = affordable(self.validation, cut_points, int(prefixes / calls_per_answer))
        return fewer if any(map(cut_points, fewer)) else self.validation

    def test_within(self, calls_left: int, calls_per_answer: float) -> list[Run]:
        """The test comes last, so it is what gives way once second tries have eaten the budget."""
        if calls_per_answer == 1:
            return self.test
        cost = self.calls_per_test_prefix * min(calls_per_answer * 1.1, 2)
        return affordable(self.test, cut_points, int(calls_left / cost))


def cut_points(run: Run) -> int:
    return len(run.steps) - 1


def simulator_mode(options: Options) -> str:
    return options.simulator or ("model" if capabilities(options.lm).reliable else "nearest")


def calibrating(runs: list[Run]) -> list[Run]:
    return [run for run in runs if run.covered_at and not run.already_cut]


def check_support(splits: Splits, options: Options) -> None:
    try:
        require_support(splits.train + splits.validation, options.risk)
    except InputError as error:
        if not splits.test or not 0 < options.risk < 1:
            raise
        raise InputError(
            f"{error} A fifth of the scenarios are held out for the test and do not count; "
            "--fit-all uses them too."
        ) from None


def held_out_runs(splits: Splits) -> list[Run]:
    return shuffled_by_scenario(uncut(splits.test))[:MOST_TEST_RUNS]


def plan_workload(splits: Splits, known: list[Run], options: Options) -> Workload:
    """`known` are the training and validation runs that have a gate score."""
    simulating = simulator_mode(options) == "model"
    ablating = simulator_mode(options) != "off"
    per_verdict = 1 + simulating
    calibration = int(CALIBRATION_SHARE * options.budget)
    if not options.gate:
        fewest = shuffled_by_scenario(calibrating(known))[: scenarios_needed(options.risk)]
        calibration = max(calibration, per_verdict * sum((r.covered_at or 1) - 1 for r in fewest))
    cost = len(options.variants) + simulating
    sizes = share_out(options, cost, cost + ablating, calibration)

    in_validation = {run.scenario for run in splits.validation}
    candidates = uncut([run for run in known if run.scenario in in_validation])
    validation = affordable(candidates, cut_points, sizes.validation)
    for part, runs in (("training", splits.train), ("validation", validation)):
        if not any(map(cut_points, runs)):
            raise InputError(f"no {part} scenario has a plan of two steps or more: add more logs")
    test = affordable(held_out_runs(splits), cut_points, sizes.test)
    return Workload(
        validation, test, sizes.calibration // per_verdict, per_verdict, cost + ablating
    )


def fill_memory(runs: list[Run], url: str | None) -> tuple[Memory, str | None]:
    """In Postgres a memory is named by its content, so a later compile cannot change it."""
    steps = logged_steps(shuffled_by_scenario(runs))
    name = hashlib.sha256(b"".join(sorted(step.digest() for step in steps))).hexdigest()[:16]
    memory = open_memory(url, name)
    memory.add(steps if url else steps[:MOST_EMBEDDED_STEPS])
    return memory, name if url and steps else None


def new_program(splits: Splits, base: Spin, options: Options) -> Spin:
    """A program with the base's planner, repair and simulator, and nothing learned yet."""
    known = splits.train + splits.validation
    spin = Spin(options.lm if options.variants else None)
    spin.drafter, spin.stopper.simulator = base.drafter, base.stopper.simulator
    spin.agents = agents_of(known)
    mode = simulator_mode(options)
    spin.settings = Settings(
        simulate=mode != "off", stand_in=mode == "nearest", never_skip=base.settings.never_skip
    )
    simulator = base.stopper.simulator.state()
    inherited = {question_key(demo["query"]) for demo in (*simulator.demos, *simulator.pool)}
    if leaked := inherited & {question_key(run.query) for run in splits.test}:
        logger.warning("The base's simulator has demos from %d test scenarios.", len(leaked))
    spin.origin = Origin(
        model=ModelIdentity.of(options.lm),
        synthetic=any(run.synthetic for run in known),
        trained_on=sorted(inherited | {question_key(run.query) for run in known}),
    )
    if options.variants and mode != "off":
        spin.stopper.memory, spin.origin.memory_name = fill_memory(splits.train, options.memory)
    return spin


def add_gate(spin: Spin, known: list[Run], options: Options) -> list[tuple[Run, list[float]]]:
    """Fit and calibrate the gate. Return runs with scores from gates that did not see them."""
    if not options.gate:
        return list(zip(known, no_gate(known), strict=True))
    logger.info("Training the gate")
    # The matrices are small, and BLAS threads that wait on a busy core slow this many times over.
    with threadpool_limits(1):
        trainer = GateTrainer(known)
        scored = trainer.out_of_fold()
        spin.stopper.gate = trainer.fit()
        spin.stopper.output_gate = output_gate_from(scored, cut_risk=options.risk)
    scores = [each.trusted_scores for each in scored]
    threshold = calibrate(trainer.runs, scores, options.risk)
    spin.stopper.rule = StopRule(threshold=threshold, risk=options.risk)
    return list(zip(trainer.runs, scores, strict=True))
