"""`spin-dspy compile`."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spin_dspy.cli.evidence_view import heading, interval_text, print_evidence, print_rows
from spin_dspy.cli.options import (
    add_log_arguments,
    add_model_arguments,
    add_threads_argument,
    at_least,
    model_from,
    runs_from,
)
from spin_dspy.cli.output import note, percent, print_json, print_table, say
from spin_dspy.errors import InputError
from spin_dspy.files import require_writable
from spin_dspy.optimizers.options import (
    DEFAULT_CALLS,
    DEFAULT_OPTIMIZERS,
    DEFAULT_RISK,
    DEFAULT_WRITING_CALLS,
    MODULES,
    OPTIMIZERS,
    SIMULATORS,
    Options,
)

if TYPE_CHECKING:
    from spin_dspy.data.runs import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_log_arguments(parser)
    add_model_arguments(parser)
    add_threads_argument(parser)
    add = parser.add_argument
    add("--out", type=Path, default=Path("spin.json"), metavar="FILE", help="default: spin.json")
    add("--module", choices=MODULES, default="critic", help="what to compile (default: critic)")
    add(
        "--optimizer",
        action="append",
        type=str.lower,
        choices=OPTIMIZERS,
        help=f"a variant to try; may be repeated (default: {', '.join(DEFAULT_OPTIMIZERS)})",
    )
    add(
        "--risk",
        type=float,
        default=DEFAULT_RISK,
        help=f"the expected share of premature stops (default: {DEFAULT_RISK})",
    )
    add(
        "--max-calls",
        type=at_least(int, 1),
        metavar="N",
        help=f"the budget (default: {DEFAULT_CALLS} for the critic, else {DEFAULT_WRITING_CALLS})",
    )
    add("--dry-run", action="store_true", help="estimate calls and tokens, and stop")
    add("--no-gate", action="store_true", help="compile a pure DSPy program")
    add("--teacher", metavar="MODEL", help="a stronger model for bootstrap, mipro and gepa")
    add("--teacher-api-base", metavar="URL", help="the teacher's server")
    add(
        "--simulator",
        choices=SIMULATORS,
        help="who predicts outcomes (default: nearest on the embedded model, else model)",
    )
    add("--memory", metavar="URL", help="keep the simulator's memory in Postgres with pgvector")
    add("--base", metavar="PROGRAM", help="take the modules that are not compiled from this one")
    add("--baseline", metavar="PROGRAM", help="compare the new program with this one")
    add("--never-skip", action="append", metavar="AGENT", help="always keep this agent's steps")
    add("--fit-all", action="store_true", help="hold out no test scenarios, and report no table")
    add("--no-traces", action="store_true", help="log no model calls to MLflow")


def run(arguments: argparse.Namespace) -> int:
    runs, options = runs_from(arguments), _options(arguments)
    if arguments.dry_run:
        return _dry_run(runs, options, arguments.json)
    summary = compile_and_track(runs, options, arguments)
    if arguments.json:
        print_json(summary)
    else:
        print_summary(summary)
    return 0


def _options(arguments: argparse.Namespace) -> Options:
    from spin_dspy.lm.models import choose_model
    from spin_dspy.loading import load

    teacher_base = arguments.teacher_api_base
    if arguments.teacher and "/" not in arguments.teacher:
        teacher_base = teacher_base or arguments.api_base
    return Options(
        lm=model_from(arguments, cache=True) or choose_model(cache=True),
        teacher=arguments.teacher
        and choose_model(arguments.teacher, teacher_base, True, arguments.timeout),
        module=arguments.module,
        optimizers=tuple(arguments.optimizer or DEFAULT_OPTIMIZERS),
        risk=arguments.risk,
        max_calls=arguments.max_calls,
        threads=arguments.threads,
        gate=not arguments.no_gate,
        simulator=arguments.simulator,
        memory=arguments.memory,
        base=arguments.base and load(arguments.base, memory=arguments.memory),
        hold_out=not arguments.fit_all,
        never_skip=tuple(arguments.never_skip or ()),
    )


def _dry_run(runs: "list[Run]", options: Options, as_json: bool) -> int:
    from spin_dspy.optimizers.jobs import estimate

    cost = estimate(runs, options)
    if as_json:
        print_json(asdict(cost))
    else:
        say(
            f"At most {cost.calls:,} calls to {options.lm.model}, with about "
            f"{cost.tokens_sent:,} tokens sent and {cost.tokens_received:,} received. "
            f"Second tries may add calls, up to the budget of {options.budget:,}."
        )
    return 0


def compile_and_track(
    runs: "list[Run]", options: Options, arguments: argparse.Namespace
) -> dict[str, Any]:
    from spin_dspy.loading import load
    from spin_dspy.optimizers.evaluation import against_baseline
    from spin_dspy.optimizers.jobs import compile_program, estimate
    from spin_dspy.optimizers.tracking import tracked

    # All that can be refused is refused before a call is paid for.
    require_writable(arguments.out)
    if arguments.baseline and (options.module != "critic" or not options.hold_out):
        raise InputError("--baseline compares cuts on test scenarios: drop --module and --fit-all")
    baseline = arguments.baseline and load(arguments.baseline, memory=options.memory)
    if calls := estimate(runs, options).calls:
        note(f"Compiling the {options.module} with at most {calls:,} calls to {options.lm.model}")
    with tracked(runs, options, traces=not arguments.no_traces) as tracker:
        compiled = compile_program(runs, options)
        compiled.program.save(arguments.out)
        note(f"Wrote {arguments.out}. Logging to MLflow")
        if baseline and compiled.cuts:
            compiled.baseline = against_baseline(compiled.cuts, baseline, options.threads)
        registered = tracker.log(compiled)
    where = {"program": str(arguments.out), "run_id": tracker.run_id, "registered": registered}
    return {"module": options.module, **compiled.summary(), **where}


def print_summary(summary: dict[str, Any]) -> None:
    synthetic = ", synthetic" * summary["synthetic"]
    validation = [
        {"name": name, **{key: value for key, value in figures.items() if "validation" in key}}
        for name, figures in summary["variants"].items()
    ]
    print_rows("On validation scenarios" + " (synthetic)" * summary["synthetic"], validation)
    if summary["evidence"]:
        print_evidence("The compiled program on test scenarios", summary["evidence"])
    if baseline := summary["baseline"]:
        print_table(
            f"Against the baseline, on {baseline['scenarios']} scenarios that neither saw",
            ["", "old", "new", "new - old, 95% interval"],
            (
                [heading(n), percent(baseline["old"][n]), percent(baseline["new"][n]), gap]
                for n in baseline["new"]
                if (gap := interval_text(baseline["new_minus_old"].get(n), "+"))
            ),
        )
    print_rows(
        f"On test scenarios ({summary['test_runs']} plans of "
        f"{summary['scenarios']['test']} scenarios{synthetic})",
        summary["table"],
    )
    say(f"\nChosen: {summary['chosen']}. {_rule_text(summary)}".rstrip())
    usage = summary["usage"]
    say(
        f"{usage['calls']:,} model calls ({usage['cached_calls']:,} from the cache), "
        f"{usage['tokens_sent'] + usage['tokens_received']:,} tokens, {summary['seconds']:.0f} s."
    )
    say(f"Saved as {summary['program']}, and in MLflow as {summary['registered']}.")


def _rule_text(summary: dict[str, Any]) -> str:
    if summary["module"] != "critic":
        return ""
    rule = summary["rule"]
    text = f"At risk {rule['risk']:g}, "
    if not rule["threshold"]:
        return text + "no stop is safe, so this program keeps every step."
    return text + f"the {rule['decider']} decides, with a threshold of {rule['threshold']:.3f}."
