"""What the gate sees of each prefix."""

from collections.abc import Sequence

import numpy as np

from spin_dspy.lm.embeddings import embed
from spin_dspy.plan.steps import Step


def prefix_features(query: str, steps: Sequence[Step]) -> np.ndarray:
    """Return a row for each prefix shorter than the plan."""
    vectors = embed([query, *(step.task for step in steps)])
    asked, tasks = vectors[0], vectors[1:]
    near = tasks @ asked
    kept = np.maximum.accumulate(near)[:-1]
    rest = np.maximum.accumulate(near[::-1])[::-1][1:]
    position = np.minimum(np.arange(1, len(steps)), 5) / 5
    return np.column_stack(
        [position, 3 * kept, 3 * rest, tasks[:-1] * asked * 10, tasks[:-1], tasks[1:]]
    )
