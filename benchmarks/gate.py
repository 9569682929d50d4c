"""How well the gate cuts plans that it has not seen, and whether the risk holds.

    python benchmarks/gate.py [--seeds 5] [--shared ../shared]

The scorer, the check for unfamiliar queries and the threshold are all fitted inside each fold.
"""

import json
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import mean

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
    spread,
)

from spin_dspy.cli.output import note, percent, print_table, say
from spin_dspy.data.logs import read_logs
from spin_dspy.data.runs import Run
from spin_dspy.optimizers.gate_training import GateTrainer, Scored, score
from spin_dspy.optimizers.measures import auc, baselines, intervals
from spin_dspy.plan.mend import mend
from spin_dspy.plan.problems import InvalidPlan
from spin_dspy.plan.steps import Step
from spin_dspy.scorers.linear.gate import Gate

RISKS = (0.02, 0.05, 0.10)
SPLITS = 200
CALIBRATION_SHARE = 0.8

Cut = Callable[[Gate, float, Run], int]


def threshold_from(scored: Sequence[Scored], risk: float = RISK) -> float:
    return calibrate([each.run for each in scored], [each.trusted_scores for each in scored], risk)


def keep(gate: Gate, threshold: float, query: str, steps: Sequence[Step]) -> int:
    if gate.unfamiliar(query, steps):
        return len(steps)
    return kept_steps(gate.scores(query, steps), threshold)


def as_logged(gate: Gate, threshold: float, run: Run) -> int:
    return keep(gate, threshold, run.query, run.steps)


def tasks_alone(gate: Gate, threshold: float, run: Run) -> int:
    """As from another planner: no dependencies, no expected outputs and other agent names."""
    steps = [Step(number=s.number, task=s.task, agent=f"my {s.agent}") for s in run.steps]
    return keep(gate, threshold, run.query, steps)


def after_mend(shared: Path, gate: Gate, threshold: float, run: Run) -> int:
    """As `Spin` cuts a draft. The number of steps left is held against the logged plan's label.

    `mend` drops repeats and may keep a later copy of a plan, so step numbers would not compare.
    """
    try:
        steps = mend(plan_file(shared, run).read_text("utf-8")).steps
    except InvalidPlan:
        return len(run.steps)
    return keep(gate, threshold, run.query, steps)


def plan_file(shared: Path, run: Run) -> Path:
    arm, name = Path(run.name).parts[-2:]
    if run.executed:
        name = f"{arm.removeprefix('[BASE]')}_{name.removesuffix('_trajectory.json')}_plan.txt"
    return shared / "assetopsbench" / "plan" / arm / name


def cuts(folds: Sequence[Fold], runs: Sequence[Run], cut: Cut = as_logged) -> list[int]:
    """Cut each run with the gate and threshold of the fold that held its scenario out."""
    fitted: dict[str, tuple[Gate, float]] = {}
    for fold in folds:
        fitted |= dict.fromkeys(fold.held_out, (fold.gate, threshold_from(fold.calibration)))
    return [cut(*fitted[run.scenario], run) for run in runs]


def held_out_scores(fold: Fold, runs: Sequence[Run]) -> list[Scored]:
    return [score(fold.gate, run) for run in runs if run.scenario in fold.held_out]


def loss(scored: Sequence[Scored], threshold: float) -> float:
    """The mean over scenarios of the share of their runs that are stopped prematurely."""
    by_scenario = defaultdict(list)
    for each in scored:
        if each.run.covered_at:
            kept = kept_steps(each.trusted_scores, threshold)
            by_scenario[each.run.scenario].append(kept < each.run.covered_at)
    return mean(map(mean, by_scenario.values()))


def report_benchmark(shared: Path, runs: list[Run], seeds: list[list[Fold]]) -> None:
    rules: dict[str, Cut] = {
        "gate": as_logged,
        "gate, after mend": partial(after_mend, shared),
        "gate, tasks alone": tasks_alone,
    }
    kept = {name: [cuts(folds, runs, cut) for folds in seeds] for name, cut in rules.items()}
    kept |= {name: [[*map(len, fixed)]] for name, fixed in baselines(runs).items()}
    rows = {name: [measure(runs, each) for each in by_seed] for name, by_seed in kept.items()}
    print_measures(f"The benchmark: {len(runs)} full plans, risk {RISK}", rows)
    for name, (low, high) in intervals(runs, [range(1, k + 1) for k in kept["gate"][0]]).items():
        first = getattr(rows["gate"][0], name)
        say(f"first seed, {name}: {percent(first)}, 95% interval {percent(low)} to {percent(high)}")
    sources = sorted({run.source for run in runs})
    by_source = {source: [run for run in runs if run.source == source] for source in sources}
    print_measures(
        "By planner",
        {name: [measure(some, cuts(f, some)) for f in seeds] for name, some in by_source.items()},
    )


def report_risk(runs: list[Run], seeds: list[list[Fold]]) -> None:
    tested = [[(fold, held_out_scores(fold, runs)) for fold in folds] for folds in seeds]
    scored = [[each for _, scores in folds for each in scores] for folds in tested]
    areas = [
        auc([s.run for s in each], [[1, *(1 - c for c in s.scores)] for s in each]) or 0
        for each in scored
    ]
    say(f"AUC {mean(areas):.3f} ({min(areas):.3f}-{max(areas):.3f})")
    say(f"called unfamiliar: {spread([mean(s.unfamiliar for s in each) for each in scored])}")

    shuffler = random.Random(0)
    scenarios = sorted({run.scenario for run in runs})
    splits = []
    for number in range(SPLITS):
        chosen = set(shuffler.sample(scenarios, int(CALIBRATION_SHARE * len(scenarios))))
        pool = scored[number % len(scored)]
        calibration = [each for each in pool if each.run.scenario in chosen]
        splits.append((calibration, [each for each in pool if each.run.scenario not in chosen]))
    refitted = [(fold.calibration, scores) for folds in tested for fold, scores in folds]
    rows = [
        [
            risk,
            *(
                f"{mean(loss(test, threshold_from(known, risk)) for known, test in pairs):.4f}"
                for pairs in (splits, refitted)
            ),
        ]
        for risk in RISKS
    ]
    columns = [f"{SPLITS} splits of out-of-fold scores", f"{len(refitted)} splits, all refitted"]
    print_table("Mean loss on held-out scenarios", ["risk", *columns], rows)


def report_paper_critic(shared: Path, seeds: list[list[Fold]]) -> None:
    labels = shared / "labels" / "paper_critic.jsonl"
    rows = [json.loads(line) for line in labels.read_text("utf-8").splitlines()]
    logged = read_logs(shared / "assetopsbench" / "plan" / "[SPIN]Model_16", labels).runs
    runs = [next(run for run in logged if run.name.endswith(row["run"])) for row in rows]
    print_measures(
        f"The {len(runs)} plans that the paper's critic judged",
        {
            "gate": [measure(runs, cuts(folds, runs)) for folds in seeds],
            "the paper's critic": [measure(runs, [row["paper_kept"] for row in rows])],
        },
    )


def report_new_domain(shared: Path, trainer: GateTrainer) -> None:
    logs = read_logs(shared / "smartgrid" / "plan_execute", shared / "labels" / "smartgrid.jsonl")
    gate, threshold = trainer.fit(), threshold_from(trainer.out_of_fold())
    scored = [score(gate, run) for run in logs.runs if run.label]
    runs = [each.run for each in scored]
    kept = {
        "gate": [kept_steps(each.trusted_scores, threshold) for each in scored],
        "gate, check off": [kept_steps(each.scores, threshold) for each in scored],
    }
    rows = {name: [measure(runs, each)] for name, each in kept.items()}
    print_measures(f"A new domain: {len(runs)} transformer plans", rows)
    covered = sum(run.covered_at is not None for run in runs)
    say(f"{covered} have a covered_at; {sum(s.unfamiliar for s in scored)} are called unfamiliar")


def main() -> None:
    arguments = options(__doc__)
    runs = read_logs(arguments.shared / "assetopsbench").runs
    trainer = GateTrainer(runs)
    seeds = []
    for seed in range(arguments.seeds):
        note(f"fitting the folds of seed {seed + 1} of {arguments.seeds}")
        seeds.append(list(outer_folds(trainer, {run.scenario for run in runs}, seed)))
    full_plans = list(filter(is_full_plan, runs))
    report_benchmark(arguments.shared, full_plans, seeds)
    report_risk(full_plans, seeds)
    report_paper_critic(arguments.shared, seeds)
    report_new_domain(arguments.shared, trainer)


if __name__ == "__main__":
    main()
