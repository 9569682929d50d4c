"""What the gate's two benchmarks share: their options, the real logs and the outer folds."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from spin_dspy.cli.output import percent, print_table
from spin_dspy.data.runs import Run
from spin_dspy.data.splits import fold_of
from spin_dspy.optimizers import calibration, measures
from spin_dspy.optimizers.gate_training import FOLDS, GateTrainer, Scored
from spin_dspy.optimizers.measures import NAMES, Measures
from spin_dspy.scorers.linear.gate import Gate
from spin_dspy.selection import lift

RISK = 0.02


class Fold(NamedTuple):
    """A gate, and the scores to calibrate it on. Neither has seen the `held_out` scenarios."""

    held_out: set[str]
    gate: Gate
    calibration: list[Scored]


def options(description: str | None) -> argparse.Namespace:
    """Read the command line. Where the real logs are absent, say so and exit."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--shared", type=Path, default=Path(__file__).parents[2] / "shared")
    parser.add_argument("--seeds", type=int, default=5, help="ways to deal scenarios into folds")
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be 1 or more")
    if not (arguments.shared / "assetopsbench").is_dir():
        parser.exit(0, f"skipped: the real logs are not in {arguments.shared}\n")
    return arguments


def outer_folds(trainer: GateTrainer, scenarios: set[str], seed: int) -> Iterator[Fold]:
    for fold in range(FOLDS):
        held_out = {name for name in scenarios if fold_of(name, FOLDS, seed) == fold}
        yield Fold(held_out, trainer.fit(held_out), trainer.out_of_fold(held_out))


def kept_steps(covers: Sequence[float], threshold: float) -> int:
    return next((k for k, score in enumerate(covers, 1) if score >= threshold), len(covers) + 1)


def measure(runs: Sequence[Run], kept: Sequence[int]) -> Measures:
    return measures.measure(runs, [range(1, count + 1) for count in kept])


def calibrate(runs: Sequence[Run], covers: Sequence[Sequence[float]], risk: float) -> float:
    pairs = zip(runs, covers, strict=True)
    lifted = [lift(run.steps, [1, *(1 - score for score in row)]) for run, row in pairs]
    return 1 - calibration.calibrate(runs, lifted, risk) + 1e-9


def is_full_plan(run: Run) -> bool:
    return run.label is not None and not run.already_cut


def print_measures(title: str, rows: Mapping[str, Sequence[Measures]]) -> None:
    """Print each rule's mean over the seeds, with the lowest and highest where they differ."""
    table = [
        [rule, *map(spread, zip(*map(astuple, by_seed), strict=True))]
        for rule, by_seed in rows.items()
    ]
    print_table(title, ["rule", *(name.replace("_", " ") for name in NAMES)], table)


def spread(shares: Sequence[float | None]) -> str:
    known = [share for share in shares if share is not None]
    if len(set(known)) <= 1:
        return percent(shares[0])
    return f"{percent(mean(known))} ({100 * min(known):.1f}-{100 * max(known):.1f})"
