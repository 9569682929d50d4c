"""Replay the logged BASE runs with their outputs revealed step by step.

    python benchmarks/replay.py [--seeds 5] [--shared ../shared]

Both gates and all thresholds are fitted inside each fold, and no step's review is visible.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gate_folds import (
    RISK,
    Fold,
    calibrate,
    is_full_plan,
    kept_steps,
    measure,
    options,
    outer_folds,
    print_measures,
)

from spin_dspy.cli.output import note, say
from spin_dspy.data.logs import read_logs
from spin_dspy.data.runs import Run
from spin_dspy.modules.misses import looks_like_a_miss
from spin_dspy.optimizers.gate_training import GateTrainer, output_gate_from, score
from spin_dspy.program import Spin
from spin_dspy.scorers.cascade import Rule
from spin_dspy.scorers.linear.gate import Gate
from spin_dspy.scorers.linear.outputs import OutputGate


class Program(NamedTuple):
    gate: Gate
    threshold: float
    outputs: OutputGate


def program_of(fold: Fold) -> Program:
    scored = fold.calibration
    outputs = output_gate_from(scored, cut_risk=RISK)
    if outputs is None:
        raise SystemExit("too few runs have an answered_at")
    threshold = calibrate([s.run for s in scored], [s.trusted_scores for s in scored], RISK)
    return Program(fold.gate, threshold, outputs)


def without_reviews(run: Run) -> Run:
    """In these logs a step's grade, state and error all come from its review."""
    if not run.executed:
        return run
    hidden = {"grade": None, "error": None, "state": "done"}
    return replace(run, steps=[step.model_copy(update=hidden) for step in run.steps])


def plan_cut(program: Program, run: Run) -> int:
    return kept_steps(score(program.gate, run).trusted_scores, program.threshold)


def as_spin(program: Program) -> Spin:
    spin = Spin()
    spin.gate, spin.output_gate = program.gate, program.outputs
    spin.rule = Rule(decider="gate", threshold=1 - program.threshold)
    return spin


def spin_run(program: Program, run: Run) -> int:
    """The plan is cut, `review` may stop sooner, and `should_go_on` may go on past the cut."""
    cut, spin = plan_cut(program, run), as_spin(program)
    for done in range(1, len(run.steps)):
        seen = (run.query, run.steps, run.steps[:done])
        if spin.review(*seen).stop or (done >= cut and not spin.should_go_on(*seen)):
            return done
    return len(run.steps)


def should_stop(program: Program, run: Run) -> int:
    """A user's own executor asks after each step of the whole plan."""
    spin = as_spin(program)
    for done in range(1, len(run.steps)):
        if spin.should_stop(run.query, run.steps, run.steps[:done]):
            return done
    return len(run.steps)


def on_after_every_miss(program: Program, run: Run) -> int:
    cut = plan_cut(program, run)
    return len(run.steps) if looks_like_a_miss(run.steps[cut - 1]) else cut


POLICIES: dict[str, Callable[[Program, Run], int]] = {
    "Spin.run": spin_run,
    "should_stop": should_stop,
    "the plan's cut alone": plan_cut,
    "go on after every miss": on_after_every_miss,
}


def main() -> None:
    arguments = options(__doc__)
    runs = [without_reviews(run) for run in read_logs(arguments.shared / "assetopsbench").runs]
    replayed = [run for run in runs if is_full_plan(run) and run.executed]
    trainer = GateTrainer(runs)
    rows = defaultdict(list)
    for seed in range(arguments.seeds):
        note(f"fitting the folds of seed {seed + 1} of {arguments.seeds}")
        programs: dict[str, Program] = {}
        for fold in outer_folds(trainer, {run.scenario for run in runs}, seed):
            programs |= dict.fromkeys(fold.held_out, program_of(fold))
        for name, policy in POLICIES.items():
            kept = [policy(programs[run.scenario], run) for run in replayed]
            rows[name].append(measure(replayed, kept))
    answers = sum(run.answered_at is not None for run in replayed)
    print_measures(f"{len(replayed)} replayed runs, {answers} with an answer", rows)
    for name, by_seed in rows.items():
        lost = [round((measures.answers_lost or 0) * answers) for measures in by_seed]
        say(f"{name}: answers lost with each seed {lost}")


if __name__ == "__main__":
    main()
