"""The plans that the gate learns from: the logged ones, and variations whose label follows."""

import logging
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from spin_dspy.data.runs import Run
from spin_dspy.plan.graph import first_repeat
from spin_dspy.plan.steps import Step
from spin_dspy.scorers.linear.gate import MAX_STEPS

logger = logging.getLogger(__name__)

MAX_SAMPLED_STEPS = 8000

UNSURE_WEIGHT = 0.5
UNCOVERED_WEIGHT = 0.3  # such a plan is never cut, but its last step is no real stopping point
VARIATION_WEIGHT = 0.25
REQUEST_WORDS = (4, 5, 6, 7, 8)


@dataclass(frozen=True, slots=True)
class Example:
    query: str
    steps: Sequence[Step]
    needed: int  # how many steps to keep
    weight: float
    scenarios: frozenset[str]  # all that went into it: it is held out if any of them is


def sample(runs: Sequence[Run]) -> list[Run]:
    """Return the labelled runs in order, thinned to `MAX_SAMPLED_STEPS` steps if there are more.

    Every scenario gives one run before any gives a second, because the risk that can be
    calibrated depends on the number of scenarios. Uncut plans go first for the same reason.
    """
    labelled = [run for run in runs if run.label and run.steps]
    order = sorted(enumerate(labelled), key=lambda pair: (pair[1].already_cut, _shuffled(pair[1])))
    taken: Counter[str] = Counter()
    turns = []
    for index, run in order:
        taken[run.scenario] += 1
        turns.append((taken[run.scenario], index))
    chosen: list[int] = []
    steps = 0
    for _, index in sorted(turns, key=lambda turn: turn[0]):
        steps += min(len(labelled[index].steps), MAX_STEPS)
        if steps > MAX_SAMPLED_STEPS:
            logger.info("the gate uses a sample of %d of %d runs", len(chosen), len(labelled))
            break
        chosen.append(index)
    return [labelled[index] for index in sorted(chosen)]


def examples_from(runs: Sequence[Run]) -> list[Example]:
    """Return the logged plans and their variations, whatever the order of the runs."""
    examples, whole = [], []
    for run in sorted(runs, key=_shuffled):
        if not run.label or len(run.steps) > MAX_STEPS:
            continue
        weight = 1 if run.label.sure else UNSURE_WEIGHT
        weight *= 1 if run.covered_at else UNCOVERED_WEIGHT
        needed = min(run.covered_at or len(run.steps), len(run.steps))
        example = Example(run.query, run.steps, needed, weight, frozenset([run.scenario]))
        examples += [example, *_variations(example, _shuffled(run))]
        if run.covered_at and not run.already_cut:
            whole.append(example)
    for first, second in pairwise(whole):
        if first.scenarios != second.scenarios:
            examples.append(_one_after_the_other(first, second))
    return [example for example in examples if 1 < len(example.steps) <= MAX_STEPS]


def _variations(example: Example, seed: int) -> Iterator[Example]:
    steps, needed = example.steps, example.needed
    example = replace(example, weight=example.weight * VARIATION_WEIGHT)
    # Other planners write no dependencies or expected outputs.
    if any(step.depends_on or step.expected_output for step in steps):
        bare = [Step(number=step.number, task=step.task, agent=step.agent) for step in steps]
        yield replace(example, steps=bare)
    if needed == len(steps):
        return
    # Without its needless steps, the plan must be left alone.
    yield replace(example, steps=steps[:needed])
    # The first needless step is needed once the query asks for it.
    if first_repeat(steps) is None:
        request = " ".join(steps[needed].task.split()[: REQUEST_WORDS[seed % len(REQUEST_WORDS)]])
        yield replace(example, query=f"{example.query} {request}.", needed=needed + 1)


def _one_after_the_other(first: Example, second: Example) -> Example:
    """Ask two queries at once. Logged plans are short, and long ones must not be cut for length."""
    shift = first.needed
    later = [
        step.model_copy(
            update={
                "number": step.number + shift,
                "depends_on": [number + shift for number in step.depends_on],
            }
        )
        for step in second.steps
    ]
    return Example(
        f"{first.query} {second.query}",
        [*first.steps[:shift], *later],
        shift + second.needed,
        min(first.weight, second.weight) * VARIATION_WEIGHT,
        first.scenarios | second.scenarios,
    )


def _shuffled(run: Run) -> int:
    """A place in a random order that depends on the run's content alone."""
    return zlib.crc32(ascii((run.query, [step.task for step in run.steps])).encode())
