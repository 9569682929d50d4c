"""What the shipped program saves and loses on plans that its gate was not trained on.

    python benchmarks/gate.py [--part development] [--shared ../shared]
    python benchmarks/gate.py --lm granite --api-base http://127.0.0.1:8080/v1

Each plan goes through `spin(query=..., draft=...)`. With `--lm`, a mix of the plans goes through
the shipped program with that model as its critic, and its replies are cached.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

import spin_dspy
from spin_dspy.cli.options import add_model_arguments, model_from
from spin_dspy.cli.output import percent, print_table
from spin_dspy.data.sample import SAMPLE
from spin_dspy.lm.usage import metered
from spin_dspy.optimizers.budget import in_turn
from spin_dspy.optimizers.training.scoring import Tally, measurable, row_of
from spin_dspy.optimizers.training.sets import Case, read_cases

SAMPLE_RISK = 0.05  # looser than the default, so that the compiled threshold is high
MIXED_PLANS = 66
MIXED_ROWS = (
    "AssetOpsBench",
    "Fresh queries",
    "Indirect wording",
    "Safeguards",
    "Transformer plans",
    "TaskBench",
)


@dataclass
class Row:
    tally: Tally = field(default_factory=Tally)
    scenarios: set[str] = field(default_factory=set)
    unread: int = 0  # the gate abstained, or the draft was refused
    calls: int = 0

    def add(self, spin: spin_dspy.Spin, case: Case, draft: Any, context: str) -> None:
        kept, is_unread = {step.number for step in case.steps}, True
        try:
            with metered() as meter:
                result = spin(query=case.query, draft=draft, context=context)
        except spin_dspy.InvalidPlan:
            pass
        else:
            kept = {step.number for step in result.steps}
            is_unread = any(verdict.by == "unfamiliar" for verdict in result.verdicts)
            self.calls += meter.usage.calls
        self.tally.add(case, kept)
        self.scenarios.add(case.scenario)
        self.unread += is_unread

    def cells(self) -> list[str | None]:
        tally = self.tally
        return [
            f"{tally.plans} ({len(self.scenarios)})",
            percent(tally.waste_removed),
            f"{tally.premature} ({percent(tally.premature / tally.plans)})",
            str(self.unread),
            str(self.calls),
        ]


def calls_for(
    case: Case, shipped: spin_dspy.Spin, compiled: spin_dspy.Spin
) -> Iterator[tuple[str, spin_dspy.Spin, Any, str]]:
    """Each way in which this plan is put to a program: the row, the program, draft and context."""
    name, steps = row_of(case), list(case.steps)
    if name == "Fresh queries":
        name += ", plant" if case.group in ("plant", "") else ", other domains"
    yield name, shipped, steps, case.context
    if name == "Safeguards":
        yield f"{name}, as lists", shipped, [step.task for step in steps], ""
        yield f"{name}, compiled on the sample", compiled, steps, ""
    if name == "Indirect wording":
        yield f"{name}, with no context", shipped, steps, ""


def gate_rows(cases: Sequence[Case]) -> dict[str, Row]:
    shipped = spin_dspy.load().with_settings(repairs=0)
    compiled = spin_dspy.compile(SAMPLE, optimizers=[], risk=SAMPLE_RISK, base=shipped, track=False)
    rows: dict[str, Row] = defaultdict(Row)
    for case in cases:
        for name, spin, draft, context in calls_for(case, shipped, compiled):
            rows[name].add(spin, case, draft, context)
    return dict(sorted(rows.items()))


def critic_rows(cases: Sequence[Case], lm: Any) -> dict[str, Row]:
    """The same number of plans from each of the mixed rows, drawn with a fixed seed."""
    shuffled = Random(0).sample(cases, len(cases))
    groups = [[case for case in shuffled if row_of(case) == name] for name in MIXED_ROWS]
    mixed = in_turn(groups)[:MIXED_PLANS]
    shipped = spin_dspy.load(lm=lm).with_settings(repairs=0)
    programs = {"The gate alone": shipped.with_settings(ask_critic="never"), lm.model: shipped}
    rows = {name: Row() for name in programs}
    for case in mixed:
        for name, spin in programs.items():
            rows[name].add(spin, case, list(case.steps), case.context)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=Path("../shared"))
    parser.add_argument("--part", choices=["sealed", "development"], default="sealed")
    add_model_arguments(parser)
    arguments = parser.parse_args()
    if not (arguments.shared / "plans").is_dir():
        print(f"skipped: there are no plans in {arguments.shared}")
        return
    cases = measurable(read_cases(arguments.shared, arguments.part))
    lm = model_from(arguments, cache=True)
    rows = critic_rows(cases, lm) if lm else gate_rows(cases)
    print_table(
        f"The {arguments.part} sets, at the threshold {spin_dspy.load().policy.threshold:g}",
        ["", "Plans (scenarios)", "Waste removed", "Premature", "Unread", "Model calls"],
        [[name, *row.cells()] for name, row in rows.items()],
    )


if __name__ == "__main__":
    main()
