"""`spin_dspy.compile`: from logs to a tracked, saved program. The command is a shell around it."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import dspy
from dspy.teleprompt import Teleprompter

from spin_dspy.data.logs import read_logs
from spin_dspy.data.prefixes import whole_plans
from spin_dspy.data.runs import Run
from spin_dspy.errors import InputError
from spin_dspy.files import require_writable
from spin_dspy.lm.models import choose_model
from spin_dspy.loading import load
from spin_dspy.modules.prompted import Prompted
from spin_dspy.optimizers.evaluation import against_baseline
from spin_dspy.optimizers.jobs import compile_program, estimate
from spin_dspy.optimizers.options import DEFAULT_CALL_PRICE, DEFAULT_RISK, Options
from spin_dspy.optimizers.report import Report
from spin_dspy.optimizers.tracking import tracked
from spin_dspy.program import Spin

logger = logging.getLogger(__name__)


def compile(
    logs: Any,
    outcomes: Sequence[str | Path] | str | Path = (),
    lm: dspy.BaseLM | str | None = None,
    risk: float = DEFAULT_RISK,
    optimizers: Sequence[str | Teleprompter] | None = None,
    critics: Mapping[str, str | Path | dspy.Module] | None = None,
    *,
    call_price: float = DEFAULT_CALL_PRICE,
    max_calls: int | None = None,
    threads: int = 1,
    teacher: dspy.BaseLM | str | None = None,
    module: str = "critic",
    base: Spin | str | Path | None = None,
    baseline: Spin | str | Path | None = None,
    gate: bool | str | Path = True,
    simulator: str | None = None,
    memory: str | None = None,
    never_skip: Sequence[str] = (),
    fit_all: bool = False,
    strict: bool = False,
    out: str | Path | None = None,
    track: bool = True,
    traces: bool = True,
    dry_run: bool = False,
) -> Spin:
    """Compile a program from labelled paths, runs or datasets. Its `report` is the comparison.

    docs/compiling.md describes each argument. With `dry_run`, nothing is compiled, and the report
    holds the estimate of calls and tokens.
    """
    read = read_logs(whole_plans(logs), outcomes, strict)
    for line in read.summary():
        logger.info(line)
    base = _program(base, memory)
    options = Options(
        lm=_model(lm) or dspy.settings.lm or choose_model(cache=True),
        teacher=_model(teacher),
        module=module,
        optimizers=None if optimizers is None else _listed(optimizers),
        critics=dict(critics or _own_critic(base, module)),
        risk=risk,
        call_price=call_price,
        max_calls=max_calls,
        threads=threads,
        gate=gate if isinstance(gate, bool) else Path(gate),
        simulator=simulator,
        memory=memory,
        base=base,
        baseline=_program(baseline, memory),
        hold_out=not fit_all,
        never_skip=_listed(never_skip),
    )
    if dry_run:
        spin = Spin()
        spin.report = Report(asdict(estimate(read.runs, options)))
        return spin
    return compile_and_track(read.runs, options, Path(out) if out else None, track, traces)


def compile_and_track(
    runs: list[Run], options: Options, out: Path | None, track: bool = True, traces: bool = True
) -> Spin:
    # All that can be refused is refused before a call is paid for.
    if out:
        require_writable(out)
    if options.baseline and (options.module != "critic" or not options.hold_out):
        raise InputError("--baseline compares cuts on test scenarios: drop --module and --fit-all")
    if calls := estimate(runs, options).calls:
        logger.info("Compiling with at most %s calls to %s", f"{calls:,}", options.lm.model)
    with tracked(runs, options, traces) if track else nullcontext() as tracker:
        compiled = compile_program(runs, options)
        if out:
            compiled.program.save(out)
            logger.info("Wrote %s", out)
        if options.baseline and compiled.cuts:
            compiled.baseline = against_baseline(compiled.cuts, options.baseline, options.threads)
        registered = tracker.log(compiled) if tracker else None
    compiled.program.report = Report(
        module=options.module,
        **compiled.summary(),
        program=out and str(out),
        run_id=tracker and tracker.run_id,
        registered=registered,
    )
    return compiled.program


class SpinCompiler(Teleprompter):
    """`spin_dspy.compile` as a DSPy optimizer. It takes the same keywords."""

    def __init__(self, **options: Any) -> None:
        self.options = options

    def compile(
        self, student: Spin | None = None, *, trainset: Any, valset: Any = None, **options: Any
    ) -> Spin:
        """The student is the `base`. Both sets are pooled, and split again by scenario."""
        logs = [*trainset, *valset] if valset else trainset
        given = {"lm": student and student.models.given, **self.options, **options}
        return compile(logs, base=student, **given)


def _model(lm: dspy.BaseLM | str | None) -> dspy.BaseLM | None:
    return choose_model(lm, cache=True) if isinstance(lm, str) else lm


def _program(program: Spin | str | Path | None, memory: str | None) -> Spin | None:
    return load(program, memory=memory) if isinstance(program, str | Path) else program


def _own_critic(base: Spin | None, module: str) -> dict[str, dspy.Module]:
    """A module that the user has put in the place of our critic competes as "base"."""
    own = base and module == "critic" and not isinstance(base.critic, Prompted)
    return {"base": base.critic} if base and own else {}


def _listed(given: Any) -> tuple[Any, ...]:
    return (given,) if isinstance(given, str | Teleprompter) else tuple(given)
