"""`spin-dspy compare`."""

import argparse
from dataclasses import asdict

from spin_dspy.cli.evidence_view import figure_text, heading
from spin_dspy.cli.mlflow_ui import show_ui
from spin_dspy.cli.output import print_json, print_table, say
from spin_dspy.mlflow_store import LoggedRun, prompt_diff, read_compile

STAGES = ("validation", "test", "cascade")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--run", metavar="ID", help="a compile's run id (default: the latest)")
    parser.add_argument(
        "--diff", nargs=2, metavar="VARIANT", help="how two prompts differ: names or run ids"
    )
    parser.add_argument("--ui", action="store_true", help="open the comparison in MLflow's UI")
    parser.add_argument("--port", type=int, default=5000, help="for --ui (default: 5000)")


def run(arguments: argparse.Namespace) -> int:
    parent, variants = read_compile(arguments.run)
    diff = prompt_diff(variants, *arguments.diff) if arguments.diff else None
    if arguments.json:
        print_json({**asdict(parent), "variants": [*map(asdict, variants)], "diff": diff})
    elif diff is not None:
        say("\n".join(diff) or "The prompts are the same.")
    else:
        print_variants(parent, variants)
    if arguments.ui:
        show_ui(variants or [parent], arguments.port)
    return 0


def print_variants(parent: LoggedRun, variants: list[LoggedRun]) -> None:
    columns = variants or [parent]  # a compile of the gate alone has no variants
    names = sorted(
        {name for column in columns for name in column.metrics},
        key=lambda name: ([*STAGES, name.split("_")[0]].index(name.split("_")[0]), name),
    )
    print_table(
        f"{parent.name} on {parent.params.get('lm')}, run {parent.run_id}",
        ["", *(column.name + " (chosen)" * column.chosen for column in columns)],
        (
            [heading(n), *(figure_text(n, column.metrics.get(n)) for column in columns)]
            for n in names
        ),
    )
