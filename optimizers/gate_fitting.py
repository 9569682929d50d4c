"""Fitting the linear gate: the plans that it learns from, and the arithmetic."""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy.linalg import block_diag, eigh
from scipy.optimize import minimize
from sklearn.utils.extmath import randomized_svd

from spin_dspy.data.runs import Run
from spin_dspy.data.splits import fold_of
from spin_dspy.lm.embeddings import DIMENSIONS
from spin_dspy.optimizers.budget import shuffled_by_scenario
from spin_dspy.plan.graph import first_repeat
from spin_dspy.plan.steps import Step
from spin_dspy.scorers.linear.features import MEASUREMENTS
from spin_dspy.scorers.linear.gate import (
    MAX_STEPS,
    Familiarity,
    Head,
    Subspace,
    TwoHeads,
    checksum,
    probability,
)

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
    order = shuffled_by_scenario(labelled)
    sizes = np.cumsum([min(len(run.steps), MAX_STEPS) for run in order])
    chosen = set(map(id, order[: np.searchsorted(sizes, MAX_SAMPLED_STEPS, "right")]))
    return [run for run in labelled if id(run) in chosen]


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


# A block's scale sets how hard the ridge penalty holds its weights back.
MEASUREMENT_SCALE = 0.2
EMBEDDING_SCALES = (0.7, 1.0, 0.7)  # the task, its opening, its expected output
COMPONENTS = 32  # of each embedding
BIAS_SCALE = 3.0
PENALTIES = np.array([0.25, 1.0])  # each prefix, best stop
ITERATIONS = 80

DIRECTIONS = 48
NOVELTY_FOLDS = 5
# Each pair is for plans with a known agent, and for plans with none.
FAMILIAR_SHARES = (0.97, 0.85)  # of new scenarios from the training domain
LOWEST_LIMITS = (0.5, 0.3)  # logs made from a few templates must not rule out a new asset name


def fit_scorer(examples: Sequence[Example], features: Sequence[np.ndarray]) -> TwoHeads:
    """Fit both heads by penalised likelihood. They share each pass over the features."""
    rows, centre, basis = _reduce(np.vstack(features))
    lengths = np.array([len(example.steps) for example in examples])
    starts = np.cumsum(lengths) - lengths
    plan = np.repeat(np.arange(len(examples)), lengths)
    kept = np.arange(len(rows)) - starts[plan] + 1
    needed = np.array([example.needed for example in examples])[plan]
    weight = np.array([example.weight for example in examples])[plan]
    is_cut = kept < lengths[plan]
    covers, is_stop = kept >= needed, kept == needed
    biases = np.column_stack([is_cut, ~is_cut]) * BIAS_SCALE

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        heads = flat.reshape(2, -1)
        by_step = heads[:, :-2].reshape(4, -1).astype(np.float32) @ rows.T
        scores = by_step[::2] + np.roll(by_step[1::2], -1, axis=1) * is_cut
        prefix, stop = scores + heads[:, -2:] @ biases.T
        stop -= np.logaddexp.reduceat(stop, starts)[plan]
        loss = weight @ (is_cut * (np.logaddexp(0, prefix) - covers * prefix) - is_stop * stop)
        errors = weight * [is_cut * (probability(prefix) - covers), np.exp(stop) - is_stop]
        by_role = np.stack([errors, np.roll(errors * is_cut, 1, axis=1)], axis=1)
        slopes = by_role.reshape(4, -1).astype(np.float32) @ rows
        gradient = np.hstack([slopes.reshape(2, -1), errors @ biases])
        penalty = PENALTIES[:, None] * heads
        return loss + (penalty * heads).sum() / 2, (gradient + penalty).ravel()

    start = np.zeros(2 * (2 * rows.shape[1] + 2))
    options = {"maxiter": ITERATIONS, "ftol": 1e-6}
    fitted = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options).x
    each_prefix, best_stop = (_head(head, centre, basis) for head in fitted.reshape(2, -1))
    return TwoHeads(each_prefix=each_prefix, best_stop=best_stop)


def _reduce(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Scale the measurements, and keep each embedding's main directions.

    Returns `(rows - centre) @ basis`, the centre and the basis. The floors under the spreads keep
    a feature that hardly varied in training from deciding a new plan.
    """
    centre = rows.mean(axis=0)
    rows -= centre
    blocks = np.split(rows, range(MEASUREMENTS, rows.shape[1], DIMENSIONS), axis=1)
    bases = [np.diag(MEASUREMENT_SCALE / np.maximum(blocks[0].std(axis=0), 0.05))]
    for block, scale in zip(blocks[1:], EMBEDDING_SCALES, strict=True):
        variances, directions = eigh(block.T @ block / len(block), driver="evd")
        bases.append(directions[:, -COMPONENTS:] * scale / max(variances.sum(), 0.25) ** 0.5)
    reduced = [block @ basis for block, basis in zip(blocks, bases, strict=True)]
    return np.hstack(reduced, dtype=np.float32), centre, block_diag(*bases)


def _head(fitted: np.ndarray, centre: np.ndarray, basis: np.ndarray) -> Head:
    """Fold the reduction into the weights, so that scoring needs none."""
    kept, skipped = fitted[:-2].reshape(2, -1) @ basis.T
    cut, whole = fitted[-2:] * BIAS_SCALE - kept @ centre
    return Head(
        kept=kept.tolist(), skipped=skipped.tolist(), cut=cut - skipped @ centre, whole=whole
    )


def fit_familiarity(runs: Sequence[Run], subjects: np.ndarray) -> Familiarity:
    """Fit the subspaces, and set the limits by how far held-out scenarios lie from them."""
    sizes = Counter(run.scenario for run in runs)
    weights = np.array([1 / sizes[run.scenario] for run in runs])
    # With as many directions as scenarios, the subspace would hold each query exactly.
    rank = max(1, min(DIRECTIONS, len(sizes) * 3 // 5))
    folds = np.array([fold_of(run.scenario, NOVELTY_FOLDS) for run in runs])
    novelty = np.zeros(len(runs))
    for fold in set(folds):
        held = folds == fold
        if not held.all():
            for vectors in subjects.swapaxes(0, 1):
                novelty[held] += _subspace(vectors[~held], rank).novelty(vectors[held])
    usual = np.quantile(novelty, FAMILIAR_SHARES, weights=weights, method="inverted_cdf")
    limit, limit_with_new_agents = np.maximum(usual, LOWEST_LIMITS)
    return Familiarity(
        queries=_subspace(subjects[:, 0], rank),
        plans=_subspace(subjects[:, 1], rank),
        limit=limit,
        limit_with_new_agents=limit_with_new_agents,
        agents=sorted({checksum(step.agent) for run in runs for step in run.steps}),
    )


def _subspace(vectors: np.ndarray, rank: int) -> Subspace:
    vectors = np.array(list({vector.tobytes(): vector for vector in vectors}.values()))
    centre = vectors.mean(axis=0)
    _, spread, directions = randomized_svd(vectors - centre, rank, n_iter=2, random_state=0)
    return Subspace(centre=centre.tolist(), directions=directions[spread > 1e-4].tolist())
