"""The ways to optimize one module's prompt, each within an allowance of model calls."""

import io
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import dspy
from pydantic_core import to_jsonable_python

from spin_dspy.clipping import clip
from spin_dspy.data.prefixes import QUERY_CHARACTERS
from spin_dspy.errors import ModelError, SpinError
from spin_dspy.lm.small import is_small
from spin_dspy.lm.usage import Usage, metered
from spin_dspy.modules.prompted import Demo, Prompted, prompt_digest
from spin_dspy.optimizers.budget import SEARCHING, allowance
from spin_dspy.optimizers.calls import Call, require_health
from spin_dspy.optimizers.metrics import Grader, as_metric
from spin_dspy.optimizers.options import Options
from spin_dspy.optimizers.table import ScoreTable
from spin_dspy.program import Spin
from spin_dspy.signatures.reflection import ImproveInstructions

DEMOS = 4
PLAN_DEMOS = 10  # for a critic of whole plans, whose demos are short
BOOTSTRAPPED = 2  # of the demos, where an optimizer bootstraps
CANDIDATES = 3
GIVEN = 40  # examples for an optimizer object, whose calls cannot be foreseen
TRIES = 6  # examples for one round of bootstrapping, beside those that become plain demos

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingSet:
    """What a module learns from. Only `validation` is not of training scenarios."""

    student: dspy.Module
    teacher: dspy.Module
    examples: list[dspy.Example]  # in the order in which to use them
    pool: list[Demo]
    validation: list[dspy.Example]  # on which an optimizer chooses among its candidates
    metric: Callable[..., float]
    grade: Grader
    demos: int = DEMOS


@dataclass(eq=False)
class Variant:
    """One version of a module's prompt, and how it fared."""

    name: str
    module: dspy.Module
    settings: dict[str, Any] = field(default_factory=dict)  # of its optimizer
    usage: Usage = field(default_factory=Usage)  # of the optimizer itself
    program: Spin = field(default_factory=Spin)  # the program with this module in it
    table: ScoreTable = field(default_factory=ScoreTable)  # a critic's scores
    scores: Sequence[dict[str, float]] = ()  # of the test examples, for a module that writes
    calls: list[Call[Any]] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    dropped: bool = False  # it clearly lost on the first validation plans, and was not tested
    failure: str | None = None  # why none of its replies was usable
    why_lost: str | None = None  # to a better variant, on validation

    def lose_to(self, best: "Variant", cases: str) -> None:
        own, rival = (each.figures["validation_score"] for each in (self, best))
        finding = f"against {rival:.2f} for" if own < rival else "and did not beat"
        self.why_lost = f"scored {own:.2f} on {cases}, {finding} {best.name}"


def build_variant(name: str, training: TrainingSet, options: Options) -> Variant:
    calls = allowance(name, options)
    logger.info("Building the %s variant%s", name, f", with up to {calls} calls" if calls else "")
    with metered(strict=True) as meter:
        try:
            with _quiet():
                build = _BUILDERS.get(name) or partial(_given, options.variants[name])
                module, settings = build(training, options, calls)
        except SpinError:
            raise
        except Exception as error:  # DSPy reports too many errors as a bare Exception
            require_health(meter)
            raise ModelError(f"the {name} optimizer failed: {error}") from error
    require_health(meter)
    if name in SEARCHING and prompt_digest(module) == prompt_digest(training.student):
        logger.warning("%s found nothing better than the prompt that it started from", name)
    if isinstance(module, Prompted):
        # Bootstrapped demos lose their scenario, by which they are kept out of its own prompts.
        scenarios = {clip(e.query, QUERY_CHARACTERS): e.scenario for e in training.examples}
        state = module.state()
        for demo in state.demos:
            demo.setdefault("scenario", scenarios.get(clip(demo["query"], QUERY_CHARACTERS)))
        restored = training.student.restored(state)
        restored.predictor.lm = training.student.predictor.lm
        module = restored
    else:
        # Steps come back from a file as dicts, and what is scored must be what is saved.
        for predictor in module.predictors():
            demos = (to_jsonable_python(dict(demo), fallback=str) for demo in predictor.demos)
            predictor.demos = [dspy.Example(**demo) for demo in demos]
    return Variant(name, module, settings, meter.usage)


Built = tuple[dspy.Module, dict[str, Any]]


def _zero_shot(training: TrainingSet, options: Options, calls: int) -> Built:
    return training.student, {}


def _given(optimizer: Any, training: TrainingSet, options: Options, calls: int) -> Built:
    """The user's own optimizer, with its own metric and limits."""
    return optimizer.compile(training.student.deepcopy(), trainset=training.examples[:GIVEN]), {}


def _labeled(training: TrainingSet, options: Options, calls: int) -> Built:
    optimizer = dspy.LabeledFewShot(k=training.demos)
    module = optimizer.compile(training.student, trainset=training.examples, sample=False)
    return module, {"k": training.demos}


def _nearest(training: TrainingSet, options: Options, calls: int) -> Built:
    settings = {"k": training.student.NEIGHBOURS, "pool": len(training.pool)}
    return training.student.with_pool(training.pool), settings


def _search_sets(
    training: TrainingSet, calls: int, rounds: int, scorings: int
) -> dict[str, list[dspy.Example]]:
    """Up to half of the calls go to rounds of bootstrapping, and the rest to scoring."""
    tries = min(TRIES + training.demos, calls // (2 * rounds))
    scored = max((calls - rounds * tries) // scorings, 1)
    return {"trainset": training.examples[:tries], "valset": training.validation[:scored]}


def _demo_counts(training: TrainingSet) -> dict[str, int]:
    return {"max_bootstrapped_demos": BOOTSTRAPPED, "max_labeled_demos": training.demos}


def _shared(training: TrainingSet, options: Options) -> dict[str, Any]:
    return {
        "metric": training.metric,
        "teacher_settings": {"lm": options.teacher} if options.teacher else {},
        # With more threads, DSPy runs the last slow examples a second time.
        "num_threads": 1 if is_small(options.lm) else options.threads,
    }


def _bootstrap(training: TrainingSet, options: Options, calls: int) -> Built:
    settings = {**_demo_counts(training), "num_candidate_programs": CANDIDATES}
    optimizer = dspy.BootstrapFewShotWithRandomSearch(**_shared(training, options), **settings)
    module = optimizer.compile(
        training.student,
        teacher=training.teacher,
        restrict=range(CANDIDATES),  # the negative seeds repeat the other variants
        **_search_sets(training, calls, CANDIDATES, CANDIDATES),
    )
    return module, settings


def _mipro(training: TrainingSet, options: Options, calls: int) -> Built:
    candidates, trials = CANDIDATES + 1, 2 * CANDIDATES
    settings = {**_demo_counts(training), "num_candidates": candidates}
    optimizer = dspy.MIPROv2(
        auto=None,
        prompt_model=options.teacher or options.lm,
        task_model=options.lm,
        **_shared(training, options),
        **settings,
    )
    module = optimizer.compile(
        training.student,
        teacher=training.teacher,
        num_trials=trials,
        minibatch=False,
        program_aware_proposer=False,
        data_aware_proposer=False,
        **_search_sets(training, calls - candidates, candidates, trials + 1),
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


def _gepa(training: TrainingSet, options: Options, calls: int) -> Built:
    scored = calls // 8
    # GEPA looks at its limit only between rounds, and does not count the reflections.
    settings = {"max_metric_calls": int(0.8 * calls) - scored - 6}
    optimizer = dspy.GEPA(
        as_metric(training.grade),
        reflection_lm=options.teacher or options.lm,
        instruction_proposer=_reflect,
        num_threads=_shared(training, options)["num_threads"],
        **settings,
    )
    sets = {"trainset": training.examples, "valset": training.validation[:scored]}
    return optimizer.compile(training.student, **sets), settings


_BUILDERS: dict[str, Callable[[TrainingSet, Options, int], Built]] = {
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
    with ExitStack() as stack, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        for library in map(logging.getLogger, ("dspy", "optuna")):
            stack.callback(library.setLevel, library.level)
            library.setLevel(logging.CRITICAL)
        yield
