"""Fitting a compile to its budget of model calls."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from spin_dspy.data.runs import Run
from spin_dspy.errors import InputError
from spin_dspy.optimizers.options import Options
from spin_dspy.optimizers.variants import allowance

RESERVE = 0.05  # for second tries after bad replies
CALIBRATION_SHARE = 0.15
VALIDATION_SHARE = 0.42
FEWEST_SCORED = 10
CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class Sizes:
    """How many prefixes or examples the budget lets each variant be scored on."""

    validation: int
    test: int
    calibration: int = 0


@dataclass(frozen=True)
class Estimate:
    """Calls are an upper bound. Tokens are rough, from the length of the prompts."""

    calls: int
    tokens_sent: int
    tokens_received: int


def share_out(options: Options, validation_cost: int, test_cost: int, calibration: int) -> Sizes:
    """The costs are in calls for one example, across all variants."""
    fixed = calibration + sum(allowance(name, options) for name in options.variants)
    cost = VALIDATION_SHARE * validation_cost + (1 - VALIDATION_SHARE) * test_cost
    scored = (options.budget * (1 - RESERVE) - fixed) / cost
    if scored < FEWEST_SCORED:
        raise InputError(
            f"a budget of {options.budget} model calls is too small for "
            f"{', '.join(options.variants)}: raise --max-calls to about "
            f"{round(1.4 * (fixed + FEWEST_SCORED * cost), -1):.0f}, or try fewer optimizers"
        )
    return Sizes(int(scored * VALIDATION_SHARE), int(scored * (1 - VALIDATION_SHARE)), calibration)


def shuffled_by_scenario(runs: Iterable[Run]) -> list[Run]:
    """One run of each scenario, then a second of each, in an order that depends only on them."""

    def position(run: Run) -> bytes:
        return hashlib.sha256(
            ascii((run.query, [step.task for step in run.steps])).encode()
        ).digest()

    scenarios = defaultdict(list)
    for run in runs:
        scenarios[hashlib.sha256(run.scenario.encode()).digest()].append(run)
    groups = [sorted(scenarios[key], key=position) for key in sorted(scenarios)]
    return [run for turn in zip_longest(*groups) for run in turn if run is not None]


def affordable(runs: Sequence[Run], cost: Callable[[Run], int], limit: int) -> list[Run]:
    """Whole runs, spread over scenarios, up to the first that the limit cannot pay for."""
    chosen: list[Run] = []
    for run in shuffled_by_scenario(runs):
        if cost(run) > limit:
            if chosen:
                break
            continue
        limit -= cost(run)
        chosen.append(run)
    return chosen
