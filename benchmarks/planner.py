"""The embedded model's first plan, before and after compiling, on the synthetic sample."""

import argparse
from pathlib import Path
from statistics import fmean

import spin_dspy
from spin_dspy.cli.output import percent, print_table
from spin_dspy.data.logs import read_logs
from spin_dspy.data.sample import SAMPLE
from spin_dspy.data.splits import split
from spin_dspy.lm.models import choose_model, using
from spin_dspy.modules.planner import Planner
from spin_dspy.optimizers.lessons import planner_examples
from spin_dspy.optimizers.metrics import plan_measures

MEASURES = ("valid", "valid_or_mendable", "covers")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="from `compile --module planner` on the sample")
    parser.add_argument("--queries", type=int, default=20)
    arguments = parser.parse_args()
    spin = spin_dspy.load(arguments.program)
    examples = planner_examples(split(read_logs([SAMPLE]).runs).test, spin.agents)
    examples = examples[: arguments.queries]
    rows = []
    with using(choose_model(cache=True)):
        for constrained in (True, False):
            for name, planner in (("before", Planner()), ("after", spin.drafter.planner)):
                planner.constrained = constrained
                found = [plan_measures(each, planner(**each.inputs())) for each in examples]
                shares = [percent(fmean(row[m] for row in found), 0) for m in MEASURES]
                rows.append([name, "held to the format" if constrained else "free", *shares])
    title = f"{len(examples)} test queries (synthetic)"
    print_table(title, ["compiling", "decoding", *MEASURES], rows)


if __name__ == "__main__":
    main()
