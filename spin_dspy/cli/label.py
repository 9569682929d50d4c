"""`spin-dspy label`: write labels with their reasons, or a sheet for a person."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spin_dspy.cli.options import (
    add_log_arguments,
    add_model_arguments,
    at_least,
    model_from,
    runs_from,
)
from spin_dspy.cli.output import note, percent, print_json, say
from spin_dspy.errors import InputError, ModelError

if TYPE_CHECKING:
    import dspy

    from spin_dspy.data.outcomes_writer import OutcomesWriter
    from spin_dspy.data.runs import Run

Summary = dict[str, Any]

EMBEDDED_IS_UNFIT = (
    "warning: the embedded model is not fit to judge: on real runs it agrees with existing labels "
    "no more often than always naming the last step. Its rows are marked as not sure. Use a "
    "stronger --lm, or leave --lm out and fill in a sheet."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_log_arguments(parser)
    add_model_arguments(parser)
    add = parser.add_argument
    add(
        "--out",
        required=True,
        type=Path,
        metavar="FILE",
        help="the outcomes file to add to; without --lm, a .csv of all runs to check and fill in",
    )
    add("--sheet", type=Path, metavar="FILE", help="also write the doubtful runs to this .csv")
    add("--limit", type=at_least(int, 0), metavar="N", help="label only the N most useful runs")
    add(
        "--check",
        type=at_least(int, 0),
        default=50,
        metavar="N",
        help="also judge N labelled runs, to measure agreement (default: 50)",
    )
    add("--risk", type=float, default=0.02, help="the risk to count scenarios for (default: 0.02)")
    add(
        "--threads",
        type=at_least(int, 1),
        default=4,
        metavar="N",
        help="calls at once (default: 4)",
    )
    add("--dry-run", action="store_true", help="estimate the cost, and write nothing")


def run(arguments: argparse.Namespace) -> int:
    from spin_dspy.data.sheet import Sheet
    from spin_dspy.data.splits import split
    from spin_dspy.loading import load
    from spin_dspy.optimizers.calibration import calibration_scenarios, scenarios_needed
    from spin_dspy.optimizers.compile import calibration_runs
    from spin_dspy.optimizers.evidence import with_evidence
    from spin_dspy.optimizers.labelling import most_useful_first, open_outcomes, propose
    from spin_dspy.optimizers.settling import count_steps, summary

    needed = scenarios_needed(arguments.risk)
    lm = model_from(arguments)
    out_is_sheet = not lm and arguments.out.suffix.lower() == ".csv"
    if arguments.sheet and (out_is_sheet or arguments.sheet.resolve() == arguments.out.resolve()):
        raise InputError("with --sheet, --out must be another file: without --lm, a .jsonl")
    sheet_path = arguments.out if out_is_sheet else arguments.sheet
    sheet = Sheet(sheet_path) if sheet_path else None
    output = None if out_is_sheet else open_outcomes(arguments.out)
    # A later file overrides an earlier one: the judge's rows, the given labels, a person's.
    own = [output.path] if output and output.path.exists() else []
    filled = [sheet.path] if sheet and sheet.path.exists() else []
    arguments.outcomes = [*own, *arguments.outcomes, *filled]
    runs = with_evidence(runs_from(arguments))

    result: Summary = {"runs": len(runs)}
    if lm and output:
        for_a_person = _judge(runs, lm, output, arguments, result)
    else:
        for_a_person = most_useful_first(runs)[: arguments.limit]
        if output:
            _write_evidence(for_a_person, output, arguments.dry_run, result)
    spin = load()
    if sheet and not arguments.dry_run:
        new = sheet.lacking(for_a_person)
        sheet.add(propose(spin, new))
        result["sheet"] = {"file": str(sheet.path), "added": len(new)}
    result["labels"] = count_steps(runs)
    for line in summary(result["labels"]):
        note(line)
    splits = split(run for run in runs if run.label)
    scenarios = calibration_scenarios(calibration_runs(spin, splits))
    result |= {
        "unlabelled": sum(run.label is None for run in runs),
        "risk": arguments.risk,
        "scenarios": scenarios,
        "more_scenarios_needed": max(0, needed - scenarios),
    }
    if arguments.json:
        print_json(result)
    else:
        _show(result)
    return 0


def _write_evidence(
    runs: "list[Run]", output: "OutcomesWriter", dry_run: bool, result: Summary
) -> None:
    from spin_dspy.optimizers.labelling import row_of

    if runs and not any(run.label for run in runs):
        raise InputError(
            "these runs have no grades to work labels out from: name their reports too, or a "
            "judge with --lm, or give only --out FILE.csv for a sheet to fill in yourself"
        )
    if not dry_run:
        rows = [row_of(run) for run in runs if run.label and run.label.reasons]
        output.add(rows)
        result |= {"file": str(output.path), "labelled": len(rows)}


def _judge(
    runs: "list[Run]",
    lm: "dspy.LM",
    output: "OutcomesWriter",
    arguments: argparse.Namespace,
    result: Summary,
) -> "list[Run]":
    """Do the judge's part, add its figures to `result`, and return the doubtful runs."""
    from spin_dspy.lm.small import is_small
    from spin_dspy.lm.usage import metered
    from spin_dspy.optimizers.labelling import Labelling, agreement

    if is_small(lm):
        note(EMBEDDED_IS_UNFIT)
    labelling = Labelling(runs, lm, output)
    checks, new = labelling.to_check(arguments.check), labelling.to_label()[: arguments.limit]
    if labelling.too_long:
        note(f"warning: {len(labelling.too_long):,} runs are too long for {lm.model} to read whole")
    estimate = labelling.estimate([*checks, *new])
    note(
        f"estimate: {len(new):,} runs to label and {len(checks):,} to check take "
        f"{estimate.calls:,} calls to {lm.model}, with about {estimate.tokens_sent:,} tokens sent "
        f"and {estimate.tokens_received:,} received"
    )
    result |= {"model": lm.model, "estimate": asdict(estimate)}
    if arguments.dry_run:
        return []
    try:
        with metered(strict=True) as meter:
            labelling.judge([*checks, *new], arguments.threads)
    except (ModelError, KeyboardInterrupt):
        note(f"{output.path} holds what was done; the same command resumes")
        raise
    measured = agreement(labelling.compared())
    if measured and measured.unfit:
        note(f"warning: {lm.model} agrees no better than always naming the last step")
    doubtful = labelling.doubtful()
    result |= {
        "file": str(output.path),
        "labelled": labelling.labelled,
        "failed": len(labelling.failed),
        "doubtful": len(doubtful),
        "usage": {name: getattr(meter.usage, name) for name in asdict(estimate)},
        "agreement": measured and asdict(measured),
    }
    return doubtful


def _show(result: Summary) -> None:
    from spin_dspy.data.sheet import INSTRUCTIONS

    if usage := result.get("usage"):
        say(
            f"Labelled {result['labelled']:,} runs in {result['file']} with {result['model']}: "
            f"{usage['calls']:,} calls, {usage['tokens_sent']:,} tokens sent, "
            f"{usage['tokens_received']:,} received."
        )
        if result["failed"]:
            say(f"{result['failed']:,} runs got no usable reply; run again to retry.")
        if result["doubtful"] and "sheet" not in result:
            say(f"{result['doubtful']:,} runs are doubtful; --sheet FILE.csv lists them.")
        _show_agreement(result["agreement"])
    elif "file" in result:
        say(f"Labelled {result['labelled']:,} runs in {result['file']}, from their evidence.")
    if sheet := result.get("sheet"):
        say(f"Added {sheet['added']:,} runs to {sheet['file']}, the doubtful ones first.")
        say(INSTRUCTIONS)
        say("Save as CSV UTF-8, and pass the file as the last --outcomes.")
    more = result["more_scenarios_needed"]
    say(
        f"{result['unlabelled']:,} of {result['runs']:,} runs have no label. "
        f"{result['scenarios']:,} scenarios can calibrate, beside the fifth that compile holds "
        f"out; a risk of {result['risk']:g} needs " + (f"{more:,} more." if more else "no more.")
    )


def _show_agreement(measured: Summary | None) -> None:
    if measured is None:
        say("Agreement: there are no existing labels to compare with.")
        return
    say(
        f"Agreement with {measured['runs']:,} existing labels on the last needed step: "
        f"{percent(measured['covered_at'], 0)} (always the last step: "
        f"{percent(measured['whole_plan'], 0)}); "
        f"a needed step missed: {percent(measured['too_early'], 0)}."
    )
    if measured["executed_runs"]:
        say(
            f"On answered_at, for {measured['executed_runs']:,} executed runs: "
            f"{percent(measured['answered_at'], 0)} (always none: "
            f"{percent(measured['never_answered'], 0)})."
        )
