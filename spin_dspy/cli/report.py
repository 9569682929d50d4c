"""`spin-dspy report`: the paper's tables, and what it leaves out, from saved logs."""

import argparse
from pathlib import Path

from spin_dspy.analysis.arms import SHARES, Arms, ArmSummary, arms_of, choose_baseline
from spin_dspy.analysis.failure_modes import MODES, ModeLabels
from spin_dspy.analysis.study import Study, as_json, make_study, save_tables
from spin_dspy.cli.options import add_log_arguments, add_model_arguments, logs_from, model_from
from spin_dspy.cli.output import note, percent, print_json, print_table
from spin_dspy.errors import InputError
from spin_dspy.files import require_writable

# Each measure's heading, and its decimals in the paper's tables.
ROWS = {
    "passed": ("runs passed", 3),
    "accomplished": ("steps accomplished", 3),
    "at_least_partly": ("  at least partly", 3),
    "not_accomplished": ("  not accomplished", 3),
    "error": ("steps with an error", 3),
    "ungraded": ("steps ungraded", 3),
    "steps_per_run": ("steps a run", 2),
    "tool_calls_per_step": ("tool calls a step", 2),
    "api_calls_per_step": ("API calls a step", 2),
    "tokens_sent_per_step": ("tokens sent a step", 1),
    "tokens_received_per_step": ("tokens received a step", 1),
    "tool_calls": ("tool calls a run", 2),
    "api_calls": ("API calls a run", 2),
    "tokens_sent": ("tokens sent a run", 1),
    "tokens_received": ("tokens received a run", 1),
    "seconds": ("seconds a run", 2),
    "with_repeats": ("runs with a repeated step", 3),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_log_arguments(parser)
    parser.add_argument(
        "--baseline",
        metavar="NAME",
        help="part of the baseline folder's name (default: [BASE], or the first)",
    )
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="save CSV, JSON and figures")
    parser.add_argument(
        "--failure-modes",
        type=Path,
        metavar="FILE",
        help="saved failure-mode labels; with --lm, a judge adds those that are missing",
    )
    add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.lm and not arguments.failure_modes:
        raise InputError(
            "--lm judges failure modes, and needs --failure-modes FILE to save them in"
        )
    if arguments.out:
        require_writable(arguments.out / "report.json")
    logs = logs_from(arguments)
    arms = arms_of(logs.runs)
    if left_out := len(logs.runs) - sum(map(len, arms.values())):
        note(f"plans that were never executed, left out: {left_out:,}")
    baseline = choose_baseline(arms, arguments.baseline)
    study = make_study(arms, baseline, logs.empty, _labels(arguments, arms))
    if arguments.failure_modes and not study.failure_modes:
        note(f"warning: {arguments.failure_modes} labels no scenario in every arm")
    if arguments.out:
        from spin_dspy.analysis.study_figures import save_figures

        for path in save_tables(study, arguments.out) + save_figures(study, arguments.out):
            note(f"wrote {path}")
    if arguments.json:
        print_json(as_json(study))
        return 0
    _print_arms(study)
    if study.comparisons:
        _print_comparisons(study, study.name(baseline))
    if study.failure_modes:
        _print_failure_modes(study)
    return 0


def _labels(arguments: argparse.Namespace, arms: Arms) -> ModeLabels | None:
    lm, path = model_from(arguments), arguments.failure_modes
    if not path:
        return None
    if not lm and not path.exists():
        raise InputError(f"{path}: no such file; add --lm MODEL to have a judge write it")
    labels = ModeLabels(path)
    if lm:
        from spin_dspy.analysis.failure_labelling import label_failure_modes

        require_writable(path)
        label_failure_modes(arms, labels, lm)
    return labels


def _print_arms(study: Study) -> None:
    arms = study.summaries.values()
    rows = [["runs", *(arm.runs for arm in arms)], ["steps", *(arm.steps for arm in arms)]]
    rows += [[ROWS[measure][0], *(_cell(arm, measure) for arm in arms)] for measure in ROWS]
    rows = [row for row in rows if any(cell is not None for cell in row[1:])]
    title = "Outcomes and effort: the mean over runs (standard deviation)"
    print_table(title, ["", *map(study.name, study.summaries)], rows)


def _cell(arm: ArmSummary, measure: str) -> str | None:
    mean, deviation = arm.means[measure], arm.deviations[measure]
    if mean is None:
        return None
    return f"{mean:.{ROWS[measure][1]}f}" + ("" if deviation is None else f" ({deviation:.3f})")


def _print_comparisons(study: Study, baseline: str) -> None:
    lengths = (
        [study.name(source), c.scenarios, c.empty_runs, c.baseline_longer, c.arm_longer, c.ties]
        for source, c in study.comparisons.items()
    )
    columns = ["arm", "scenarios", "empty runs", "baseline longer", "arm longer", "ties"]
    print_table(f"Plan length against {baseline}", columns, lengths)
    rows = []
    for source, comparison in study.comparisons.items():
        for measure, pair in comparison.paired.items():
            form = ".1%" if measure in SHARES else ",.2f"
            means = [f"{pair.baseline:{form}}", f"{pair.arm:{form}}"]
            gap = f"{pair.difference:+{form}} ({pair.low:+{form}} to {pair.high:+{form}})"
            rows.append(
                [study.name(source), measure.replace("_", " "), pair.scenarios, *means, gap]
            )
    columns = ["arm", "measure", "scenarios", "baseline", "this arm", "difference (95% interval)"]
    print_table(f"On matched scenarios, against {baseline}", columns, rows)


def _print_failure_modes(study: Study) -> None:
    arms = list(study.failure_modes.values())
    judges = ", ".join(sorted({judge for rates in arms for judge in rates.labelled_by}))
    rows = [[f"{m} {name}", *(percent(arm.shares[m]) for arm in arms)] for m, name in MODES.items()]
    rows.append(["modes a run", *(f"{arm.modes_per_run:.2f}" for arm in arms)])
    rows.append(["repeats a step, by rule", *(percent(arm.repeats_by_rule) for arm in arms)])
    title = f"Failure modes on {arms[0].scenarios} shared scenarios, labelled by {judges}"
    print_table(title, ["", *map(study.name, study.failure_modes)], rows)
