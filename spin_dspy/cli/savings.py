"""`spin-dspy savings`: what a program would have skipped, from logs with no labels."""

import argparse
import random
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from spin_dspy.cli.options import add_log_arguments, at_least, runs_from
from spin_dspy.cli.output import note, percent, print_json, print_table, say
from spin_dspy.clipping import clip_middle

if TYPE_CHECKING:
    from spin_dspy.analysis.savings import Savings

DEFAULT_LIMIT = 2_000
MEASURES = ("steps", "tool_calls", "tokens", "seconds")
REASONS_SHOWN = 3
WIDTH = 110  # characters of a query or a task


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_log_arguments(parser)
    parser.add_argument(
        "--program",
        metavar="PROGRAM",
        help="default: a shadow log's own decisions, or else the shipped program",
    )
    parser.add_argument(
        "--limit",
        type=at_least(int, 1),
        default=DEFAULT_LIMIT,
        metavar="N",
        help=f"of more runs than this, judge a random sample (default: {DEFAULT_LIMIT})",
    )


def run(arguments: argparse.Namespace) -> int:
    runs = runs_from(arguments)

    from spin_dspy.analysis.savings import decide, savings
    from spin_dspy.loading import load

    if len(runs) > arguments.limit:
        note(f"Judging a random {arguments.limit:,} of them; --limit changes that")
        runs = random.Random(0).sample(runs, arguments.limit)
    if arguments.program:
        runs = [replace(run, decision=None) for run in runs]
    found = savings(decide(load(arguments.program), runs))
    if arguments.json:
        print_json({"predicted": True, **asdict(found)})
    else:
        _show(found, arguments.program or "the shipped program")
    return 0


def _show(found: "Savings", program: str) -> None:
    kind_of_runs = "synthetic runs" if found.synthetic else "runs"
    say(f"{found.shortened:,} of {found.runs:,} {kind_of_runs} would be shorter.")
    if predicted := found.runs - found.logged_decisions - found.tool_loops:
        say(f"{predicted:,} were cut by {program}.")
    if found.logged_decisions:
        say(f"{found.logged_decisions:,} count as the shadow log decided them.")
    if found.tool_loops:
        say(f"{found.tool_loops:,} are tool loops, which have no plan to cut.")
        say("Of those, only the repeated calls count, which a cache of tool results would save.")
    rows = []
    for name in MEASURES:
        figures = ["not logged by step", None, None, None, None]
        if saving := getattr(found, name):
            digits = 1 if name == "seconds" else 0
            amounts = (
                f"{amount:,.{digits}f}" for amount in (saving.skipped, saving.cost, saving.total)
            )
            figures = [*amounts, percent(saving.share), f"{saving.runs:,}"]
        rows.append([name.replace("_", " "), *figures])
    columns = ["", "skipped", "SPIN's cost", "of", "net share", "runs that log it"]
    print_table("Predicted savings", columns, rows)
    if any(found.cost.values()):
        spent = "{calls:,.0f} model calls, {tokens:,.0f} tokens and {seconds:,.1f} seconds"
        say(f"On all these runs, SPIN itself took {spent.format(**found.cost)}.")
    if found.kinds:
        say("\nThe commonest kinds of skipped step")
    for kind in found.kinds:
        say(f"\n{kind.name}: {kind.skipped:,} of {kind.total:,}")
        for example in kind.examples:
            say(f"  Query: {clip_middle(example.query, WIDTH)}")
            say(f"    skips step {example.step}: {clip_middle(example.task, WIDTH)}")
    say()
    for reason, count in list(found.not_judged.items())[:REASONS_SHOWN]:
        say(f"{count:,} runs were kept whole without being judged: {clip_middle(reason, WIDTH)}")
    if found.acting:
        say(f"{found.acting:,} runs were kept whole because a step that they need acts.")
    if found.runs > found.tool_loops:
        say("These are predictions: nothing here shows that the skipped steps were needless.")
        say("To check, confirm some with `spin-dspy label LOGS --out sheet.csv`.")
