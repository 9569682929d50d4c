"""The arithmetic of fitting the gate's scorer and its check for unfamiliar queries."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.linalg import block_diag, eigh
from scipy.optimize import minimize
from sklearn.utils.extmath import randomized_svd

from spin_dspy.data.runs import Run
from spin_dspy.data.splits import fold_of
from spin_dspy.lm.embeddings import DIMENSIONS
from spin_dspy.optimizers.gate_examples import Example
from spin_dspy.scorers.linear.familiarity import Familiarity, Subspace, checksum
from spin_dspy.scorers.linear.features import MEASUREMENTS
from spin_dspy.scorers.linear.gate import Head, TwoHeads
from spin_dspy.scorers.linear.params import probability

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
