"""`spin-dspy demo`: cut a plan, then compile a critic on the bundled synthetic sample."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from spin_dspy.cli.options import add_model_arguments, model_from
from spin_dspy.cli.output import note, print_json, say
from spin_dspy.optimizers.options import ZERO_SHOT, Options

if TYPE_CHECKING:
    from spin_dspy.result import Result

# A small budget cannot calibrate a critic at the default risk, which needs 49 scenarios.
CALLS, RISK = 200, 0.05
QUERY = "What was the average supply temperature of Chiller 6 in June 2020?"
DRAFT = """\
#Task1: Download the supply temperature readings of Chiller 6 for June 2020
#Agent1: IoT Data Download
#Dependency1: None
#ExpectedOutput1: A file of readings

#Task2: Create a work order to inspect Chiller 6
#Agent2: WorkOrder Agent
#Dependency2: #Task1
#ExpectedOutput2: A work order

#Task3: Compute the average of the readings
#Agent3: Time Series Analytics and Forecasting
#Dependency3: #Task1
#ExpectedOutput3: The average supply temperature

#Task4: Forecast the supply temperature for July 2020
#Agent4: Time Series Analytics and Forecasting
#Dependency4: #Task1
#ExpectedOutput4: A forecast
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--out", type=Path, default=Path("spin-demo.json"), help="default: spin-demo.json"
    )


def run(arguments: argparse.Namespace) -> int:
    from spin_dspy.loading import load

    show = note if arguments.json else say
    show("1. The shipped gate cuts a planner's draft, with no language model.\n")
    result = load().with_settings(ask_critic="never")(query=QUERY, draft=DRAFT)
    show(_described(result))

    from spin_dspy.data.logs import read_logs
    from spin_dspy.data.sample import SAMPLE
    from spin_dspy.lm.models import choose_model
    from spin_dspy.optimizers.api import compile_and_track

    runs = read_logs([SAMPLE]).runs
    lm = model_from(arguments, cache=True) or choose_model(cache=True)
    show(
        f"\n2. Compiling on {len(runs)} synthetic, labelled plans for a fictional plant, with "
        f"{lm.model}.\n   The paper's prompt (zero-shot) and ours with the nearest examples "
        "compete with the gate."
    )
    options = Options(lm, optimizers=(ZERO_SHOT, "nearest"), risk=RISK, max_calls=CALLS)
    report = compile_and_track(runs, options, arguments.out).report or {}
    if arguments.json:
        print_json({**report, "calls": [{"query": QUERY, "text": result.text}]})
        return 0
    say(f"\n3. Saved as {arguments.out}. `spin-dspy compare --ui` shows this in MLflow.")
    say("   Premature is the share of plans that lost a step that the query needed.\n")
    say(str(report))
    return 0


def _described(result: "Result") -> str:
    lines = [f"   {QUERY}"]
    for step in result.plan.steps:
        reason = result.reasons.get(step.number)
        lines.append(f"   {'skip' if reason else 'run '}  {step.number}. {step.task}")
        lines += [f"            {reason}"] * bool(reason)
    return "\n".join(lines)
