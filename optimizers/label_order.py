"""Which runs to label or check first, when time or money covers only some."""

import hashlib
from collections import Counter
from collections.abc import Sequence

from spin_dspy.data.runs import Run


def most_useful_first(runs: Sequence[Run]) -> list[Run]:
    """Unlabelled before labelled, uncut before cut, and one run a scenario before a second.

    The risk that the data supports depends on the number of scenarios, not of runs.
    """
    seen = Counter(run.scenario for run in runs if run.covered_at and not run.already_cut)
    ranked = []
    for run in sorted(_shuffled(runs), key=lambda run: run.already_cut):
        ranked.append(((run.label is not None, run.already_cut, seen[run.scenario]), run))
        seen[run.scenario] += run.label is None
    return [run for _, run in sorted(ranked, key=lambda pair: pair[0])]


def check_sample(runs: Sequence[Run], count: int) -> list[Run]:
    """A sample that is the same each time, so that a resumed job asks nothing twice."""
    return _shuffled(runs)[:count]


def _shuffled(runs: Sequence[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: hashlib.sha256(ascii(run.name).encode()).digest())
