"""`spin-dspy compile`."""

import argparse
from dataclasses import asdict
from functools import partial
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
from spin_dspy.cli.output import percent, print_json, print_table, say
from spin_dspy.cli.own_critic import critic_in
from spin_dspy.errors import InputError
from spin_dspy.mlflow_store import PROMPT_SCHEME
from spin_dspy.optimizers.options import (
    DEFAULT_CALL_PRICE,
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
    from spin_dspy.optimizers.report import Report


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
    add(
        "--critic",
        action="append",
        default=[],
        metavar="NAME=FILE_OR_URI",
        help="a critic of your own: a file of instructions, prompts:/NAME/VERSION, or a .py file "
        "that sets `critic` to a DSPy module; may be repeated",
    )
    add(
        "--call-price",
        type=at_least(float, 0),
        default=DEFAULT_CALL_PRICE,
        metavar="STEPS",
        help=f"what one model call costs, in steps (default: {DEFAULT_CALL_PRICE})",
    )
    gate = parser.add_mutually_exclusive_group().add_argument
    gate("--gate", type=Path, metavar="FOLDER", help="start from weights that `train` wrote")
    gate("--no-gate", action="store_true", help="compile a pure DSPy program")
    add("--dry-run", action="store_true", help="estimate calls and tokens, and stop")
    add("--teacher", metavar="MODEL", help="a stronger model for bootstrap, mipro and gepa")
    add("--teacher-api-base", metavar="URL", help="the teacher's server")
    add(
        "--simulator",
        choices=SIMULATORS,
        help="who predicts outcomes (default: off for the plan critic; for a prefix critic, "
        "nearest on the embedded model, else model)",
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
    from spin_dspy.optimizers.api import compile_and_track
    from spin_dspy.optimizers.report import Report

    summary = compile_and_track(runs, options, arguments.out, traces=not arguments.no_traces).report
    assert isinstance(summary, Report)
    if arguments.json:
        print_json(summary)
    else:
        print_summary(summary)
    return 0


def _options(arguments: argparse.Namespace) -> Options:
    from spin_dspy.lm.models import choose_model
    from spin_dspy.loading import load

    critics = _critics(arguments.critic)
    # An earlier program may have been compiled with the user's module too.
    own = next((each for each in critics.values() if not isinstance(each, str | Path)), None)
    earlier = partial(load, memory=arguments.memory, critic=own)
    teacher_base = arguments.teacher_api_base
    if arguments.teacher and "/" not in arguments.teacher:
        teacher_base = teacher_base or arguments.api_base
    return Options(
        lm=model_from(arguments, cache=True) or choose_model(cache=True),
        teacher=arguments.teacher
        and choose_model(arguments.teacher, teacher_base, True, arguments.timeout),
        module=arguments.module,
        optimizers=arguments.optimizer and tuple(arguments.optimizer),
        critics=critics,
        call_price=arguments.call_price,
        baseline=arguments.baseline and earlier(arguments.baseline),
        risk=arguments.risk,
        max_calls=arguments.max_calls,
        threads=arguments.threads,
        gate=not arguments.no_gate and (arguments.gate or True),
        simulator=arguments.simulator,
        memory=arguments.memory,
        base=arguments.base and earlier(arguments.base),
        hold_out=not arguments.fit_all,
        never_skip=tuple(arguments.never_skip or ()),
    )


def _critics(given: list[str]) -> dict[str, Any]:
    critics: dict[str, Any] = {}
    for each in given:
        name, _, source = each.partition("=")
        if not name or not source or name in critics:
            raise InputError(f"--critic {each!r}: write NAME=FILE_OR_URI, with each name once")
        if source.endswith(".py"):
            critics[name] = critic_in(Path(source))
        else:
            critics[name] = source if source.startswith(PROMPT_SCHEME) else Path(source)
    return critics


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


def print_summary(summary: "Report") -> None:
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
    if drops := summary.drops():
        say("\n" + "\n".join(drops))
    usage = summary["usage"]
    say(
        f"\n{usage['calls']:,} model calls ({usage['cached_calls']:,} from the cache), "
        f"{usage['tokens_sent'] + usage['tokens_received']:,} tokens, {summary['seconds']:.0f} s."
    )
    say(f"Saved as {summary['program']}, and in MLflow as {summary['registered']}.")
    say("\n".join(filter(None, (summary["promise"], summary["decision"]))))
