"""Compiling a program from labelled runs."""

import time
from collections.abc import Sequence
from statistics import fmean

from spin_dspy.data.prefixes import prefix_fields
from spin_dspy.data.runs import Run
from spin_dspy.data.splits import Splits, split
from spin_dspy.errors import InputError
from spin_dspy.lm.capabilities import capabilities
from spin_dspy.lm.models import using
from spin_dspy.lm.usage import BudgetSpent, metered
from spin_dspy.loading import load
from spin_dspy.modules.starter import starter_planner
from spin_dspy.optimizers.budget import CHARACTERS_PER_TOKEN, Estimate
from spin_dspy.optimizers.calls import require_health
from spin_dspy.optimizers.compile_critic import compile_critic
from spin_dspy.optimizers.compile_writer import compile_writer, writer_examples
from spin_dspy.optimizers.critic_setup import check_support, plan_workload, simulator_mode
from spin_dspy.optimizers.evaluation import labelled_runs
from spin_dspy.optimizers.options import GATE, ZERO_SHOT, Options
from spin_dspy.optimizers.prefix_scorer import all_prefixes
from spin_dspy.optimizers.report import Compiled
from spin_dspy.optimizers.variants import DEMOS, allowance
from spin_dspy.program import Spin

# Rough sizes in tokens, for `estimate`.
PROMPT_FRAME, EMBEDDED_FRAME = 300, 70
VERDICT, EMBEDDED_VERDICT, WRITTEN_TEXT = 60, 10, 120


def compile_program(runs: Sequence[Run], options: Options) -> Compiled:
    """Try the variants of one module and return the best, with the evidence.

    A model that fails raises `ModelError`; nothing half compiled is ever returned.
    """
    started = time.monotonic()
    splits = _splits(runs, options)
    compile_module = compile_critic if options.module == "critic" else compile_writer
    try:
        with using(options.lm), metered(options.budget, strict=True) as meter:
            compiled = compile_module(splits, _base(options), options)
    except BudgetSpent as error:
        raise BudgetSpent(
            f"{error}, as many replies needed a second try. Try fewer optimizers, or a model "
            "that keeps to the format; good replies are not paid for again"
        ) from None
    require_health(meter)
    sizes = {name: len({run.scenario for run in part}) for name, part in splits._asdict().items()}
    compiled.scenarios = {**sizes, **compiled.scenarios}
    compiled.usage, compiled.seconds = meter.usage, time.monotonic() - started
    return compiled


def estimate(runs: Sequence[Run], options: Options) -> Estimate:
    """What `compile_program` would spend, found without calling a model."""
    splits = _splits(runs, options)
    small = capabilities(options.lm).grammar
    if options.module == "critic":
        check_support(splits, options)
        if not options.variants:
            return Estimate(0, 0, 0)
        work = plan_workload(splits, splits.train + splits.validation, options)
        prefixes = all_prefixes(work.validation + work.test)
        texts = [str(prefix_fields(run.query, run.steps, kept)) for run, kept in prefixes]
        others = 2 + work.calibration_prefixes * work.calls_per_verdict
        others += len(prefixes) * (work.calls_per_verdict - 1)
        others += len(all_prefixes(work.test)) * (simulator_mode(options) != "off")
        reply = EMBEDDED_VERDICT if small else VERDICT
    else:
        _, validation, test = writer_examples(splits, options)
        texts = [str({**example.toDict(), "agents": ""}) for example in validation + test]
        others, reply = 0, WRITTEN_TEXT
    calls = others + sum(len(texts) + allowance(name, options) for name in options.variants)
    demos = fmean(DEMOS * (name != ZERO_SHOT) for name in options.variants)
    prompt = (1 + demos) * fmean(map(len, texts)) / CHARACTERS_PER_TOKEN
    prompt += EMBEDDED_FRAME if small else PROMPT_FRAME
    return Estimate(calls, round(calls * prompt), calls * reply)


def _splits(runs: Sequence[Run], options: Options) -> Splits:
    if GATE in options.optimizers and not (options.gate and options.module == "critic"):
        raise InputError("--optimizer gate goes with neither --no-gate nor --module")
    train, validation, test = split(labelled_runs(runs))
    return (
        Splits(train, validation, test)
        if options.hold_out
        else Splits(train + test, validation, [])
    )


def _base(options: Options) -> Spin:
    """The program that supplies the modules which are not being compiled."""
    base = options.base
    if base is None and options.module != "critic":
        base = load()
    if base is None:
        base = Spin()
        base.drafter.planner = starter_planner()
    return base.with_settings(never_skip=options.never_skip or base.settings.never_skip)
