"""The ways to optimize one module's prompt, each within an allowance of model calls."""

import io
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from typing import Any

import dspy

from spin_dspy.data.prefixes import clip
from spin_dspy.errors import ModelError, SpinError
from spin_dspy.lm.capabilities import capabilities
from spin_dspy.lm.usage import Usage, metered
from spin_dspy.modules.prompted import Demo, Prompted
from spin_dspy.optimizers.calls import require_health
from spin_dspy.optimizers.metrics import Grader, with_feedback
from spin_dspy.optimizers.options import Options
from spin_dspy.signatures.reflection import ImproveInstructions

DEMOS = 4
BOOTSTRAPPED = 2
CANDIDATES = 3
TRIES = 6  # examples that one round of bootstrapping may try
SEARCHING = ("bootstrap", "mipro", "gepa")
SEARCH_SHARE = 0.08
FEWEST_SEARCH_CALLS = 33

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lesson:
    """What a module learns from. All of it comes from training scenarios."""

    student: Prompted
    teacher: Prompted
    examples: list[dspy.Example]  # in the order in which to use them
    pool: list[Demo]
    metric: Callable[..., float]
    grade: Grader


@dataclass(frozen=True)
class Variant:
    name: str
    module: Prompted
    settings: dict[str, Any] = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)  # of the optimizer itself
    blind: bool = False  # it gets no simulated outcome


def allowance(name: str, options: Options) -> int:
    """The most calls that an optimizer may make."""
    if name not in SEARCHING:
        return 0
    # Instructions are searched for as well as demos, and that takes more tries.
    weight = 1 if name == "bootstrap" else 2
    return weight * max(int(SEARCH_SHARE * options.budget), FEWEST_SEARCH_CALLS)


def build_variant(name: str, lesson: Lesson, options: Options) -> Variant:
    calls = allowance(name, options)
    logger.info("Building the %s variant%s", name, f", with up to {calls} calls" if calls else "")
    with metered(strict=True) as meter:
        try:
            with _quiet():
                module, settings = _BUILDERS[name](lesson, options, calls)
        except SpinError:
            raise
        except Exception as error:  # DSPy reports too many errors as a bare Exception
            require_health(meter)
            raise ModelError(f"the {name} optimizer failed: {error}") from error
    require_health(meter)
    if name in SEARCHING and module.state() == lesson.student.state():
        logger.warning("%s found nothing better than the prompt that it started from", name)
    # Bootstrapped demos lose their scenario, by which they are kept out of its own prompts.
    scenarios = {example.query: example.scenario for example in lesson.examples}
    state = module.state()
    state.demos = [{"scenario": scenarios.get(demo["query"]), **demo} for demo in state.demos]
    return Variant(name, lesson.student.restored(state), settings, meter.usage)


Built = tuple[Prompted, dict[str, Any]]


def _zero_shot(lesson: Lesson, options: Options, calls: int) -> Built:
    return lesson.student, {}


def _labeled(lesson: Lesson, options: Options, calls: int) -> Built:
    optimizer = dspy.LabeledFewShot(k=DEMOS)
    return optimizer.compile(lesson.student, trainset=lesson.examples, sample=False), {"k": DEMOS}


def _nearest(lesson: Lesson, options: Options, calls: int) -> Built:
    settings = {"k": lesson.student.NEIGHBOURS, "pool": len(lesson.pool)}
    return lesson.student.with_pool(lesson.pool), settings


def _search_sets(lesson: Lesson, scored: int) -> dict[str, list[dspy.Example]]:
    """Optimizers score their candidates on training scenarios too: validation stays unseen."""
    rest = lesson.examples[TRIES:] or lesson.examples
    return {"trainset": lesson.examples[:TRIES], "valset": rest[: max(scored, 1)]}


def _shared(lesson: Lesson, options: Options) -> dict[str, Any]:
    return {
        "metric": lesson.metric,
        "teacher_settings": {"lm": options.teacher} if options.teacher else {},
        # With more threads, DSPy runs the last slow examples a second time.
        "num_threads": options.threads if capabilities(options.lm).parallel else 1,
    }


def _bootstrap(lesson: Lesson, options: Options, calls: int) -> Built:
    settings = {
        "max_bootstrapped_demos": BOOTSTRAPPED,
        "max_labeled_demos": DEMOS,
        "num_candidate_programs": CANDIDATES,
    }
    optimizer = dspy.BootstrapFewShotWithRandomSearch(**_shared(lesson, options), **settings)
    module = optimizer.compile(
        lesson.student,
        teacher=lesson.teacher,
        restrict=range(CANDIDATES),  # the negative seeds repeat the other variants
        **_search_sets(lesson, calls // CANDIDATES - TRIES),
    )
    return module, settings


def _mipro(lesson: Lesson, options: Options, calls: int) -> Built:
    settings = {
        "max_bootstrapped_demos": BOOTSTRAPPED,
        "max_labeled_demos": DEMOS,
        "num_candidates": CANDIDATES + 1,
    }
    trials = 2 * CANDIDATES
    preparing = (CANDIDATES + 1) * (TRIES + 1)
    optimizer = dspy.MIPROv2(
        auto=None,
        prompt_model=options.teacher or options.lm,
        task_model=options.lm,
        **_shared(lesson, options),
        **settings,
    )
    module = optimizer.compile(
        lesson.student,
        teacher=lesson.teacher,
        num_trials=trials,
        minibatch=False,
        program_aware_proposer=False,
        data_aware_proposer=False,
        **_search_sets(lesson, (calls - preparing) // (trials + 1)),
    )
    return module, {**settings, "num_trials": trials}


def _reflect(
    candidate: dict[str, str], reflective_dataset: dict[str, Any], components_to_update: list[str]
) -> dict[str, str]:
    """GEPA's own proposer bypasses the adapter, so its calls would go unchecked and uncounted."""
    improve = dspy.Predict(ImproveInstructions)
    return {
        name: improve(
            old_instructions=candidate[name],
            attempts="\n".join(
                clip(json.dumps(attempt, default=str), 2000) for attempt in reflective_dataset[name]
            ),
        ).new_instructions
        for name in components_to_update
    }


def _gepa(lesson: Lesson, options: Options, calls: int) -> Built:
    scored = calls // 8
    # GEPA looks at its limit only between rounds, and does not count the reflections.
    settings = {"max_metric_calls": int(0.8 * calls) - scored - 6}
    optimizer = dspy.GEPA(
        with_feedback(lesson.grade),
        reflection_lm=options.teacher or options.lm,
        instruction_proposer=_reflect,
        num_threads=_shared(lesson, options)["num_threads"],
        **settings,
    )
    examples = lesson.examples
    trainset = examples[scored:] or examples
    return optimizer.compile(lesson.student, trainset=trainset, valset=examples[:scored]), settings


_BUILDERS: dict[str, Callable[[Lesson, Options, int], Built]] = {
    "zero-shot": _zero_shot,
    "labeled": _labeled,
    "bootstrap": _bootstrap,
    "nearest": _nearest,
    "mipro": _mipro,
    "gepa": _gepa,
}


@contextmanager
def _quiet() -> Iterator[None]:
    """DSPy's optimizers print as they go, which would spoil `--json`."""
    loggers = [logging.getLogger(name) for name in ("dspy", "optuna")]
    levels = [library.level for library in loggers]
    try:
        for library in loggers:
            library.setLevel(logging.CRITICAL)
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        for library, level in zip(loggers, levels, strict=True):
            library.setLevel(level)
