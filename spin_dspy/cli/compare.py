"""`spin-dspy compare`."""

import argparse
from dataclasses import asdict
from typing import Any

from spin_dspy.analysis.comparison_text import comparison_text, figure_text, heading
from spin_dspy.cli.mlflow_ui import show_ui
from spin_dspy.cli.output import print_json, print_table, say
from spin_dspy.errors import InputError
from spin_dspy.mlflow_store import TrackedRun, prompt_diff, read_comparison, read_compile

STAGES = ("validation", "test")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--run", metavar="ID", help="a compile's run id (default: the latest)")
    parser.add_argument(
        "--diff", nargs=2, metavar="VARIANT", help="how two prompts differ: names or run ids"
    )
    parser.add_argument(
        "--disagree", nargs=2, metavar="VARIANT", help="the test plans on which two of them differ"
    )
    parser.add_argument("--ui", action="store_true", help="open the comparison in MLflow's UI")
    parser.add_argument("--port", type=int, default=5000, help="for --ui (default: 5000)")


def run(arguments: argparse.Namespace) -> int:
    parent, variants = read_compile(arguments.run)
    comparison = read_comparison(parent)
    diff = prompt_diff(variants, *arguments.diff) if arguments.diff else None
    cases = disagreements(comparison, arguments.disagree) if arguments.disagree else None
    if arguments.json:
        added = {"comparison": comparison, "disagreements": cases}
        print_json({**asdict(parent), "variants": [*map(asdict, variants)], "diff": diff, **added})
    elif diff is None and cases is None:
        print_variants(parent, variants)
        if comparison:
            say(f"\n{comparison_text(comparison)}")
    else:
        if diff is not None:
            say("\n".join(diff) or "The prompts are the same.")
        if cases is not None:
            print_disagreements(cases)
    if arguments.ui:
        show_ui(parent, arguments.port)
    return 0


def disagreements(comparison: dict[str, Any] | None, pair: list[str]) -> list[dict[str, Any]]:
    if not comparison:
        raise InputError("this run has no cuts of single plans to compare: compile again")
    tested = [row["name"] for row in comparison["rows"] if row["figures"]]
    names = ["gate alone" if name == "gate" else name for name in pair]
    if unknown := [name for name in names if name not in tested]:
        raise InputError(
            f"{unknown[0]!r} was not tested; these were: {'; '.join(tested) or 'none'}"
        )
    return [
        {**case, "outcomes": {name: case["outcomes"][name] for name in names}}
        for case in comparison["disagreements"]
        if len({case["outcomes"][name] for name in names}) > 1
    ]


def print_disagreements(cases: list[dict[str, Any]]) -> None:
    if not cases:
        say("They agree on every test case.")
        return

    def described(case: dict[str, Any]) -> str:
        lines = [case["query"]]
        for number, step in enumerate(case["steps"], 1):
            mark = " (needless)" if step["needless"] else ""
            lines.append(f"  {number}. {step['task']}{mark}")
        return "\n".join(lines)

    rows = ([described(case), *case["outcomes"].values()] for case in cases)
    print_table(f"They disagree on {len(cases)}", ["query", *cases[0]["outcomes"]], rows)


def _by_stage(metric: str) -> tuple[int, str]:
    """Metrics of no stage, such as the tokens, come last."""
    stage = metric.partition("_")[0]
    return STAGES.index(stage) if stage in STAGES else len(STAGES), metric


def print_variants(parent: TrackedRun, variants: list[TrackedRun]) -> None:
    columns = variants or [parent]  # a compile of the gate alone has no variants
    names = sorted({name for column in columns for name in column.metrics}, key=_by_stage)
    titles = [f"{column.name} (chosen)" if column.chosen else column.name for column in columns]
    print_table(
        f"{parent.name}, run {parent.run_id}",
        ["", *titles],
        (
            [heading(n), *(figure_text(n, column.metrics.get(n)) for column in columns)]
            for n in names
        ),
    )
