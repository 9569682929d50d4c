"""`spin-dspy demo`: compile, compare and call, on the bundled synthetic sample."""

import argparse
from pathlib import Path

from spin_dspy.cli.compile import compile_and_track, print_summary
from spin_dspy.cli.options import add_model_arguments, model_from
from spin_dspy.cli.output import note, print_json, say
from spin_dspy.optimizers.options import Options

CALLS = 220
NEW_QUERY = "Which failure modes should we watch for on the Whey Pump, and is any work open on it?"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--out", type=Path, default=Path("spin-demo.json"), help="default: spin-demo.json"
    )
    parser.set_defaults(baseline=None, no_traces=False)


def run(arguments: argparse.Namespace) -> int:
    from spin_dspy.data.logs import read_logs
    from spin_dspy.data.sample import SAMPLE
    from spin_dspy.data.splits import split
    from spin_dspy.lm.models import choose_model
    from spin_dspy.loading import load
    from spin_dspy.optimizers.budget import shuffled_by_scenario
    from spin_dspy.plan.steps import Plan
    from spin_dspy.plan.text import render

    runs = read_logs([SAMPLE]).runs
    note(f"The sample is synthetic: {len(runs)} plans for a fictional plant.")
    lm = model_from(arguments, cache=True) or choose_model(cache=True)
    summary = compile_and_track(runs, Options(lm, max_calls=CALLS), arguments)

    spin = load(arguments.out, lm)
    padded = [
        r for r in shuffled_by_scenario(split(runs).test) if len(r.steps) > (r.covered_at or 99)
    ]
    drafts: dict[str, str | None] = {r.query: render(Plan(steps=[*r.steps])) for r in padded[:3]}
    drafts[NEW_QUERY] = None
    calls = [(query, draft, spin(query=query, draft=draft)) for query, draft in drafts.items()]
    if arguments.json:
        results = [{"query": query, "text": result.text} for query, _, result in calls]
        print_json({**summary, "calls": results})
        return 0
    print_summary(summary)
    for query, draft, result in calls:
        say(f"\n{'Cutting a padded test plan' if draft else 'Planning from nothing'}: {query}")
        for step in result.plan.steps:
            say(f"  {'run ' if step in result.steps else 'skip'}  {step.number}. {step.task}")
    say("\nAll of this data is synthetic. Next: `spin-dspy compare --ui`.")
    return 0
