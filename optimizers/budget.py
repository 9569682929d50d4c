"""Fitting a compile to its budget of model calls."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TypeVar

from spin_dspy.data.runs import Run
from spin_dspy.errors import InputError
from spin_dspy.lm.usage import Meter
from spin_dspy.modules.critic import Critic
from spin_dspy.optimizers.options import Options
from spin_dspy.program import Spin

# Each stage may spend this share of the calls that are left when it starts.
VALIDATION_SHARE, CALIBRATION_SHARE, TEST_SHARE = 0.35, 0.55, 0.95
SEARCHING = ("bootstrap", "mipro", "gepa")
SEARCH_SHARE = 0.08
FEWEST_SEARCH_CALLS = 33
FEWEST_SCORED = 10  # calls for each variant
CHARACTERS_PER_TOKEN = 4

Item = TypeVar("Item")


@dataclass(frozen=True)
class Estimate:
    """Calls are an upper bound. Tokens are rough, from the length of the prompts."""

    calls: int
    tokens_sent: int
    tokens_received: int

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(**{name: n + getattr(other, name) for name, n in vars(self).items()})


def allowance(optimizer: str, options: Options) -> int:
    """The most calls that an optimizer may make."""
    if optimizer not in SEARCHING:
        return 0
    # Instructions are searched for as well as demos, and that takes more tries.
    weight = 1 if optimizer == "bootstrap" else 2
    share = SEARCH_SHARE / (1 + len(options.critics))
    return weight * max(int(share * options.budget), FEWEST_SEARCH_CALLS)


def calls_for_scoring(options: Options) -> int:
    """What the optimizers leave of the budget. Raises `InputError` if that is too little."""
    searching = (1 + len(options.critics)) * sum(allowance(n, options) for n in options.variants)
    fewest = searching + 2 * FEWEST_SCORED * options.variant_count
    if options.budget < fewest:
        raise InputError(
            f"a budget of {options.budget} model calls is too small for {options.variant_count} "
            f"variants: raise --max-calls to about {round(1.4 * fewest, -1):.0f}, or try fewer"
        )
    return options.budget - searching


def affordable(
    programs: Sequence[Spin], runs: Sequence[Run], meter: Meter, share: float
) -> list[Run]:
    """As many runs, spread over scenarios, as all can cut on a share of the remaining calls."""

    def cost(run: Run) -> int:
        return sum(_most_calls(program, len(run.steps)) for program in programs)

    left = share * ((meter.max_calls or 0) - meter.usage.calls) / meter.calls_per_answer
    chosen: list[Run] = []
    for run in shuffled_by_scenario(runs):
        if cost(run) <= left:
            left -= cost(run)
            chosen.append(run)
        elif chosen:
            break  # going on would favour short plans
    return chosen


def _most_calls(program: Spin, steps: int) -> int:
    simulates = program.settings.simulate and not program.settings.stand_in
    if steps == 1:
        return 0
    if isinstance(program.critic, Critic):
        return (steps - 1) * (2 if simulates else 1)
    return 1 + steps if simulates else 1


def shuffled_by_scenario(runs: Iterable[Run]) -> list[Run]:
    """One run of each scenario, then a second of each, in an order that depends only on them."""

    def position(run: Run) -> tuple[bool, bytes]:
        content = ascii((run.query, [step.task for step in run.steps]))
        return run.already_cut, hashlib.sha256(content.encode()).digest()

    scenarios = defaultdict(list)
    for run in sorted(runs, key=position):
        scenarios[hashlib.sha256(run.scenario.encode()).digest()].append(run)
    return in_turn(scenarios[key] for key in sorted(scenarios))


def in_turn(groups: Iterable[Iterable[Item]]) -> list[Item]:
    """The first of each group, then the second of each, and so on."""
    return [item for turn in zip_longest(*groups) for item in turn if item is not None]
