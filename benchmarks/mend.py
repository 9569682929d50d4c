"""How many real plans `mend` makes valid, and how its time grows with a plan's length."""

import argparse
import csv
import json
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from spin_dspy import Plan, Step, mend, validate
from spin_dspy.analysis.plan_checks import check_plan, validity_by_folder
from spin_dspy.cli.output import percent, print_table
from spin_dspy.plan.text import render

FORK_AGENTS = ["IoTAgent", "TSFMAgent", "FMSRAgent", "Utilities"]
LENGTHS = (100, 1_000, 10_000)
TRIES = 3  # a time is the best of this many


def artifact(data: Path) -> None:
    with (data / "expected/plan_verdicts.csv").open() as file:
        codes = {row["file"]: set(row["codes"].split()) for row in csv.DictReader(file)}
    texts = {file: (data / "assetopsbench/plan" / file).read_text("utf-8") for file in codes}
    checks = [check_plan(file, text) for file, text in texts.items()]
    # `check` also faults what the strict rules misread, so these are asked by themselves.
    strict = {file: {p.code for p in validate(text).problems} for file, text in texts.items()}
    passed = Counter(str(Path(file).parent) for file, faults in strict.items() if not faults)
    folders = validity_by_folder(checks)
    rows = [(f.folder, f.plans, passed[f.folder], f.valid_after_mending) for f in folders]
    plans, valid, mended = (sum(int(row[column]) for row in rows) for column in (1, 2, 3))
    print_table(
        "The artifact's plans",
        ["planner", "plans", "valid", "valid after mend"],
        (
            [name, total, percent(before / total), f"{percent(after / total)} ({after})"]
            for name, total, before, after in [*rows, ("all", plans, valid, mended)]
        ),
    )
    same = sum(strict[file] == codes[file] for file in codes)
    tasks = [s.task in texts[c.file] for c in checks if c.mended for s in c.mended.steps]
    print(f"strict verdicts with the same codes as the paper's validator: {same} of {plans}")
    print(f"mended tasks that stand word for word in the reply: {sum(tasks)} of {len(tasks)}")
    changes = Counter(
        code for c in checks if c.mended for code in {change.code for change in c.mended.changes}
    )
    print_table("Plans with each change", ["change", "plans"], changes.most_common())
    left = Counter(check.needs_repair[0].code for check in checks if check.needs_repair)
    print_table("Left for repair", ["first cause", "plans"], left.most_common())


def fork_replies(data: Path) -> None:
    results: dict[str, Counter[str]] = defaultdict(Counter)
    added = undeclared = 0
    for line in (data / "planner-replies/replies.jsonl").read_text("utf-8").splitlines():
        row = json.loads(line)
        check = check_plan("", row["reply"], FORK_AGENTS)
        results[row["planner"]]["a plan" if check.mended else check.needs_repair[0].code] += 1
        if plan := check.mended:
            added += any(change.code == "DEPENDENCY_ADDED" for change in plan.changes)
            undeclared += any(
                int(number) not in step.depends_on
                for step in plan.steps
                for number in re.findall(r"(?i)step[_ ]?(\d+)", json.dumps(step.args))
            )
    rows = ([name, *pair] for name, counts in results.items() for pair in counts.most_common())
    print_table("Replies in the forks' dialect", ["planner", "result", "replies"], rows)
    print(f"plans that gained a dependency: {added}; that still lack one for a value: {undeclared}")


def seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(TRIES):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def growth() -> None:
    rows, first = [], None
    for length in LENGTHS:
        steps = [
            Step(
                number=n, task=f"Read gauge {n}", agent="Desk", depends_on=[n - 1] if n > 1 else []
            )
            for n in range(1, length + 1)
        ]
        faulty = render(Plan(steps=steps)).replace("#S", "#Task").replace("\n", " \n") * 2
        mending = seconds(partial(mend, faulty, ["Desk"]))
        baseline = seconds(partial(validate, faulty, ["Desk"]))
        first = first or mending / length
        rows.append(
            [
                length,
                f"{mending:.3f}",
                f"{mending / length / first:.2f}",
                f"{mending / baseline:.1f}",
            ]
        )
    columns = ["steps", "CPU seconds", "a step, against the shortest", "against validate"]
    print_table("A synthetic plan, written twice and with a fault in every step", columns, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    data = parser.parse_args().data
    if (data / "assetopsbench").is_dir():
        artifact(data)
        fork_replies(data)
    else:
        print(f"skipped the real plans: they are not in {data}")
    growth()


if __name__ == "__main__":
    main()
